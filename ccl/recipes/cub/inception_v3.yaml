# The paper's InceptionV3 on CUB-200-2011 (Table I).
model: {backbone: inception_v3, image_size: 299}
loss: {alpha: 1.0e-4}
train: {epochs: 100, batch_size: 12, lr: 1.0e-4, backbone_lr_scale: 0.6}
loader: {augment: rand_augment, min_area: 0.2}
eval: {combination: negative_quadratic, threshold: 0.21, resize: 500, holdout: 0}
adapt: {beta: 0.1, delta: 0.012, temperature: 30}
