"""LayerCAM (Jiang et al., 2021): finer maps from earlier layers, each place weighted by its own gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccl.models.network import CounterfactualCAM, as_floats


@torch.enable_grad()
def layer_cam(network: CounterfactualCAM, images: Tensor, directions: Tensor) -> Tensor:
    """Maps [N, h, w] of the scores O · `directions`: the mean of the last stages' maps, each scaled to a peak of 1."""
    activations: list[Tensor] = []
    hooks = [
        network.backbone.get_submodule(name).register_forward_hook(lambda _, __, out: activations.append(out))
        for name in network.stages
    ]
    try:
        features = network.features(as_floats(images).detach().requires_grad_())
    finally:
        for hook in hooks:
            hook.remove()
    score = (features.sum((2, 3), dtype=directions.dtype) * directions).sum()
    maps = []
    for activation, gradient in zip(activations, torch.autograd.grad(score, activations), strict=True):
        stage = (gradient.float().relu() * activation.detach()).sum(1, keepdim=True).relu()
        stage = stage / stage.amax((2, 3), keepdim=True).clamp(min=1e-30)
        maps.append(F.interpolate(stage, activations[0].shape[2:], mode="bilinear"))
    return torch.cat(maps, 1).mean(1)
