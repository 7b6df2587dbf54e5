"""Learn to box objects from class labels alone, with Counterfactual-CAM."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccl.localizer import Localizer, Location, UnreadableError, load
    from ccl.models.weights import create_model
    from ccl.recipes import load_recipe

__version__ = "0.1.0"
__all__ = ["Localizer", "Location", "UnreadableError", "create_model", "load", "load_recipe"]

_HOMES = {"create_model": "ccl.models.weights", "load_recipe": "ccl.recipes"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `ccl --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'ccl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "ccl.localizer")), name)
