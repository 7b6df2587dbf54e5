extends: pec/rnn-distas
model: {encoder: cnn, attention: att}
