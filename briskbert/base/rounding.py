"""Whole-number division that rounds up."""

from typing import Any


def divide_up(count: Any, size: Any) -> Any:
    """Of integers, or of arrays of them."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def round_up_in_steps(count: int, least_step: int, steps: int) -> int:
    """To the next of so many `steps` between two powers of two."""
    return round_up(count, max(least_step, (1 << count.bit_length()) // (2 * steps)))
