extends: cufed/rnn-distas
model: {encoder: cnn, attention: scalar_as}
