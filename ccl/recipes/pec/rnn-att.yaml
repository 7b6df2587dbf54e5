extends: pec/rnn-distas
model: {encoder: rnn, attention: att}
