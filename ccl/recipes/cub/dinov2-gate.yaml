# A foreground gate on frozen DINOv2 features. Not from the paper.
model: {backbone: vit_small_patch14_dinov2.lvd142m, frozen: true, image_size: 280, non_local: false, extractor: gate}
loss: {alpha: 0.012}
train: {epochs: 20, batch_size: 16, lr: 2.0e-2}
loader: {augment: none}
eval: {combination: plain, map_source: gate}
