extends: cufed/rnn-distas
model: {encoder: cnn, attention: att}
