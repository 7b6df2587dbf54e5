"""The `ccl` command. Heavy libraries load only once the flags are known to be good."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from ccl import flags, lifetime
from ccl.errors import CclError
from ccl.recipes import load_recipe

_MODULES = {"train": "ccl.training.job", "tune": "ccl_tune.search"}  # the others are in ccl.commands


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 if the work failed or found problems; 2 for a mistake in the input."""
    launched = "WORLD_SIZE" in os.environ
    if launched:
        lifetime.end_with_launcher()
    try:
        results = _run(*flags.parse(argv))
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


def _run(command: str, arguments: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if "recipe" in arguments:
        arguments["config"] = load_recipe(arguments.pop("recipe"), overrides)
    elif overrides:
        arguments["overrides"] = overrides
    if arguments.get("adapt") == "none":
        arguments["adapt"] = None
    module = _MODULES.get(command, f"ccl.commands.{command}")
    return getattr(importlib.import_module(module), command)(**arguments)
