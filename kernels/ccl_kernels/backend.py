"""Which implementation of an op runs."""

import importlib.util
import os
from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def resolve_backend(backend: Backend, device: torch.device) -> Literal["triton", "torch"]:
    """The path that `backend` means on `device`. A path that cannot run is an error, never a fallback."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    if not _HAS_TRITON:
        raise ValueError("Triton is not installed: install it, or use the 'torch' backend")
    if device.type != "cuda" and not _INTERPRETED:
        raise ValueError("the 'triton' backend needs a GPU, or TRITON_INTERPRET=1 in the environment")
    return "triton"
