"""Tells the user what a session runs on, and when int8 would be much quicker."""

import logging
from typing import Any

from briskbert.base.native import ENGINE, Kernels, Operands, has_engine
from briskbert.spec.model import ModelSpec

log = logging.getLogger(__name__)

_LEAST_WIDTH = 384  # A narrower model spends too much of its time outside the products.


def _is_much_quicker_in_int8(description: dict[str, Any], spec: ModelSpec, trains: bool) -> bool:
    """By 1.5 times or more. docs/performance.md has the timings."""
    if description["device"] != "cpu" or description["kernels"] == "reference" or not has_engine():
        return False
    kernels = Kernels(ENGINE, (), description["kernels"])
    has_dot = kernels.has_instruction(Operands.INT8)
    gains = {"FLOAT": has_dot or kernels.build in ("avx2", "avx512"), "BFLOAT16": has_dot and not trains}
    needs_floats = trains and spec.quantization_aware
    return gains.get(description["dtype"], False) and spec.hidden_size >= _LEAST_WIDTH and not needs_floats


def announce(description: dict[str, Any], spec: ModelSpec, trains: bool) -> None:
    settings = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in description.items())
    log.info(f"Running with {settings}.")
    if _is_much_quicker_in_int8(description, spec, trains):
        log.info("On this CPU, --dtype int8 should be at least 1.5 times as fast, at nearly the same score.")
