"""Tells the user of a float run when int8 would be at least 1.5 times as fast. docs/performance.md has the timings."""

import logging
from typing import Any

from briskbert.base.native import ENGINE, Kernels, Operands, has_engine
from briskbert.spec.model import ModelSpec

log = logging.getLogger(__name__)

_LEAST_WIDTH = 384  # A narrower model spends too much of its time outside the products.


def hint_at_int8(description: dict[str, Any], spec: ModelSpec, trains: bool) -> None:
    """`description` is that of the run's session."""
    if description["device"] != "cpu" or description["kernels"] == "reference" or not has_engine():
        return
    kernels = Kernels(ENGINE, (), description["kernels"])
    has_dot = kernels.has_instruction(Operands.INT8)
    gains = {"FLOAT": has_dot or kernels.build in ("avx2", "avx512"), "BFLOAT16": has_dot and not trains}
    if (
        gains.get(description["dtype"])
        and spec.hidden_size >= _LEAST_WIDTH
        and not (trains and spec.quantization_aware)
    ):
        log.info("On this CPU, --dtype int8 should be at least 1.5 times as fast, at nearly the same score.")
