# The control: no attention.
extends: pec/rnn-distas
model: {encoder: cnn, attention: mean}
