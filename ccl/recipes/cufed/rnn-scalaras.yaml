extends: cufed/rnn-distas
model: {encoder: rnn, attention: scalar_as}
