"""The losses as custom ops under autocast, torch.compile and CUDA graphs, and their kernels as GPU code."""

import functools

import pytest
import torch

from benchmarks import baselines
from benchmarks.similarity import paper_similarity
from ccl_kernels import decouple_loss, pair_cross_entropy, pair_entropy, similarity_loss, tiles
from tests.kernels.aot import ARCHITECTURES, compile_launches

SMALLEST_SHARED_MEMORY = 99 * 1024  # per program, on sm_86 and sm_89


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


def draw(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    matrices = [torch.randn(rows, 70, generator=generator) / 3 for rows in (3, 3, 2)]
    return [x.to(device) for x in (*matrices, torch.randint(2, (3,), generator=generator))]


def albums(foreground, background):
    """One pair of albums, and δ. Their features are their importances again, without the gradient."""
    return foreground.detach()[None], background.detach()[None], foreground[None], background[None], 0.05


def fused(foreground, background, prototypes, labels, backend="auto"):
    """All four losses, with the features standing in for logits."""
    return (
        pair_cross_entropy(foreground, background, labels, backend=backend)
        + 2 * pair_entropy(foreground, background, backend=backend)
        + 3 * decouple_loss(foreground, background, prototypes, labels, backend=backend)
        + 4 * similarity_loss(*albums(foreground, background), backend=backend)
    )


def oracle(foreground, background, prototypes, labels):
    logits = baselines.pairs(foreground, background)
    return (
        baselines.cross_entropy(logits, labels)
        + 2 * baselines.entropy(logits)
        + 3 * baselines.decouple_loss(foreground, background, prototypes, labels)
        + 4 * paper_similarity(*albums(foreground, background))
    )


def test_autocast_costs_no_accuracy(device, backend):
    loss = torch.autocast(device.type, torch.bfloat16)(functools.partial(fused, backend=backend))
    baselines.assert_matches(loss, oracle, draw(device))


def test_value_without_gradient(device, backend):
    inputs = draw(device)
    with torch.inference_mode():
        torch.testing.assert_close(fused(*inputs, backend), oracle(*inputs))


def test_torch_compile_takes_one_graph(device, backend):
    # On the CPU, Inductor needs a C++ compiler and half a minute.
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    loss = torch.compile(functools.partial(fused, backend=backend), fullgraph=True, backend=compiler)
    baselines.assert_matches(loss, oracle, draw(device), upstream=0.5)


def test_registration(device):
    *matrices, labels = draw(device)
    matrices = [x.requires_grad_() for x in matrices]
    torch.library.opcheck(torch.ops.ccl.pairing.default, (*matrices[:2], labels, True, False))
    torch.library.opcheck(torch.ops.ccl.decouple.default, (*matrices, labels, True, False))
    constants = *albums(*matrices[:2])[:2], *[labels[None] >= 0] * 2, 0.05
    torch.library.opcheck(torch.ops.ccl.similarity.default, (*matrices[:2], *constants, True, False))


def test_float64_stays_float64(device):
    *matrices, labels = draw(device)
    loss, inputs = functools.partial(fused, backend="torch"), (*(x.double() for x in matrices), labels)
    baselines.assert_matches(loss, oracle, inputs, rtol=1e-13, grad_rtol=1e-13)


def test_second_derivative_is_refused(device):
    foreground, background, *_ = draw(device)
    value = pair_entropy(foreground.requires_grad_(), background)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(value, foreground, create_graph=True)


@pytest.mark.gpu
def test_no_host_synchronisation(device):
    inputs = draw(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        baselines.value_and_grads(fused, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_values(device):
    inputs = draw(device)
    baselines.value_and_grads(fused, inputs)  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = baselines.value_and_grads(fused, inputs)
    for seed, peak in [(1, 200), (2, 0)]:  # sharp pairs, then none
        for held, new in zip(inputs, draw(device, seed), strict=True):
            held.copy_(new)
        inputs[0][:, 0] += peak
        inputs[1][:, 1] += peak
        graph.replay()
        for result, expected in zip(results, baselines.value_and_grads(fused, inputs), strict=True):
            torch.testing.assert_close(result, expected, rtol=0, atol=0)


def operands(rows, columns):
    """An odd number of columns rules out vector loads, and so takes the most registers."""
    matrix = torch.empty(rows, columns, dtype=torch.bfloat16, requires_grad=True)
    return matrix, torch.zeros(rows, dtype=torch.long)


def cross_entropy_launches():
    for logits, labels in (operands(256, 200), operands(640, 1000), operands(2048, 1001)):
        pair_cross_entropy(logits, logits, labels, backend="triton")
    for logits, labels in (operands(12, 200), operands(8192, 1000)):  # few foregrounds take three pieces
        pair_cross_entropy(logits[:100], logits, labels[:100], backend="triton")


def entropy_launches():
    for logits, _ in (operands(12, 200), operands(2048, 1001)):
        pair_entropy(logits, logits, backend="triton")


def decouple_launches():
    for features, labels in (operands(12, 200), operands(400, 512), operands(2048, 2048)):
        decouple_loss(features, features, features.float(), labels, backend="triton")


def similarity_launches():
    for width, events in ((2048, 23), (77, 300)):
        x, beta = torch.empty(4, 16, width), torch.empty(4, 16, events, requires_grad=True)
        similarity_loss(x, x, beta, beta, 0.8, backend="triton")


def test_similarity_compiles_without_spills():
    kernels = compile_launches(similarity_launches)
    assert len({(kernel.name, kernel.architecture) for kernel in kernels}) == 4 * len(ARCHITECTURES)
    for kernel in kernels:
        assert kernel.spilled_bytes == 0 and kernel.shared_bytes <= SMALLEST_SHARED_MEMORY, kernel
        assert kernel.tensor_cores == ("mma" if "TILE" in kernel.constants else None), kernel


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("launches", "pieces"),
    [(cross_entropy_launches, [2, 3]), (entropy_launches, [3]), (decouple_launches, [2])],
    ids=["cross_entropy", "entropy", "decouple"],
)
def test_every_tiling_compiles_without_spills(launches, pieces, architecture):
    kernels = compile_launches(launches, [architecture])
    for kernel in kernels:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= SMALLEST_SHARED_MEMORY, kernel

    products = [kernel for kernel in kernels if "TILE" in kernel.constants]
    for kernel in products:
        fills_warpgroup = architecture == 90 and int(kernel.constants["TILE"]) >= 64
        assert kernel.tensor_cores == ("wgmma" if fills_warpgroup else "mma"), kernel
    tilings = {(kernel.name, kernel.constants.get("PIECES"), kernel.constants["TILE"]) for kernel in products}
    assert len(tilings) == 2 * sum(
        len(tiles.TILINGS[count]) for count in pieces
    )  # for the value and the gradient
