"""The baseline of the training benchmark: the same model in a plain PyTorch script.

plain      float32, explicit attention and pairs, torchvision's transforms under a DataLoader
amp        with bf16 autocast and channels-last
compiled   with torch.compile too
"""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks import baselines
from ccl.config import Config
from ccl.models.network import CounterfactualCAM, build_network
from ccl.models.non_local import NonLocal
from ccl.models.winograd import Conv3x3
from ccl.recipes import load_recipe
from ccl.world import cores_per_rank, local_device


class ExplicitAttention(nn.Module):
    def __init__(self, block: NonLocal) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            conv(x).flatten(2) for conv in (self.block.query, self.block.key, self.block.value)
        )
        attended = (query.mT @ key).softmax(-1) @ value.mT
        return x + self.block.norm(self.block.project(attended.mT.unflatten(2, x.shape[2:])))


class PlainModel(nn.Module):
    """Takes over a network's layers. Normalised images and labels in, the loss out."""

    def __init__(self, network: CounterfactualCAM, alpha: float) -> None:
        super().__init__()
        self.network, self.alpha = network, alpha
        for name, block in list(network.named_modules()):
            if isinstance(block, NonLocal):
                network.set_submodule(name, ExplicitAttention(block))
            elif isinstance(block, Conv3x3):
                block.__class__ = nn.Conv2d  # PyTorch's own convolution

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features, classifier = self.network.backbone(images), self.network.classifier
        original, foreground = features.mean((2, 3)), self.network.extractor(features).mean((2, 3))
        background = original - foreground
        return (
            F.cross_entropy(classifier(original), labels)
            + F.cross_entropy(classifier(foreground), labels)
            + baselines.cross_entropy(classifier(baselines.pairs(foreground, background)), labels)
            + self.alpha * baselines.decouple_loss(foreground, background, classifier.weight, labels)
        )


def plain_loader(config: Config, folder: Path, workers: int) -> DataLoader:
    steps = [transforms.RandomResizedCrop(config.model.image_size, (config.loader.min_area, 1))]
    steps += [
        transforms.RandomHorizontalFlip(),
        *[transforms.RandAugment()] * (config.loader.augment == "rand_augment"),
    ]
    steps += [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    images = ImageFolder(folder / "train", transforms.Compose(steps))
    pin = torch.cuda.is_available()
    return DataLoader(
        images, config.train.batch_size, True, num_workers=workers, pin_memory=pin, drop_last=True
    )


def train(config: Config, data: Path, out: Path, strength: str) -> None:
    device, amp = local_device(), strength != "plain"
    layout = torch.channels_last if amp else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    loader = plain_loader(config, data, workers=min(cores_per_rank() - 1, 16))
    network = build_network(config.model, len(loader.dataset.classes))
    model = PlainModel(network, config.loss.alpha).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), config.train.lr)
    forward = torch.compile(model) if strength == "compiled" else model
    out.mkdir(parents=True)
    step, since = 0, time.perf_counter()
    for _ in range(config.train.epochs):
        for images, labels in loader:
            images = images.to(device, non_blocking=True).contiguous(memory_format=layout)
            with torch.autocast(device.type, torch.bfloat16, enabled=amp):
                loss = forward(images, labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % config.train.log_every == 0:
                row = {"step": step, "loss": loss.item()}
                row["images_per_second"] = (
                    config.train.log_every * len(images) / (time.perf_counter() - since)
                )
                row |= (
                    {"gpu_memory_mb": torch.cuda.max_memory_reserved() / 2**20}
                    if device.type == "cuda"
                    else {}
                )
                with (out / "metrics.jsonl").open("a") as file:
                    file.write(json.dumps(row) + "\n")
                since = time.perf_counter()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("strength", choices=("plain", "amp", "compiled"))
    for flag in ("--recipe", "--data", "--out"):
        parser.add_argument(flag, required=True)
    known, rest = parser.parse_known_args()
    overrides = {flag.removeprefix("--"): value for flag, value in zip(rest[::2], rest[1::2], strict=True)}
    train(load_recipe(known.recipe, overrides), Path(known.data), Path(known.out), known.strength)
