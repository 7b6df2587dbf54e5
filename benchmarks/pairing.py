"""The pairing losses with their classifier, forward and backward: `python -m benchmarks.pairing`.

Each case has a row for the fused op and one for each baseline. `paper` forms every pair of features.
`product` is our PyTorch path without its branch for underflow, which torch.compile cannot trace.

    ms, graph_ms            a call from Python, and its replay as a CUDA graph
    speedup, graph_speedup  this row's time over the fused op's
    loss_ms                 the fused op without the classifier, on a GPU as a graph
    roofline                the least time for its products or its memory traffic, as a share of loss_ms
"""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import baselines
from benchmarks.harness import DEVICE, measure, save
from ccl_kernels import pair_cross_entropy, pair_entropy

ON_GPU = DEVICE.type == "cuda"
Loss = Callable[..., Tensor]
Row = dict[str, Any]


class Race(NamedTuple):
    """One problem, and the implementations to time on it."""

    inputs: Sequence[Tensor]
    contenders: dict[str, Loss]  # "fused" first
    oracle: Loss
    tolerance: float
    flops: int  # of the fused op's products, each counted once however many pieces it takes
    alone: tuple[Loss, Sequence[Tensor]]  # the fused op by itself, and its inputs


class Case(NamedTuple):
    loss: str
    batch: int
    features: int
    classes: int
    classifier: str  # its dtype under autocast. Every loss is taken in float32.

    def race(self) -> Race:
        entropy, dtype = self.loss == "entropy", getattr(torch, self.classifier)
        foreground, background = torch.randn(2, self.batch, self.features, device=DEVICE)
        weight = torch.randn(self.classes, self.features, device=DEVICE) * 2 * self.features**-0.5
        bias = torch.randn(self.classes, device=DEVICE)
        labels = () if entropy else (torch.randint(self.classes, (self.batch,), device=DEVICE),)
        fused = pair_entropy if entropy else pair_cross_entropy
        product = baselines.product_entropy if entropy else baselines.product_cross_entropy

        def linear(x: Tensor, *parameters: Tensor) -> Tensor:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                return F.linear(x, *parameters)

        def paper(f: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            logits = linear(baselines.pairs(f, b), weight, bias).to(f.dtype)
            return baselines.entropy(logits) if entropy else baselines.cross_entropy(logits, *labels)

        def with_fused(f: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return fused(linear(f, weight, bias), linear(b, weight), *labels)

        def with_product(f: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return product(linear(f, weight, bias).to(f.dtype), linear(b, weight).to(f.dtype), *labels)

        contenders = {"fused": with_fused, "product, compiled": torch.compile(with_product, dynamic=False)}
        if self.batch <= 256:  # at 1,024 the pairs take 8 GiB
            contenders |= {"paper": paper, "paper, compiled": torch.compile(paper, dynamic=False)}
        return Race(
            (foreground, background, weight, bias),
            contenders,
            oracle=paper if self.batch <= 72 else with_product,
            tolerance=1e-4 if dtype == torch.float32 else 5e-2,
            flops=(9 if entropy else 3) * 2 * self.batch**2 * self.classes,
            alone=(fused, (linear(foreground, weight, bias), linear(background, weight), *labels)),
        )


CPU_CASES = [
    Case("cross_entropy", 12, 512, 200, "float32"),
    Case("cross_entropy", 72, 2048, 1000, "float32"),
    Case("cross_entropy", 1024, 2048, 1000, "float32"),
    Case("entropy", 72, 2048, 1000, "float32"),
]
GPU_CASES = [
    *CPU_CASES,
    Case("cross_entropy", 8192, 2048, 1000, "float32"),
    Case("cross_entropy", 72, 2048, 1000, "bfloat16"),
    Case("cross_entropy", 1024, 2048, 1000, "bfloat16"),
    Case("cross_entropy", 8192, 2048, 1000, "bfloat16"),
    Case("cross_entropy", 1024, 2048, 21_000, "bfloat16"),
    Case("entropy", 12, 512, 200, "float32"),
    Case("entropy", 1024, 2048, 1000, "bfloat16"),
]


def _time(loss: Loss, inputs: Sequence[Tensor]) -> Row:
    step = functools.partial(baselines.value_and_grads, loss, inputs)
    if not ON_GPU:
        return measure(step)
    row = measure(step, seconds=0.08)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return row | {"graph_ms": measure(graph.replay, seconds=0.01)["ms"]}


def _ceilings() -> tuple[float, float]:
    """FLOPs and bytes per millisecond: of a large product (on a GPU in bfloat16), and of a large copy."""
    size, dtype = (8192, torch.bfloat16) if ON_GPU else (1024, torch.float32)
    matrix, data = (
        torch.randn(size, size, dtype=dtype, device=DEVICE),
        torch.randn(2, 2**27 if ON_GPU else 2**25, device=DEVICE),
    )
    product_ms = measure(lambda: matrix @ matrix, seconds=0.02)["ms"]
    return 2 * size**3 / product_ms, data.nbytes / measure(lambda: data[0].copy_(data[1]), seconds=0.02)["ms"]


def _run(case: Any, ceilings: tuple[float, float], barrier: Any = None, lock: Any = None) -> list[Row]:
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        race = case.race()
        for loss in race.contenders.values():
            baselines.value_and_grads(loss, race.inputs)
        torch.cuda.empty_cache()
    finally:
        if barrier:
            barrier.wait()

    with lock or contextlib.nullcontext():
        rows = []
        for name, loss in race.contenders.items():
            baselines.assert_matches(
                loss, race.oracle, race.inputs, rtol=race.tolerance, grad_rtol=race.tolerance
            )
            rows.append(case._asdict() | {"implementation": name} | _time(loss, race.inputs))
        alone = _time(*race.alone)
        torch.cuda.empty_cache()
    fused = rows[0]
    for row in rows:
        row["speedup"] = row["ms"] / fused["ms"]
        if ON_GPU:
            row["graph_speedup"] = row["graph_ms"] / fused["graph_ms"]
    traffic = 2 * sum(x.nbytes for x in race.alone[1])
    fused["loss_ms"] = alone.get("graph_ms", alone["ms"])
    fused["roofline"] = max(race.flops / ceilings[0], traffic / ceilings[1]) / fused["loss_ms"]
    return rows


def run_cases(subject: str, cases: Sequence[Any]) -> None:
    """Check and time each case's race. For a GPU, processes compile side by side, then take turns."""
    ceilings = _ceilings()
    if not ON_GPU:
        return save(subject, [row for case in cases for row in _run(case, ceilings)])
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    context, rows = multiprocessing.get_context("spawn"), []
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // 2**32)
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        for start in range(0, len(cases), workers):
            wave = cases[start : start + workers]
            run = functools.partial(
                _run, ceilings=ceilings, barrier=manager.Barrier(len(wave)), lock=manager.Lock()
            )
            rows += [row for case_rows in pool.map(run, wave) for row in case_rows]
    save(subject, rows)


if __name__ == "__main__":
    run_cases("pairing", sorted(GPU_CASES) if ON_GPU else CPU_CASES)
