"""The networks from pixels to the map X. Pretrained layers keep torchvision's names."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ccl.config import ModelConfig
from ccl.errors import UserError
from ccl.models.non_local import NonLocal
from ccl.models.timm_models import TimmFeatures, create_timm
from ccl.models.winograd import Conv3x3

Layers = list[tuple[str, nn.Module]]


class Normalisation(NamedTuple):
    """Of RGB values in [0, 1]."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


class Backbone(NamedTuple):
    network: nn.Module
    width: int  # d, the channels of X
    stages: tuple[str, ...]  # the layers whose outputs LayerCAM reads, finest first
    normalisation: Normalisation = Normalisation()
    extractor_width: int = 1024


def build_backbone(config: ModelConfig) -> Backbone:
    builders = {
        "vgg16": _vgg16,
        "inception_v3": _inception_v3,
        "resnet50": _resnet,
        "resnet18": _resnet,
        "small": _small,
    }
    return builders.get(config.backbone, _timm)(config)


def timm_backbone(model: Any, size: int) -> Backbone:
    network, card = TimmFeatures(model), model.pretrained_cfg
    try:
        with torch.no_grad():
            width = network.eval()(torch.zeros(1, 3, size, size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"--model.image_size: {card['architecture']} gives no map at {size} pixels"
        ) from error
    layers = [] if card.get("fixed_input_size") else list(getattr(model, "feature_info", ()))[-2:]
    stages = tuple(f"model.{layer['module']}" for layer in layers)
    return Backbone(network.train(), width, stages, Normalisation(card["mean"], card["std"]))


def is_added(name: str) -> bool:
    """Whether a backbone's parameter belongs to a layer that the pretrained network lacks."""
    return "non_local" in name or "wide" in name


def _chain(
    layers: Iterable[tuple[str, nn.Module]], blocks: dict[str, int], config: ModelConfig
) -> nn.Sequential:
    """The layers in a row. `blocks` names those that a non-local block follows, with their channels."""
    chain = OrderedDict()
    for name, layer in layers:
        chain[name] = layer
        if config.non_local and name in blocks:
            chain[f"non_local_{name}"] = NonLocal(blocks[name])
    return nn.Sequential(chain)


def _without(network: nn.Module, names: Collection[str]) -> Layers:
    return [(name, layer) for name, layer in network.named_children() if name not in names]


def _vgg16(config: ModelConfig) -> Backbone:
    layers: list[nn.Module] = []
    channels = 3
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]):
        layers += [nn.MaxPool2d(2)] * (stage > 0)
        for _ in range(depth):
            layers += [_conv(channels, width), nn.LeakyReLU(0.2, inplace=True)]
            channels = width
    named: Layers = [(str(position), layer) for position, layer in enumerate(layers)]
    blocks = {"9": 128, "16": 256, "23": 512, "29": 512}  # pool2, pool3, pool4, conv5_3
    if config.wide:
        del blocks["9"]
        for name, inputs in ("wide1", 512), ("wide2", 1024):
            named.append((name, nn.Sequential(_conv(inputs, 1024), nn.LeakyReLU(0.2, inplace=True))))
    network = nn.Sequential(OrderedDict(features=_chain(named, blocks, config)))
    return Backbone(network, 1024 if config.wide else 512, ("features.22", "features.29"))


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = Conv3x3(inputs, outputs)
    nn.init.kaiming_normal_(conv.weight)  # PyTorch's default fades out over 13 layers without BatchNorm
    return conv


def _inception_v3(config: ModelConfig) -> Backbone:
    from torchvision.models import Inception3

    network = Inception3(aux_logits=False, init_weights=False)
    layers = _without(network, ("Mixed_7a", "Mixed_7b", "Mixed_7c", "avgpool", "dropout", "fc"))
    blocks = {"maxpool2": 192, "Mixed_5d": 288, "Mixed_6e": 768}
    return Backbone(
        _chain(layers, blocks, config), 768, ("Mixed_5d", "Mixed_6e"), Normalisation((0.5,) * 3, (0.5,) * 3)
    )


def _resnet(config: ModelConfig) -> Backbone:
    from torchvision.models import get_model

    network = get_model(config.backbone)
    for layer in network.layer4[0].modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
    width = network.fc.in_features
    blocks = {"layer2": width // 4, "layer3": width // 2, "layer4": width}
    return Backbone(_chain(_without(network, ("avgpool", "fc")), blocks, config), width, ("layer3", "layer4"))


def _timm(config: ModelConfig) -> Backbone:
    model = create_timm(config.backbone, config.image_size, None, num_classes=0)
    backbone = timm_backbone(model, config.image_size)
    if config.non_local:
        backbone.network.non_local = NonLocal(backbone.width)
    return backbone


def _small(config: ModelConfig) -> Backbone:
    layers: Layers = []
    for number, (inputs, outputs, stride) in enumerate(
        [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    ):
        conv = nn.Conv2d(inputs, outputs, 2 + stride, stride, padding=1, bias=False)  # keeps the map centred
        layers.append((f"layer{number}", nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))))
    return Backbone(_chain(layers, {"layer4": 64}, config), 64, ("layer2", "layer4"), extractor_width=64)
