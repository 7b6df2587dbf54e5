"""`ccl fetch`: download pretrained weights ahead, for nodes without a network."""

from typing import Any

from ccl.config import Config
from ccl.errors import UserError
from ccl.models.lookup import load_model
from ccl.models.weights import fetch_backbone
from ccl.results import publish


def fetch(config: Config, model: str | None = None) -> dict[str, Any]:
    if model:
        load_model(model)
        return publish({"model": model, "weights": "in the Hugging Face cache"}, None)
    if not config.model.pretrained:
        raise UserError("--recipe: this recipe starts from random weights, so there is nothing to fetch")
    return publish(
        {"backbone": config.model.backbone, "weights": str(fetch_backbone(config.model.backbone))}, None
    )
