"""Precision, recall and F1 from counts, for classes, labels and types of entity alike. An undefined one is 0."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from briskbert.base.printing import printable

log = logging.getLogger(__name__)

Figures = dict[str, float]
_MOST_SHOWN = 20


def precision_recall_f1(right: int, predicted: int, actual: int) -> Figures:
    return {
        "precision": right / max(1, predicted),
        "recall": right / max(1, actual),
        "f1": 2 * right / max(1, predicted + actual),
    }


def per_class(
    names: Sequence[str], right: Iterable[int], predicted: Iterable[int], actual: Iterable[int]
) -> dict[str, Figures]:
    """Without the classes that are neither in the data nor predicted."""
    return {
        name: precision_recall_f1(*map(int, counts)) | {"support": int(counts[2])}
        for name, *counts in zip(names, right, predicted, actual, strict=True)
        if any(counts)
    }


def log_per_class(scores: dict[str, Any]) -> None:
    for line in _lines(scores.get("per_class", {})):
        log.info(f"  {line}")


def _lines(classes: dict[str, Figures]) -> list[str]:
    """A table for the log, with the worst first."""
    shown = {
        printable(name)[:40]: classes[name]
        for name in sorted(classes, key=lambda name: classes[name]["f1"])[:_MOST_SHOWN]
    }
    if not shown:
        return []
    width = max(map(len, shown))
    lines = [f"{'':{width}}  precision  recall     f1  support"] + [
        f"{name:{width}}  {row['precision']:9.3f}  {row['recall']:6.3f}  {row['f1']:5.3f}  {row['support']:7,}"
        for name, row in shown.items()
    ]
    rest = len(classes) - len(shown)
    return lines + [f"summary.json has the {rest:,} that score higher."] * (rest > 0)
