"""Dynamic loss scaling for fp16.

Under ZeRO, DeepSpeed's autocast gives each rank a scaler of its own, and their scales can drift apart.
This one unscales each gradient as it arrives, so the engine sees true gradients at every stage.
"""

from collections.abc import Iterable

from torch import nn

from ccl.errors import CclError

GROW_AFTER = 2000  # steps without an overflow
SMALLEST = 2.0**-10


class LossScale:
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.value = 2.0**14
        self.clean_steps = 0
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient / self.value)

    def update(self, applied: bool) -> None:
        self.clean_steps = self.clean_steps + 1 if applied else 0
        if not applied:
            self.value /= 2
        elif self.clean_steps % GROW_AFTER == 0:
            self.value *= 2
        if self.value < SMALLEST:
            raise CclError(
                "the gradients overflow in fp16 at every loss scale: use --train.precision bf16 or fp32"
            )
