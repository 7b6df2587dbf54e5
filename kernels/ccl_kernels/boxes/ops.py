"""The public box functions: argument checks, and the custom ops that choose a path."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ccl_kernels.backend import Backend, resolve_backend

Interpolation = Literal["bicubic", "bilinear"]

MAX_SIDE = 2048  # the most at which a map's seeds can be numbered in 32 bits
LEVELS = 256


class BestIoU(NamedTuple):
    """The best IoU with a true box, float64 [N, 256]. In column l the foreground is `value > l`."""

    largest: Tensor  # of the contour of largest area
    any: Tensor  # of any contour, holes included


def score_maps(
    maps: Tensor,
    size: tuple[int, int],
    *,
    interpolation: Interpolation = "bicubic",
    backend: Backend = "auto",
) -> Tensor:
    """Resize float `maps` [N, h, w] as OpenCV does and scale each to [0, 1]: float32 [N, H, W].

    `size` is (H, W). A map's minimum becomes exactly 0 and its maximum exactly 1; a map that is
    constant, or holds NaN or infinity, becomes zeros. No gradient flows back.
    """
    if not maps.is_floating_point():
        raise ValueError(f"maps must be floating point, not {maps.dtype}")
    _check_maps(maps, size, interpolation)
    path = resolve_backend(backend, maps.device)
    return _score_maps(maps.detach(), *size, interpolation == "bicubic", torch.float32, path)


def cam_boxes(
    maps: Tensor,
    size: tuple[int, int],
    thresholds: Tensor | float,
    *,
    interpolation: Interpolation = "bicubic",
    backend: Backend = "auto",
) -> Tensor:
    """The box (x0, y0, x1, y1) of each map's contour of largest area: int64 [N, 4], zeros if it has none.

    Float `maps` [N, h, w] are reduced to the 8 bits of `score_maps(...) * 255`; uint8 maps [N, H, W] are
    used as they are. Foreground is `value > int(t * maximum)`, in float64, where `thresholds` gives t
    for all maps or, as [N], for each; t is clipped to [0, 1]. x1 and y1 lie one past the contour, but no
    further than the last pixel.
    """
    _check_maps(maps, size, interpolation)
    if not isinstance(thresholds, Tensor):
        thresholds = maps.new_full((len(maps),), thresholds, dtype=torch.float64)
    if thresholds.shape not in ((), (len(maps),)):
        raise ValueError(f"thresholds must be one number or [{len(maps)}], not {list(thresholds.shape)}")
    thresholds = thresholds.detach().to(maps.device, torch.float64).expand(len(maps))
    path = resolve_backend(backend, maps.device)
    return _cam_boxes(_eight_bits(maps, size, interpolation, path), thresholds, path)


def best_iou(
    maps: Tensor,
    size: tuple[int, int],
    true_boxes: Tensor,
    *,
    levels: Tensor | None = None,
    interpolation: Interpolation = "bicubic",
    backend: Backend = "auto",
) -> BestIoU:
    """At each of the 256 levels, the best IoU between a map's contour boxes and its true boxes.

    `maps` and the contour boxes are as in `cam_boxes`. `true_boxes` is integer [N, K, 4], holding
    (x0, y0, x1, y1) in the (H, W) frame; rows of -1 are padding. IoU counts both end pixels.
    `levels`, bool [N, 256], marks the columns to compute; the others are 0.
    """
    _check_maps(maps, size, interpolation)
    if true_boxes.dim() != 3 or true_boxes.shape[0] != len(maps) or true_boxes.shape[2] != 4:
        raise ValueError(f"true_boxes must be [{len(maps)}, K, 4], not {list(true_boxes.shape)}")
    if true_boxes.is_floating_point():
        raise ValueError(f"true_boxes must hold integers, not {true_boxes.dtype}")
    if levels is None:
        levels = maps.new_ones((len(maps), LEVELS), dtype=torch.bool)
    if levels.shape != (len(maps), LEVELS) or levels.dtype != torch.bool:
        raise ValueError(f"levels must be bool [{len(maps)}, 256], not {levels.dtype} {list(levels.shape)}")
    path = resolve_backend(backend, maps.device)
    images = _eight_bits(maps, size, interpolation, path)
    return BestIoU(*_best_iou(images, true_boxes.to(maps.device, torch.int64), levels.to(maps.device), path))


def _check_maps(maps: Tensor, size: tuple[int, int], interpolation: str) -> None:
    if interpolation not in ("bicubic", "bilinear"):
        raise ValueError(f"interpolation must be 'bicubic' or 'bilinear', not {interpolation!r}")
    if len(size) != 2 or not all(1 <= side <= MAX_SIDE for side in size):
        raise ValueError(f"size must be (H, W), each from 1 to {MAX_SIDE}, not {size}")
    if maps.dim() != 3 or not all(1 <= side <= MAX_SIDE for side in maps.shape[1:]):
        raise ValueError(f"maps must be [N, h, w] with sides from 1 to {MAX_SIDE}, not {list(maps.shape)}")
    if maps.dtype != torch.uint8 and not maps.is_floating_point():
        raise ValueError(f"maps must be floating point or uint8, not {maps.dtype}")
    if maps.dtype == torch.uint8 and maps.shape[1:] != tuple(size):
        raise ValueError(f"uint8 maps are not resized: they must be {list(size)}, not {list(maps.shape[1:])}")


def _eight_bits(maps: Tensor, size: tuple[int, int], interpolation: str, path: str) -> Tensor:
    if maps.dtype == torch.uint8:
        return maps
    return _score_maps(maps.detach(), *size, interpolation == "bicubic", torch.uint8, path)


def _module(path: str, triton_module: str) -> ModuleType:
    """Imported late, so that neither path needs the other's library."""
    return importlib.import_module(f"ccl_kernels.boxes.{triton_module if path == 'triton' else 'opencv'}")


