"""Tells the user of a float run when int8 would be at least 1.5 times as fast. docs/performance.md has the timings."""

import logging
from typing import Any

from briskbert.base.native import ENGINE, Kernels, Operands, has_engine
from briskbert.spec.model import ModelSpec

log = logging.getLogger(__name__)


def _least_width(dtype: str, kernels: Kernels, trains: bool) -> int | None:
    """A narrower model spends too much of its time outside the products. None if no model gains enough."""
    has_dot = kernels.has_instruction(Operands.INT8)
    if dtype == "BFLOAT16":
        return 384 if has_dot and not trains else None
    if has_dot:
        return 384
    return (768 if trains else 384) if kernels.build in ("avx2", "avx512") else None


def hint_at_int8(description: dict[str, Any], spec: ModelSpec, trains: bool) -> None:
    """`description` is that of the run's session."""
    on_kernels = description["device"] == "cpu" and description["kernels"] != "reference" and has_engine()
    if not on_kernels or description["dtype"] == "INT8" or (trains and spec.quantization_aware):
        return
    least = _least_width(description["dtype"], Kernels(ENGINE, (), description["kernels"]), trains)
    if least and spec.hidden_size >= least:
        log.info("On this CPU, --dtype int8 should be at least 1.5 times as fast, at nearly the same score.")
