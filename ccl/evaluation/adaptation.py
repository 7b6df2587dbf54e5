"""Test-time adaptation: online, without labels, on a copy of the model."""

import copy
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import numpy as np
import torch
from torch import nn

from ccl.config import Config
from ccl.data.index import Split
from ccl.data.loader import load_batches
from ccl.data.sampler import fixed_plan, shuffled
from ccl.errors import UserError
from ccl.evaluation.inference import Load, Predicted
from ccl.models.heatmaps import predict
from ccl.models.network import CounterfactualCAM, build_network
from ccl.models.saved import TrainedModel
from ccl.objectives import adaptation_loss, pooled, tent_loss
from ccl.world import World

Method = Literal["ccl", "tent"]


def check_adaptation(model: TrainedModel, method: Method, world: World) -> None:
    if method == "ccl" and model.network.extractor is None:
        raise UserError("--adapt ccl needs a model with a foreground extractor: pass --adapt tent or none")
    if method == "tent" and not model.network.batch_norms():
        raise UserError("--adapt tent adapts BatchNorm, and this model has none: pass --adapt ccl or none")
    if model.config.adapt.batch_size % world.size:
        raise UserError(f"{world.size} ranks cannot share --adapt.batch_size {model.config.adapt.batch_size}")


def check_settings(config: Config, method: Method | None) -> None:
    """Whether a model that is yet to be trained with these settings could be evaluated so."""
    model = TrainedModel(build_network(config.model, 2), config, [])
    model.prepare_heatmaps(torch.device("cpu"))
    if method:
        check_adaptation(model, method, World(torch.device("cpu")))


def adapt(
    model: TrainedModel,
    method: Method,
    split: Split,
    window: np.ndarray,
    world: World,
    load: Load = load_batches,
) -> Iterator[Predicted | None]:
    """Predict each batch on its own statistics, then take one step on it. Labels only choose plain CAM's map."""
    config = model.config
    network, parameters = _prepare(model.network, method, world)
    optimizer = torch.optim.Adam(parameters, config.adapt.lr, fused=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=network.precision == torch.float16)
    order, fresh = _batches(len(split), config.adapt.batch_size, config.seed, world)
    plans = [fixed_plan(indices, window) for indices in order]
    with closing(load(split, plans, config.model.image_size, config.loader, world.device)) as batches:
        for batch, count in zip(batches, fresh, strict=True):
            output = network(batch.images)
            prediction = predict(network, batch.images, config.eval, batch.labels, output)
            if method == "tent":
                loss = tent_loss(network.log_probabilities(output))
            else:
                vectors = world.concatenate(pooled(output))
                predicted = world.concatenate(prediction.log_probabilities.argmax(1))
                loss = adaptation_loss(
                    vectors, predicted, network.classifier, config.adapt, config.loss.backend
                )
            scaler.scale(loss).backward()
            world.average_([parameter.grad for parameter in parameters if parameter.grad is not None])
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield (
                Predicted(batch.indices[:count], batch.labels[:count], prediction.first(count))
                if count
                else None
            )


def _batches(images: int, size: int, seed: int, world: World) -> tuple[np.ndarray, list[int]]:
    """This rank's indices in each step, and how many of them are new.

    Images already scored fill up the last batch, so that no step rests on the statistics of one image.
    """
    size = min(size, math.ceil(images / world.size) * world.size)
    positions = np.arange(math.ceil(images / size) * size).reshape(-1, world.size, size // world.size)[
        :, world.rank
    ]
    return shuffled(seed, 0, images)[positions % images], (positions < images).sum(1).tolist()


def _prepare(
    source: CounterfactualCAM, method: Method, world: World
) -> tuple[CounterfactualCAM, list[torch.Tensor]]:
    network = copy.deepcopy(source).eval().requires_grad_(False)
    if world.size > 1 and world.device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(network)
    adapted: list[nn.Module] = [layer.train() for layer in network.batch_norms()]
    if method == "ccl" and network.extractor is not None:
        adapted += [network.extractor, network.classifier]
    return network, [parameter.requires_grad_() for module in adapted for parameter in module.parameters()]
