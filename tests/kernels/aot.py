"""Compiles the Triton launches that a function makes, for GPUs that need not be there.

    def launches():  # at the top level of a test file
        some_op(torch.empty(8, 100), backend="triton")

    def test_compiles():
        for kernel in compile_launches(launches):
            assert kernel.spilled_bytes == 0, kernel

The function runs on CPU tensors, once for each architecture, in a process without TRITON_INTERPRET. Kernels
are specialised and compiled as for a real launch but do not run, so their outputs stay uninitialised.
"""

import dataclasses
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ARCHITECTURES = (80, 90)
ROOT = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    architecture: int
    constants: dict  # the constexpr arguments as text, num_warps and num_stages
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: str | None  # "wgmma", "mma" or None


def compile_launches(function, architectures=ARCHITECTURES):
    """One `Kernel` for each distinct launch of `function()` on each architecture."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [environment.get("PYTHONPATH"), str(ROOT), str(ROOT / "kernels")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [
        sys.executable,
        __file__,
        inspect.getfile(function),
        function.__name__,
        *map(str, architectures),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [Kernel(**fields) for fields in json.loads(result.stdout.splitlines()[-1])]
    assert kernels, f"{function.__name__} launched no Triton kernel"
    return kernels


class _AbsentGpu:
    """As much of a Triton driver as compiling needs. Kernels are kept by device, hence one per target."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def _record(function, architectures):
    import triton

    import ccl_kernels.backend

    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    ccl_kernels.backend._INTERPRETED = True  # lets CPU tensors take the Triton path
    for architecture in architectures:
        triton.runtime.driver.set_active(_AbsentGpu(architecture))
        function()
    return compiled.values()


def _describe(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    names, metadata = kernel.src.fn.arg_names, kernel.metadata
    constants = {names[path[0]]: str(value) for path, value in kernel.src.constants.items()}
    constants |= {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
    instruction = re.search(r"\b(wgmma)\.mma_async|\b(mma)\.sync", kernel.asm["ptx"])
    tensor_cores = instruction and instruction[instruction.lastindex]
    return Kernel(
        kernel.name, metadata.target.arch, constants, registers, stack, metadata.shared, tensor_cores
    )


if __name__ == "__main__":
    path, name, *targets = sys.argv[1:]
    recorded = _record(runpy.run_path(path)[name], map(int, targets))
    print(json.dumps([dataclasses.asdict(_describe(kernel)) for kernel in recorded]))
