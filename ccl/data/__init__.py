"""Layouts -> one index of samples -> a stateless sampler -> DALI or torchvision."""
