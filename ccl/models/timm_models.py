"""Any timm network as a map of features, convolutional or transformer."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ccl.errors import UserError
from ccl.models.hub import fetch
from ccl.tensor_files import read_safetensors


class TimmFeatures(nn.Module):
    """Normalised images in, [N, d, h, w] out. A transformer's class and register tokens are left out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.non_local: nn.Module = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.forward_features(images)
        if features.dim() == 3:
            patches = features[:, getattr(self.model, "num_prefix_tokens", 0) :]
            features = patches.unflatten(1, (round(patches.shape[1] ** 0.5), -1)).permute(0, 3, 1, 2)
        elif getattr(self.model, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        return self.non_local(features)

    def resize(self, size: int) -> None:
        """Fit a transformer's position embedding to inputs of another size."""
        if self.model.pretrained_cfg.get("fixed_input_size"):
            if not hasattr(self.model, "set_input_size"):
                raise UserError(
                    "--model.image_size: this backbone runs only at the size that it was trained at"
                )
            self.model.set_input_size(img_size=(size, size))


def find_card(name: str) -> Any:
    """timm's description of the pretrained network of this name, or None."""
    import timm

    try:
        return None if "/" in name or ":" in name else timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        return None


def require_card(name: str, flag: str) -> Any:
    if (card := find_card(name)) is None:
        raise UserError(f"{flag}: {name} is no timm name, such as resnet50.tv_in1k or convnext_tiny")
    return card


def hub_weights(name: str, flag: str) -> Path:
    if not (repository := require_card(name, flag).hf_hub_id):
        raise UserError(f"{flag}: timm has no pretrained weights for {name} on the Hugging Face hub")
    return fetch(repository)


def create_pretrained(name: str, flag: str, size: int, **options: Any) -> Any:
    return create_timm(name, size, read_safetensors(hub_weights(name, flag))[0], **options)


def create_timm(name: str, size: int, weights: dict[str, Tensor] | None, **options: Any) -> Any:
    """For square inputs of `size` pixels. timm fits the position embedding in `weights` to that size."""
    import timm

    logging.getLogger("timm").setLevel(logging.ERROR)
    if require_card(name, "--model.backbone").fixed_input_size:
        options["img_size"] = size
    if weights:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": weights}}
    try:
        return timm.create_model(name, **options)
    except AssertionError as error:
        raise UserError(f"{name} cannot be built with --model.image_size {size}") from error
