"""Progress bars, shown on a terminal only."""

import logging
import sys
from typing import Any

from tqdm import tqdm

_enabled = True


def enable_progress_bars(enabled: bool) -> None:
    global _enabled
    _enabled = enabled


def progress_bar(title: str, total: int, unit: str, **settings: Any) -> "tqdm[Any]":
    shown = _enabled and sys.stderr.isatty() and logging.getLogger("briskbert").isEnabledFor(logging.INFO)
    return tqdm(desc=title, total=total, unit=unit, disable=not shown, leave=False, dynamic_ncols=True, **settings)
