# The paper's InceptionV3 on ILSVRC (Table III).
model: {backbone: inception_v3, image_size: 299}
loss: {alpha: 1.0e-5}
train: {epochs: 20, batch_size: 126, lr: 2.0e-4}
loader: {augment: crop, min_area: 0.4}
eval: {combination: top_minus_bottom, threshold: 0.18, resize: 424, holdout: 0}
