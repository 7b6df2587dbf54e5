seed: 0
model:
  backbone: small
  pretrained: false
  weights: null
  frozen: false
  image_size: 32
  non_local: false
  counterfactual: true
  extractor: conv
  wide: false
loss:
  alpha: 0.1
  bank: 0
  backend: auto
train:
  epochs: 2
  max_steps: 5
  batch_size: 12
  batch_per_rank: null
  accumulation: 1
  lr: 0.005
  warmup: null
  precision: fp32
  zero_stage: 0
  checkpoint_every: 1000
  keep_checkpoints: 3
  log_every: 1
  timeout: 60
  backbone_lr_scale: 0.0
  classifier_lr_scale: 1.0
  batch_norm: auto
  compile: auto
  cuda_graph: true
loader:
  backend: auto
  augment: shift
  min_area: 0.2
  workers: 0
  max_bad_share: 0.01
eval:
  combination: plain
  map_source: backbone
  guide: null
  flip: false
  swap_backgrounds: false
  threshold: null
  holdout: 0.1
  resize: null
  batch_size: 32
  backend: auto
adapt:
  beta: 0.2
  delta: 0.012
  temperature: 15
  lr: 1.0e-05
  batch_size: 64
run:
  data: scenes
  images: 60
  fingerprint: 469647fabe3b005f
  batch: 12
  ranks: 1
  paths:
    device: cpu
    loader: torch
    losses: torch
    boxes: torch
    batch_norm: local
    precision: float32
    step: eager
  versions:
    ccl: 0.1.0
    python: 3.11.7
    torch: 2.14.1
    torchvision: 0.29.2
    triton: 3.8.0
    deepspeed: 0.20.4
    nvidia-dali-cuda120: 2.4.0
    timm: 1.1.0
    ray: 2.61.0
