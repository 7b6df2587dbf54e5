"""Fused ops for Counterfactual-CAM and DistAS, each with a Triton and a CPU path: see docs/kernels.md and boxes.md."""

from ccl_kernels.backend import Backend, resolve_backend
from ccl_kernels.boxes import BestIoU, Interpolation, best_iou, cam_boxes, score_maps
from ccl_kernels.decouple import decouple_loss
from ccl_kernels.pairing import pair_cross_entropy, pair_entropy
from ccl_kernels.similarity import similarity_loss

__all__ = [
    "Backend",
    "BestIoU",
    "Interpolation",
    "best_iou",
    "cam_boxes",
    "decouple_loss",
    "pair_cross_entropy",
    "pair_entropy",
    "resolve_backend",
    "score_maps",
    "similarity_loss",
]
