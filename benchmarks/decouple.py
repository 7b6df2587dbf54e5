"""The decoupled loss, forward and backward, in float32: `python -m benchmarks.decouple`.

The baselines are the paper's formula, eager and compiled. pairing.py describes the columns.
"""

from typing import NamedTuple

import torch

from benchmarks import baselines
from benchmarks.harness import DEVICE
from benchmarks.pairing import ON_GPU, Race, run_cases
from ccl_kernels import decouple_loss


class Case(NamedTuple):
    batch: int
    features: int
    classes: int

    def race(self) -> Race:
        n, d, classes = self
        matrices = [torch.randn(rows, d, device=DEVICE) for rows in (n, n, classes)]
        inputs = (*matrices, torch.randint(classes, (n,), device=DEVICE))
        paper = baselines.decouple_loss
        return Race(
            inputs,
            {"fused": decouple_loss, "paper": paper, "paper, compiled": torch.compile(paper, dynamic=False)},
            oracle=paper,
            tolerance=1e-2,  # among millions of cosines, rounding changes the sign of a few
            flops=3 * 2 * n * (2 * classes + n) * d,
            alone=(decouple_loss, inputs),
        )


CPU_CASES = [Case(12, 512, 200), Case(72, 2048, 1000), Case(256, 2048, 1000)]
GPU_CASES = [
    *CPU_CASES,
    Case(1024, 2048, 1000),
    Case(8192, 2048, 1000),
    Case(1024, 2048, 21_000),
]

if __name__ == "__main__":
    run_cases("decouple", GPU_CASES if ON_GPU else CPU_CASES)
