"""`ccl scenes`: the generated data set."""

from pathlib import Path
from typing import Any

from ccl.data.scenes import SHAPES, write_scenes
from ccl.recipes import load_settings
from ccl.results import publish


def scenes(out: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    splits = write_scenes(out, load_settings(overrides or {}).seed)
    return publish({"classes": len(SHAPES), "splits": splits}, out)
