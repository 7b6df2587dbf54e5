# A small network from random weights, for the scenes that `ccl scenes` generates.
model: {backbone: small, pretrained: false, image_size: 64, non_local: false}
loss: {alpha: 0.1}
train: {epochs: 8, batch_size: 32, lr: 2.0e-3}
loader: {augment: shift}
eval: {combination: plain}
