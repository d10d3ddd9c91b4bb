"""The figures of summary.json, and the parameter table."""

import math
import statistics
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from briskbert.config.bert_config import BertConfig
from briskbert.model.weights import layer_of, part_of, weight_shapes
from briskbert.report.report import Report, StepRecord


class Speed(Report):
    """Rates of the median step after the first, which pays for fresh memory."""

    def __init__(self) -> None:
        self._samples, self._tokens = array("d"), array("d")

    def step(self, record: StepRecord) -> None:
        self._samples.append(record.samples / record.seconds)
        self._tokens.append(record.tokens / record.seconds)

    def figures(self) -> dict[str, Any]:
        rates = {"samples_per_s": self._samples, "tokens_per_s": self._tokens}
        return {name: statistics.median(values[1:] or values) if values else None for name, values in rates.items()}


class Latencies(Report):
    def __init__(self) -> None:
        self.seconds = array("d")

    def step(self, record: StepRecord) -> None:
        self.seconds.extend(record.latencies)

    def milliseconds(self) -> dict[str, float]:
        values = 1e3 * np.array(self.seconds)
        figures = {"mean": values.mean(), "min": values.min(), "max": values.max()}
        figures |= {f"p{share}": np.percentile(values, share) for share in (50, 90, 99)}
        return {name: float(value) for name, value in figures.items()}


def parameter_table(config: BertConfig, trained: Collection[str]) -> list[str]:
    counts: Counter[str] = Counter()
    training: Counter[str] = Counter()
    for name, shape in weight_shapes(config).items():
        part = part_of(name) if layer_of(name) is None else f"{config.num_layers} layers"
        counts[part] += math.prod(shape)
        training[part] += math.prod(shape) if name in trained else 0
    rows = [(part, count, training[part]) for part, count in counts.items()] + [
        ("total", counts.total(), training.total())
    ]
    return [f"{'part':<12}{'parameters':>14}{'trained':>14}"] + [f"{part:<12}{a:>14,}{b:>14,}" for part, a, b in rows]


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
