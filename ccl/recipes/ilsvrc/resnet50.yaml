# The paper's ResNet50 on ILSVRC (Table III).
model: {backbone: resnet50, image_size: 224}
loss: {alpha: 1.0e-4}
train: {epochs: 20, batch_size: 72, lr: 1.0e-5}
loader: {augment: crop, min_area: 0.4}
eval: {combination: top_minus_bottom, threshold: 0.22, resize: 280, holdout: 0}
