extends: cufed/rnn-distas
model: {encoder: rnn, attention: att}
