# What `ccl train` uses when no recipe is given: the one that measured best (docs/accuracy.md).
extends: cub/dinov2-gate
