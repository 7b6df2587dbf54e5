# For photos that show several things: the gate joined with the class's map. Not from the paper.
# NOT VALIDATED on ILSVRC itself.
extends: cub/dinov2-gate
train: {epochs: 10, batch_size: 256, lr: 1.0e-2}
eval: {map_source: extractor, guide: self}
