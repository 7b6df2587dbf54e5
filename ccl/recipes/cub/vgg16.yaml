# The paper's VGG16 on CUB-200-2011 (Table I).
model: {backbone: vgg16, image_size: 224}
loss: {alpha: 1.0e-3}
train: {epochs: 100, batch_size: 12, lr: 5.0e-4, backbone_lr_scale: 0.1}
loader: {augment: rand_augment, min_area: 0.2}
eval: {combination: negative_quadratic, threshold: 0.14, resize: 344, holdout: 0}
adapt: {beta: 0.2, delta: 0.012, temperature: 15}
