"""Which implementation each part of a job will take on this device. Nothing falls back later."""

import torch

from ccl.config import Config
from ccl.data.loader import resolve_loader
from ccl.errors import UserError
from ccl_kernels import resolve_backend


def describe_paths(config: Config, device: torch.device) -> dict[str, str]:
    paths = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
    paths["loader"] = resolve_loader(config.loader, device)
    for part, flag, backend in (
        ("losses", "loss", config.loss.backend),
        ("boxes", "eval", config.eval.backend),
    ):
        try:
            paths[part] = resolve_backend(backend, device)
        except ValueError as error:
            raise UserError(f"--{flag}.backend: {error}") from error
    return paths
