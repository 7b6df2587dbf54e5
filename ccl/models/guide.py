"""Redrawing a coarse heatmap along features that follow the outlines of things, such as DINOv2's."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ccl.models.backbones import timm_backbone
from ccl.models.network import CounterfactualCAM, as_floats
from ccl.models.timm_models import create_pretrained

OWN = "self"
SIDE = 336  # of the guide's input: a multiple of the usual patch sizes, 8, 14 and 16
TEMPERATURE, STEPS = 0.1, 4


def redraw(heatmaps: Tensor, features: Tensor) -> Tensor:
    """Heatmaps [N, h, w] to the grid of `features` [N, d, H, W].

    Each image gets the direction in which its features rise with its heatmap, which marks the whole object. A short
    random walk between similar places then evens the map out within each thing.
    """
    places = features.flatten(2).mT.float()
    coarse = F.interpolate(heatmaps[:, None], features.shape[2:], mode="bicubic").flatten(2)
    centred, units = places - places.mean(1, keepdim=True), F.normalize(places, dim=2)
    maps = centred @ ((coarse - coarse.mean(2, keepdim=True)) @ centred).mT
    walk = (units @ units.mT / TEMPERATURE).softmax(2)
    for _ in range(STEPS):
        maps = walk @ maps
    return maps[..., 0].unflatten(1, features.shape[2:])


def guide_features(name: str, images: Tensor, precision: torch.dtype) -> Tensor:
    guide = load_guide(name, images.device)
    guide.precision = precision
    return guide.features(
        F.interpolate(as_floats(images), (SIDE, SIDE), mode="bilinear", antialias=images.shape[-1] > SIDE)
    )


@functools.lru_cache(maxsize=1)
def load_guide(name: str, device: torch.device) -> CounterfactualCAM:
    with torch.random.fork_rng(devices=[]):
        model = create_pretrained(name, "--eval.guide", SIDE, num_classes=0)
        return CounterfactualCAM(timm_backbone(model, SIDE), 1).to(device).eval().requires_grad_(False)
