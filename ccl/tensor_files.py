"""Model files and checkpoints: safetensors with a format version, a JSON header and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ccl.errors import UserError
from ccl.files import atomic

FORMAT_VERSION = 1


class DamagedFileError(UserError):
    """The file is cut off, or its bytes have changed."""


def save_tensors(path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    metadata |= {"format": kind, "format_version": str(FORMAT_VERSION)}
    metadata["checksum"] = _checksum(tensors, metadata)
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, metadata = read_safetensors(path)
    if (kind, metadata.get("format")) == ("ccl model", "ccl album model"):
        raise UserError(f"{path} is an album model: use it with `ccl albums`")
    if metadata.get("format") != kind:
        raise DamagedFileError(f"{path} is not a {kind} file")
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which this ccl is too old for: upgrade it")
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match")
    return tensors, {key: json.loads(value) for key, value in metadata.items() if key != "format"}


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is cut off, or not a safetensors file ({error})") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    crc = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
