"""The `checkpoints/` folder of a run: one file a step, written by the first rank."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ccl.console import say
from ccl.errors import CclError, UserError
from ccl.tensor_files import DamagedFileError, load_tensors, save_tensors
from ccl.world import World

FORMAT = "ccl checkpoint"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int
    world: World

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        def write() -> None:
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise CclError(f"the weights are not finite after step {step}; no checkpoint was overwritten")
            save_tensors(self.folder / f"step-{step:09d}.safetensors", FORMAT, state, {"step": step})
            for old in saved_in(self.folder)[: -self.keep]:
                old.unlink()

        self.world.on_first(write)

    def load(self, last: int) -> tuple[int, dict[str, Tensor] | None]:
        """The newest whole checkpoint's step and state, or (0, None) for a new run. It may not be past `last`."""
        loaded = []

        def choose() -> Path | None:
            damaged = []
            for path in reversed(saved_in(self.folder)):
                try:
                    loaded.append(load_tensors(path, FORMAT))
                except DamagedFileError as error:
                    damaged.append((path, error))
                    continue
                for bad, reason in damaged:
                    say(f"{reason}. Falling back to {path.name}.")
                    bad.replace(bad.with_suffix(".damaged"))
                return path
            if damaged:
                raise UserError(f"{damaged[0][1]}, and no earlier checkpoint is whole: choose a new --out")
            return None

        path = self.world.on_first(choose)
        if path is None:
            return 0, None
        state, header = loaded[0] if loaded else load_tensors(self.folder / path.name, FORMAT)
        if header["step"] > last:
            raise UserError(f"--train.max_steps: {self.folder.parent} is already at step {header['step']}")
        return header["step"], state


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-*.safetensors"))