def _custom_op(function: Callable[..., Any]) -> Any:
    """As `torch.library.custom_op`, whose first call would spend seconds importing the compiler."""
    name = function.__name__.lstrip("_")
    torch.library.define(f"ccl::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"ccl::{name}", "default", function)
    return getattr(torch.ops.ccl, name).default


def _on_device_of(tensor: Tensor) -> torch.cuda.device:
    """Triton launches on the current GPU, which need not be the tensor's."""
    return torch.cuda.device(tensor.get_device() if tensor.is_cuda else -1)


@_custom_op
def _score_maps(maps: Tensor, height: int, width: int, cubic: bool, dtype: torch.dtype, path: str) -> Tensor:
    with _on_device_of(maps):
        return _module(path, "resize").score_maps(maps, height, width, cubic, dtype).to(maps.device)


@_custom_op
def _cam_boxes(images: Tensor, thresholds: Tensor, path: str) -> Tensor:
    levels = (thresholds.nan_to_num(1).clamp(0, 1) * images.amax((1, 2))).int()
    with _on_device_of(images):
        return _module(path, "contours").boxes_at(images, levels).to(images.device)


@_custom_op
def _best_iou(images: Tensor, true_boxes: Tensor, levels: Tensor, path: str) -> tuple[Tensor, Tensor]:
    with _on_device_of(images):
        of_largest, of_any = _module(path, "contours").best_iou(images, true_boxes, levels)
    return of_largest.to(images.device), of_any.to(images.device)


@torch.library.register_fake(_score_maps)
def _(maps: Tensor, height: int, width: int, cubic: bool, dtype: torch.dtype, path: str) -> Tensor:
    return maps.new_empty((maps.shape[0], height, width), dtype=dtype)


@torch.library.register_fake(_cam_boxes)
def _(images: Tensor, thresholds: Tensor, path: str) -> Tensor:
    return images.new_empty((images.shape[0], 4), dtype=torch.int64)


@torch.library.register_fake(_best_iou)
def _(images: Tensor, true_boxes: Tensor, levels: Tensor, path: str) -> tuple[Tensor, Tensor]:
    iou = images.new_empty(levels.shape, dtype=torch.float64)
    return iou, torch.empty_like(iou)
