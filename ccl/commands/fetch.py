"""`ccl fetch`: download pretrained weights ahead, for nodes without a network."""

from typing import Any

from ccl.config import Config
from ccl.errors import UserError
from ccl.models.guide import OWN
from ccl.models.timm_models import hub_weights
from ccl.models.weights import fetch_backbone
from ccl.results import publish


def fetch(config: Config, model: str | None = None) -> dict[str, Any]:
    files = {}
    if model:
        files[model] = hub_weights(model, "--model")
    elif config.model.pretrained:
        files[config.model.backbone] = fetch_backbone(config.model.backbone)
    if config.eval.guide and config.eval.guide != OWN:
        files[config.eval.guide] = hub_weights(config.eval.guide, "--eval.guide")
    if not files:
        raise UserError("--recipe: this recipe starts from random weights, so there is nothing to fetch")
    return publish({name: str(file) for name, file in files.items()}, None)
