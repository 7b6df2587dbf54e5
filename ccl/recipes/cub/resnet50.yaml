# The paper's ResNet50 on CUB-200-2011 (Table I).
model: {backbone: resnet50, image_size: 224}
loss: {alpha: 0.012}
train: {epochs: 100, batch_size: 12, lr: 5.0e-5}
loader: {augment: rand_augment, min_area: 0.2}
eval: {combination: negative_quadratic, threshold: 0.16, resize: 344, holdout: 0}
