"""The paper's Table VIII for every backbone, at batch 12 and 200 classes: `python -m benchmarks.table_viii`.

    multiply_adds_g   of convolutions and linear layers for one image, as the paper counts
    flops_g           twice the multiply-adds of every product, attention's included
    traffic_mb        what the operators of one image's float32 forward pass read and write
    losses_share      of a training step, spent in the pairing and decoupled losses

Steps run on the engine with the images already on the device, and are not compiled.
"""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import ccl
from benchmarks.harness import DEVICE, measure, save
from ccl.models.network import CounterfactualCAM
from ccl.recipes import load_recipe
from ccl.training.engine import Engine
from ccl.training.step import TrainingStep
from ccl.world import World, local_device
from ccl_kernels import decouple_loss, pair_cross_entropy

BATCH, CLASSES = 12, 200
SIZES = {"vgg16": 224, "inception_v3": 299, "resnet50": 224, "resnet18": 224}
ON_GPU = DEVICE.type == "cuda"


class Traffic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.total += sum(
                leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)
            )
        return result


@torch.no_grad()
def counts(network: CounterfactualCAM, size: int) -> dict[str, float]:
    image = torch.rand(1, 3, size, size)
    with Traffic() as traffic:
        network.eval()(image)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network.to("meta")(image.to("meta"))  # where attention is not padded
    by_op = counter.get_flop_counts()["Global"]
    return {
        "parameters_m": sum(parameter.numel() for parameter in network.parameters()) / 1e6,
        "multiply_adds_g": (by_op[torch.ops.aten.convolution] + by_op[torch.ops.aten.addmm]) / 2e9,
        "flops_g": sum(by_op.values()) / 1e9,
        "traffic_mb": traffic.total / 2**20,
    }


def added_memory(run: Callable[[], object]) -> float:
    """The most that `run` allocates at once, in bytes."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - held
    with profile(profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return float(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


def losses_ms(width: int) -> float:
    shapes = (BATCH, CLASSES), (BATCH, CLASSES), (BATCH, width), (BATCH, width), (CLASSES, width)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    labels = torch.arange(BATCH, device=DEVICE)

    def run() -> object:
        return torch.autograd.grad(
            pair_cross_entropy(*inputs[:2], labels) + decouple_loss(*inputs[2:], labels), inputs
        )

    if not ON_GPU:
        return measure(run)["ms"]
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # as a training step runs them
        run()
    return measure(graph.replay, seconds=0.02)["ms"]


def speeds(network: CounterfactualCAM, size: int) -> dict[str, float]:
    config = load_recipe("cub/vgg16", {"train.compile": "never", "model.image_size": size})
    world = World(local_device())
    step = TrainingStep(network, config, 0, world)
    engine = Engine(step, step.parameter_groups(), config.train, BATCH, world)
    step.speed_up(images := step.example_images(BATCH))
    engine.set_rate(1e-6)
    labels = torch.arange(BATCH, device=DEVICE)
    weights = sum(parameter.nbytes for parameter in network.parameters())
    assert engine.learn(images, labels)["loss"].isfinite()
    training = measure(lambda: engine.learn(images, labels), warmup=ON_GPU)
    # Outside the CUDA graph, whose buffers are allocated once. Adam holds two moments beside each weight.
    memory = 3 * weights + added_memory(
        lambda: torch.autograd.grad(step.terms(images, labels)["loss"], [*network.parameters()])
    )
    with torch.no_grad():
        network.eval()
        inference = measure(lambda: network(images), warmup=1)
        row = {
            "train_images_per_s": 1e3 * BATCH / training["ms"],
            "train_spread": training["ms_p80"] / training["ms_p20"] - 1,
            "inference_images_per_s": 1e3 * BATCH / inference["ms"],
            "train_memory_mb": memory / 2**20,
            "inference_memory_mb": (weights + added_memory(lambda: network(images))) / 2**20,
        }
    if network.extractor is not None:
        row["losses_share"] = losses_ms(network.classifier.in_features) / training["ms"]
    return row


def main() -> None:
    rows = []
    for backbone, size in SIZES.items():
        for name, counterfactual in ("baseline", False), ("CCL", True):
            counted, timed = (
                ccl.create_model(backbone, CLASSES, counterfactual=counterfactual) for _ in range(2)
            )
            rows.append({"backbone": backbone, "model": name} | counts(counted, size) | speeds(timed, size))
            gc.collect()
    save("table_viii", rows)


if __name__ == "__main__":
    main()
