# Minutes on a CPU for a few hundred photos. Not from the paper.
model: {backbone: resnet18, image_size: 224, non_local: false}
loss: {alpha: 0.012}
train: {epochs: 4, batch_size: 12, lr: 1.0e-4, classifier_lr_scale: 10}
loader: {augment: shift}
eval: {combination: negative_quadratic}
