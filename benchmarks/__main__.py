"""Every benchmark that this machine can run, or those named: `python -m benchmarks [NAME...]`."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import torch

# What each needs beyond PyTorch. `cpu` marks those that have no GPU in them.
NEEDS = {
    "pairing": (), "decouple": (), "similarity": (), "boxes": (), "loaders": (), "commands": (),
    "table_viii": ("deepspeed",), "training": ("deepspeed",), "scaling": ("deepspeed",),
    "score": ("cpu",), "index": ("cpu",), "tune": ("cpu", "deepspeed", "ray"),
}  # fmt: skip


def reason_to_skip(name: str) -> str | None:
    if "cpu" in NEEDS[name] and torch.cuda.is_available():
        return "it times the CPU: run it with CUDA_VISIBLE_DEVICES=''"
    missing = [module for module in NEEDS[name] if module != "cpu" and not importlib.util.find_spec(module)]
    return f"{missing[0]} is not installed" if missing else None


def main(names: list[str]) -> int:
    failed = 0
    with tempfile.TemporaryDirectory() as cache:
        for name in names:
            if reason := reason_to_skip(name):
                print(f"Skipped {name}: {reason}.", flush=True)
                continue
            start = time.monotonic()
            status = subprocess.call(
                [sys.executable, "-m", f"benchmarks.{name}"], env=os.environ | {"CCL_CACHE": cache}
            )
            print(
                f"{name} {'FAILED after' if status else 'took'} {time.monotonic() - start:.0f} s.", flush=True
            )
            failed |= status != 0
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(NEEDS)))
