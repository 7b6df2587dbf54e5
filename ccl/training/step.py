"""What the engine trains: the network and its loss as one module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ccl.config import Config, TrainConfig
from ccl.errors import UserError
from ccl.models.backbones import is_added
from ccl.models.network import CounterfactualCAM, autocast_type
from ccl.objectives import Terms, pooled, training_loss
from ccl.training.acceleration import accelerate, choose_acceleration, prepare_device
from ccl.training.bank import Bank
from ccl.world import World


def resolve_batch_norm(config: TrainConfig, world: World) -> str:
    on_gpu = world.device.type == "cuda"
    if config.batch_norm == "sync" and world.size > 1 and not on_gpu:
        raise UserError("--train.batch_norm sync needs GPUs: on the CPU use local or frozen")
    if config.batch_norm in ("auto", "sync"):
        return "sync" if on_gpu and world.size > 1 else "local"
    return config.batch_norm


class TrainingStep(nn.Module):
    """This rank's images and labels in; the loss terms of the global batch out. The run will see `images` in all."""

    def __init__(self, network: CounterfactualCAM, config: Config, images: int, world: World) -> None:
        super().__init__()
        self.network, self.config, self.world = network, config, world
        self.batch_norm = resolve_batch_norm(config.train, world)
        self.precision = autocast_type(config.train.precision, world.device)
        banked = config.loss.bank and config.model.counterfactual
        self.bank = Bank(config.loss.bank, network.classifier.in_features) if banked else None
        synced = self.batch_norm == "sync" and bool(network.batch_norms())
        if synced:
            nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.acceleration = choose_acceleration(config, images, self.precision, synced, world)
        # Between ranks the pooled vectors are exchanged, and only the network before that is sped up.
        self.fast: Callable[..., Any] = self.terms if world.size == 1 else self._vectors
        prepare_device(world.device)
        self.train()

    def example_images(self, count: int) -> Tensor:
        size = self.config.model.image_size
        pixels = torch.randint(256, (count, size, size, 3), dtype=torch.uint8, device=self.world.device)
        return pixels.permute(0, 3, 1, 2)

    def speed_up(self, example: Tensor) -> None:
        """Compile or capture the step for inputs like `example`, once the engine has placed the weights."""
        labels = example.new_zeros(len(example), dtype=torch.int64)
        inputs = (example, labels) if self.world.size == 1 else (example,)
        self.fast = accelerate(self.fast, inputs, self, self.acceleration)

    @torch.no_grad()
    def frozen_part(self, images: Tensor) -> Tensor:
        """What a frozen backbone never changes, as float32: the map X, or all the way to the `pooled` vectors.

        The step takes either in place of the 8-bit images.
        """
        if self.config.model.counterfactual and not self.config.model.gated:
            return self.network.features(images).float()
        return pooled(self.network(images))

    def forward(self, images: Tensor, labels: Tensor) -> Terms:
        if self.world.size == 1:
            return self.fast(images, labels)
        return self._loss(self.world.concatenate(self.fast(images)), self.world.concatenate(labels))

    def _vectors(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == torch.uint8:
            return pooled(self.network(inputs))
        return inputs if inputs.dim() == 3 else pooled(self.network.head(inputs))

    def _loss(self, vectors: Tensor, labels: Tensor) -> Terms:
        bank = self.bank.exchange(vectors[:, 0] - vectors[:, 1]) if self.bank else None
        terms = training_loss(vectors, labels, self.network.classifier, self.config.loss, bank)
        return {name: term if name == "loss" else term.detach() for name, term in terms.items()}

    def terms(self, images: Tensor, labels: Tensor) -> Terms:
        return self._loss(self._vectors(images), labels)

    def train(self, mode: bool = True) -> "TrainingStep":
        super().train(mode)
        self.network.precision = self.precision
        self.network.backbone.train(mode and not self.config.model.frozen)
        for layer in self.network.batch_norms() if self.batch_norm == "frozen" else ():
            layer.eval()
        return self

    def parameter_groups(self) -> list[tuple[float, list[nn.Parameter]]]:
        """Factors on the learning rate: for the pretrained layers, the new ones, and the classifier."""
        pretrained, added, classifier = [], [], list(self.network.classifier.parameters())
        for name, parameter in self.network.named_parameters():
            if name.startswith("backbone.") and not is_added(name):
                pretrained.append(parameter)
            elif not name.startswith("classifier."):
                added.append(parameter)
        train = self.config.train
        backbone_scale = 0.0 if self.config.model.frozen else train.backbone_lr_scale
        return [(backbone_scale, pretrained), (1.0, added), (train.classifier_lr_scale, classifier)]

    @torch.no_grad()
    def merge_statistics(self) -> None:
        """DeepSpeed leaves each rank its own BatchNorm statistics."""
        if self.batch_norm == "local":
            layers = self.network.batch_norms()
            self.world.average_([b for layer in layers for b in layer.buffers() if b.is_floating_point()])
