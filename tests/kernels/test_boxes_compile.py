"""The box ops under compilers: Triton's for GPUs, `torch.compile`, and CUDA graphs."""

import pytest
import torch

from ccl_kernels import best_iou, cam_boxes, score_maps
from tests.kernels.aot import ARCHITECTURES, compile_launches


def all_ops(maps, true_boxes, size=(6, 7), **options):
    return (
        score_maps(maps, size, **options),
        cam_boxes(maps, size, 0.4, **options),
        *best_iou(maps, size, true_boxes, **options),
    )


def inputs(count, device, seed=0):
    maps = torch.randn((count, 3, 4), generator=torch.Generator().manual_seed(seed))
    return maps.to(device), torch.tensor([[[1, 1, 5, 4]]], device=device).repeat(count, 1, 1)


def launches():
    for interpolation in ("bicubic", "bilinear"):
        all_ops(*inputs(2, "cpu"), interpolation=interpolation, backend="triton")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_launch_compiles_without_spills(architecture):
    kernels = compile_launches(launches, [architecture])
    assert {kernel.name for kernel in kernels} == {
        "_resize_kernel",
        "_seed_kernel",
        "_walk_kernel",
        "_finish_kernel",
    }
    assert [kernel for kernel in kernels if kernel.spilled_bytes] == []


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_torch_compile_captures_one_graph(device, backend):
    compiled = torch.compile(all_ops, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = inputs(2, device)
    torch.testing.assert_close(
        compiled(*arguments, backend=backend), all_ops(*arguments, backend=backend), rtol=0, atol=0
    )


@pytest.mark.parametrize("path", ["torch", "triton"])
def test_fake_results_describe_the_real_ones(device, path):
    maps, true_boxes = inputs(2, device)
    images = (maps > 0).byte()
    for op, arguments in {
        torch.ops.ccl.score_maps: (maps, 6, 7, True, torch.uint8),
        torch.ops.ccl.cam_boxes: (images, maps.new_zeros(2, dtype=torch.float64)),
        torch.ops.ccl.best_iou: (images, true_boxes, maps.new_ones((2, 256), dtype=torch.bool)),
    }.items():
        torch.library.opcheck(op, (*arguments, path), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_maps(device):
    """Capture fails on any synchronisation with the host."""
    maps, true_boxes = inputs(5, device)
    all_ops(maps, true_boxes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = all_ops(maps, true_boxes)
    for seed in (1, 2):
        maps.copy_(inputs(5, device, seed)[0])
        graph.replay()
        torch.testing.assert_close(results, all_ops(maps, true_boxes), rtol=0, atol=0)
