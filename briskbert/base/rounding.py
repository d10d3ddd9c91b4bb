"""Whole-number division that rounds up."""

from typing import Any


def divide_up(count: Any, size: Any) -> Any:
    """Of integers, or of arrays of them."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple
