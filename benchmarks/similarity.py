"""L_sim of DistAS, forward and backward, in float32: `python -m benchmarks.similarity`.

The baselines are the paper's formula, eager and compiled. pairing.py describes the columns.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import DEVICE
from benchmarks.pairing import ON_GPU, Race, run_cases
from ccl_kernels import similarity_loss

DELTA = 0.8


def paper_similarity(x: Tensor, x_other: Tensor, beta: Tensor, beta_other: Tensor, delta: float) -> Tensor:
    """The equations in the dtype of `beta`: in float64 they are the tests' oracle."""
    x, x_other, beta, beta_other = (
        F.normalize(rows.to(beta.dtype), dim=-1) for rows in (x, x_other, beta, beta_other)
    )
    alike = x @ x_other.mT
    return torch.linalg.matrix_norm(alike * (alike > delta) - beta @ beta_other.mT).mean()


class Case(NamedTuple):
    pairs: int
    photos: int
    features: int
    events: int

    def race(self) -> Race:
        pairs, photos, d, events = self
        # Photos are noisy copies of eight scenes, so cosines fall on both sides of δ and none is near it.
        scenes = torch.randn(8, d, device=DEVICE)[torch.randint(8, (2, pairs, photos), device=DEVICE)]
        x, x_other = scenes + 0.2 * torch.randn_like(scenes)
        betas = tuple(torch.randn(2, pairs, photos, events, device=DEVICE).softmax(2))
        fused, paper, compiled = (
            functools.partial(loss, x, x_other, delta=DELTA)
            for loss in (similarity_loss, paper_similarity, torch.compile(paper_similarity, dynamic=False))
        )
        return Race(
            betas,
            {"fused": fused, "paper": paper, "paper, compiled": compiled},
            oracle=paper,
            tolerance=1e-4,
            flops=2 * pairs * photos**2 * (d + 3 * events),
            # The roofline counts each input twice, and features are only read: so one side stands for both,
            # as integers, which ask for no gradient.
            alone=(lambda beta, other, _: fused(beta, other), (*betas, x.view(torch.int32))),
        )


CPU_CASES = [Case(64, 16, 512, 14), Case(64, 16, 2048, 23), Case(64, 100, 2048, 23)]
GPU_CASES = [*CPU_CASES, Case(1024, 16, 2048, 23), Case(8, 1200, 2048, 23)]

if __name__ == "__main__":
    run_cases("similarity", GPU_CASES if ON_GPU else CPU_CASES)
