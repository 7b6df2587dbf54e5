# NOT VALIDATED: the paper's ResNet50 for many GPUs. Its accuracy has not been measured.
# The batch grows with the ranks; the learning rate follows its square root, after a warm-up.
extends: ilsvrc/resnet50
train: {batch_per_rank: 128}
