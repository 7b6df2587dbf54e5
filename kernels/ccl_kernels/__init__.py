"""Fused ops for Counterfactual-CAM. Each has a Triton path and a CPU path: see docs/kernels.md."""

from ccl_kernels.backend import Backend, resolve_backend

__all__ = ["Backend", "resolve_backend"]
