"""`ccl doctor`: versions and devices, and the fast paths checked on this machine against the plain ones."""

import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import ccl_kernels
from ccl.config import LoaderConfig
from ccl.data.index import load_index
from ccl.data.loader import load_batches, resolve_loader
from ccl.data.sampler import Sampler
from ccl.data.scenes import write_scenes
from ccl.errors import UserError
from ccl.files import make_result_folder
from ccl.results import publish
from ccl.training.run_folder import versions
from ccl.world import World, join_world

LOSS_TOLERANCE = 1e-3  # relative
PIXEL_TOLERANCE = 4.0  # mean difference, in levels of 255


class _SkipError(Exception):
    """The check does not apply here."""


def doctor(out: Path | None = None) -> dict[str, Any]:
    with join_world() as world:
        if out:
            world.on_first(lambda: make_result_folder(out))
        checks: dict[str, Callable[[World], tuple[bool, str]]] = {
            "pair_cross_entropy": lambda world: _loss(
                world, ccl_kernels.pair_cross_entropy, (12, 200), (9, 200)
            ),
            "pair_entropy": lambda world: _loss(
                world, ccl_kernels.pair_entropy, (12, 200), (9, 200), labels=False
            ),
            "decouple_loss": lambda world: _loss(
                world, ccl_kernels.decouple_loss, (12, 512), (12, 512), (200, 512)
            ),
            "boxes": _boxes,
            "DALI": _dali,
            "collectives": _collectives,
        }
        own = [{"rank": world.rank, "check": name} | _outcome(check, world) for name, check in checks.items()]
        rows = [
            row for part in world.gather(own) for row in part if row["rank"] == 0 or row["status"] == "FAILED"
        ]
        name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
        devices = world.gather(f"{name} on {socket.gethostname()}")
        failed = [row["check"] for row in rows if row["status"] == "FAILED"]
        return publish({"versions": versions(), "devices": devices, "checks": rows, "problems": failed}, out)


def _outcome(check: Callable[[World], tuple[bool, str]], world: World) -> dict[str, str]:
    try:
        passed, detail = check(world)
    except _SkipError as reason:
        return {"status": "skipped", "detail": str(reason)}
    except Exception as error:  # whatever breaks is the finding
        return {"status": "FAILED", "detail": f"{type(error).__name__}: {error}"}
    return {"status": "ok" if passed else "FAILED", "detail": detail}


def _need_triton(world: World) -> None:
    try:
        ccl_kernels.resolve_backend("triton", world.device)
    except ValueError as error:
        if world.device.type == "cuda":
            raise
        raise _SkipError("no GPU: the CPU path is in use") from error


def _loss(world: World, op: Callable, *shapes: tuple[int, int], labels: bool = True) -> tuple[bool, str]:
    _need_triton(world)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]

    def value_and_gradients(device: torch.device | str, backend: str) -> list[Tensor]:
        leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
        loss = op(*leaves, *[torch.arange(len(inputs[0]), device=device)] * labels, backend=backend)
        return [tensor.detach().cpu() for tensor in (loss, *torch.autograd.grad(loss, leaves))]

    pairs = zip(value_and_gradients(world.device, "triton"), value_and_gradients("cpu", "torch"), strict=True)
    error = float(torch.stack([(fast - plain).norm() / plain.norm() for fast, plain in pairs]).max())
    return error < LOSS_TOLERANCE, f"Triton is within {error:.1e} of the CPU path"


def _boxes(world: World) -> tuple[bool, str]:
    _need_triton(world)
    count, size = (
        (16, (224, 224)) if world.device.type == "cuda" else (1, (16, 16))
    )  # the interpreter is slow
    small = torch.randn(count, 4, 4, generator=torch.Generator().manual_seed(0))
    truths = torch.tensor([[[2, 3, size[0] // 2, size[1] - 4]]]).expand(count, 1, 4)
    scores = ccl_kernels.score_maps(small, size, backend="torch")
    error = float(
        (ccl_kernels.score_maps(small.to(world.device), size, backend="triton").cpu() - scores).abs().max()
    )

    def boxes(maps: Tensor, backend: Any) -> list[Tensor]:
        best = ccl_kernels.best_iou(maps, size, truths, backend=backend)
        return [found.cpu() for found in (ccl_kernels.cam_boxes(maps, size, 0.4, backend=backend), *best)]

    maps = (scores * 255).to(torch.uint8)
    equal = all(map(torch.equal, boxes(maps.to(world.device), "triton"), boxes(maps, "torch")))
    return (
        equal and error < 1e-4,
        f"contours {'equal' if equal else 'differ from'} OpenCV's; resizing within {error:.1e}",
    )


def _dali(world: World) -> tuple[bool, str]:
    config = LoaderConfig(backend="dali", augment="rand_augment", workers=0)
    try:
        resolve_loader(config, world.device)
    except UserError:
        raise _SkipError("not installed: the torchvision loader is in use") from None
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "scenes"), scale=0.06)
        split = load_index(Path(folder, "scenes"), cache=Path(folder, "cache")).splits["train"]
        plans = list(Sampler(split, config, 0, len(split)).plans(range(1)))
        (fast,), (plain,) = (
            load_batches(split, plans, 96, config.model_copy(update={"backend": name}), world.device)
            for name in ("dali", "torch")
        )
    error = float((fast.images.float() - plain.images.float()).abs().mean())
    return error < PIXEL_TOLERANCE, f"pixels differ from torchvision's by {error:.2f} of 255 on average"


def _collectives(world: World) -> tuple[bool, str]:
    if world.size == 1:
        raise _SkipError("one rank: run `deepspeed --module ccl doctor` to try them")
    ranks = world.concatenate(torch.tensor([world.rank], device=world.device)).tolist()
    payload = torch.ones(2**24, device=world.device)
    dist.all_reduce(payload)
    summed = float(payload[-1]) == world.size
    start = time.perf_counter()
    dist.all_reduce(payload)
    summed &= float(payload[0]) == world.size**2
    rate = payload.nbytes / (time.perf_counter() - start) / 1e9
    return summed and ranks == list(
        range(world.size)
    ), f"{dist.get_backend()} on {world.size} ranks; all-reduce of 64 MiB at {rate:.2f} GB/s"
