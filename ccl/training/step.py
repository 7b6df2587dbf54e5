"""What the engine trains: the network and its loss as one module."""

import torch
from torch import Tensor, nn

from ccl.config import Config, TrainConfig
from ccl.errors import UserError
from ccl.models.backbones import is_added
from ccl.models.network import CounterfactualCAM, autocast_type
from ccl.objectives import Terms, pooled, training_loss
from ccl.world import World


def resolve_batch_norm(config: TrainConfig, world: World) -> str:
    on_gpu = world.device.type == "cuda"
    if config.batch_norm == "sync" and world.size > 1 and not on_gpu:
        raise UserError("--train.batch_norm sync needs GPUs: on the CPU use local or frozen")
    if config.batch_norm in ("auto", "sync"):
        return "sync" if on_gpu and world.size > 1 else "local"
    return config.batch_norm


class TrainingStep(nn.Module):
    """This rank's images and labels in; the loss terms of the global batch out."""

    def __init__(self, network: CounterfactualCAM, config: Config, world: World) -> None:
        super().__init__()
        self.network, self.config, self.world = network, config, world
        self.batch_norm = resolve_batch_norm(config.train, world)
        self.precision = autocast_type(config.train.precision, world.device)
        if self.batch_norm == "sync":
            nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.train()

    def forward(self, images: Tensor, labels: Tensor) -> Terms:
        vectors = self.world.concatenate(pooled(self.network(images)))
        return training_loss(
            vectors, self.world.concatenate(labels), self.network.classifier, self.config.loss
        )

    def train(self, mode: bool = True) -> "TrainingStep":
        super().train(mode)
        self.network.precision = self.precision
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
        return [(train.backbone_lr_scale, pretrained), (1.0, added), (train.classifier_lr_scale, classifier)]

    @torch.no_grad()
    def merge_statistics(self) -> None:
        """DeepSpeed leaves each rank its own BatchNorm statistics."""
        if self.batch_norm == "local":
            layers = self.network.batch_norms()
            self.world.average_([b for layer in layers for b in layer.buffers() if b.is_floating_point()])
