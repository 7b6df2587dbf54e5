"""How large a step is, how many there are, and the learning rate at each."""

import math
from dataclasses import dataclass

from ccl.config import EngineConfig
from ccl.errors import UserError

POWER = 0.9
WARMUP = 0.05  # of the steps, when the batch has grown


def global_batch(config: EngineConfig, ranks: int, resumed: int | None = None) -> int:
    """Images in one optimiser step. A resumed run keeps the batch that it began with."""
    shares = ranks * config.accumulation
    batch = resumed or (config.batch_per_rank * shares if config.batch_per_rank else config.batch_size)
    if batch % shares:
        who = f"{ranks} rank(s)" + f" x {config.accumulation} micro-steps" * (config.accumulation > 1)
        fix = "resume on a number of ranks that divides it"
        if not resumed:
            even = math.ceil(batch / shares) * shares
            fix = f"pass --train.batch_size {even}, or --train.batch_per_rank, which also scales the learning rate"
        raise UserError(f"{who} cannot share a batch of {batch}: {fix}")
    return batch


@dataclass(frozen=True)
class Schedule:
    config: EngineConfig
    batch: int
    steps_per_epoch: int
    power: float = POWER  # of the decay

    @property
    def total(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def last(self) -> int:
        return min(self.total, self.config.max_steps or self.total)

    def rate(self, step: int) -> float:
        """The learning rate of step 1, 2, ...: polynomial decay, and Adam's square-root rule for a grown batch."""
        growth = self.batch / self.config.batch_size
        warmup = WARMUP * (growth > 1) if self.config.warmup is None else self.config.warmup
        rise = min(1, step / max(warmup * self.total, 1))
        return self.config.lr * math.sqrt(growth) * rise * (1 - (step - 1) / self.total) ** self.power
