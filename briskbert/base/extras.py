"""Libraries that only some users need."""

import importlib
from typing import Any

from briskbert.base.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.split(".")[0].replace("_", "-")
        raise InputError(
            f"{purpose} needs the `{extra}` extra. Run `pip install {package}` in its environment."
        ) from None
