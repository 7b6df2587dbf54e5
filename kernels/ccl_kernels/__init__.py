"""Fused ops for Counterfactual-CAM. Each has a Triton path and a CPU path: see docs/kernels.md."""

from ccl_kernels.backend import Backend, resolve_backend
from ccl_kernels.decouple import decouple_loss
from ccl_kernels.pairing import pair_cross_entropy, pair_entropy

__all__ = ["Backend", "decouple_loss", "pair_cross_entropy", "pair_entropy", "resolve_backend"]
