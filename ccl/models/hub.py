"""Pretrained weights from the Hugging Face hub."""

import logging
from pathlib import Path

from ccl.errors import UserError


def fetch(repository: str) -> Path:
    """A hub repository's weights. Once they are in the hub's cache, the network is not touched."""
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # its errors and its HTTP library's share no base class
        raise UserError(
            f"cannot download the weights {repository} ({type(error).__name__}): run `ccl fetch` on a machine "
            "with a network and share its HF_HOME; for training, --model.weights also takes a file"
        ) from error
