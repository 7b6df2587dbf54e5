# The control: no attention.
extends: cufed/rnn-distas
model: {encoder: cnn, attention: mean}
