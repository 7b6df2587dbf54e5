# The paper's VGG16 on ILSVRC (Table III).
model: {backbone: vgg16, image_size: 224, wide: true}
loss: {alpha: 0.12}
train: {epochs: 20, batch_size: 72, lr: 5.85e-5}
loader: {augment: crop, min_area: 0.4}
eval: {combination: top_minus_bottom, threshold: 0.16, resize: 306, holdout: 0}
