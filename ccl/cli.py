"""The `ccl` command. Heavy libraries load only once the flags are known to be good."""

import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from ccl import flags, lifetime
from ccl.albums import flags as album_flags
from ccl.albums.config import AlbumConfig
from ccl.config import Config
from ccl.errors import CclError
from ccl.recipes import is_for_albums, load_recipe

_COMMANDS = flags.COMMANDS | {
    "albums": (
        "Name an album's event and rank its photos, with DistAS.",
        lambda parser: parser.commands(album_flags.COMMANDS),
    )
}
_MODULES = {  # the others are in ccl.commands
    "train": "ccl.training.job",
    "tune": "ccl_tune.search",
    "albums train": "ccl.albums.job",
    "albums tune": "ccl_tune.search",
    "albums rank": "ccl.albums.rank",
    "albums tables": "ccl.albums.tables",
    **{f"albums {name}": "ccl.albums.commands" for name in ("features", "evaluate", "generate")},
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 if the work failed or found problems; 2 for a mistake in the input."""
    launched = "WORLD_SIZE" in os.environ
    if launched:
        lifetime.end_with_launcher()
    try:
        results = _run(*flags.parse(_routed(sys.argv[1:] if argv is None else argv), _COMMANDS))
    except CclError as error:
        status = lifetime.report(error)
    except KeyboardInterrupt:
        status = 130
    except Exception:
        if not launched:
            raise
        traceback.print_exc()
        status = 1
    else:
        return 1 if results.get("problems") else 0
    if launched:  # an orderly exit could wait for ranks that will never answer
        sys.stdout.flush()
        os._exit(status)
    return status


def _routed(argv: Sequence[str]) -> Sequence[str]:
    """With an album recipe, `train` and `tune` are the albums' commands, and so is ccl/train.py."""
    words = [part for word in argv for part in word.split("=", 1)]
    recipes = [value for flag, value in itertools.pairwise(words) if flag == "--recipe"]
    return (
        ["albums", *argv] if recipes and argv[0] in ("train", "tune") and is_for_albums(recipes[-1]) else argv
    )


def _run(command: str, arguments: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if "recipe" in arguments:
        kind = AlbumConfig if command.startswith("albums ") else Config
        arguments["config"] = load_recipe(arguments.pop("recipe"), overrides, kind=kind)
    elif overrides:
        arguments["overrides"] = overrides
    if arguments.get("adapt") == "none":
        arguments["adapt"] = None
    module = _MODULES.get(command, f"ccl.commands.{command}")
    return getattr(importlib.import_module(module), command.split()[-1])(**arguments)
