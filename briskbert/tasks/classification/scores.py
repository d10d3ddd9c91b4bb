"""Scores of classes and of values. One that is undefined, such as the correlation of a constant, is 0 or absent."""

from collections.abc import Sequence

import numpy as np

from briskbert.data.examples import Array


def softmax(logits: Array) -> Array:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _ranks(values: Array) -> Array:
    """From 1, with ties sharing their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def auc(scores: Array, positive: Array) -> float | None:
    """The chance that a positive example outranks a negative one."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return None
    return float((_ranks(scores)[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))


def confusion(labels: Array, predicted: Array, classes: int) -> Array:
    """[true class, predicted class]"""
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def class_scores(labels: Array, logits: Array) -> dict[str, float]:
    """With two classes, F1 and AUC are those of the second. With more, they are means over the classes."""
    classes = logits.shape[1]
    table = confusion(labels, logits.argmax(1), classes).astype(np.float64)
    right, true, predicted, total = table.diagonal(), table.sum(1), table.sum(0), table.sum()
    f1 = 2 * right / np.maximum(1, true + predicted)
    spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - true @ true))
    probabilities = softmax(logits)
    aucs = [auc(probabilities[:, c], labels == c) for c in ([1] if classes == 2 else range(classes))]
    defined = [value for value in aucs if value is not None]
    return {
        "accuracy": float(right.sum() / total),
        "f1": float(f1[1] if classes == 2 else f1[true + predicted > 0].mean()),
        "matthews": float((right.sum() * total - true @ predicted) / spread) if spread else 0.0,
    } | ({"auc": float(np.mean(defined))} if defined else {})


def _correlation(one: Array, other: Array) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def value_scores(labels: Array, predicted: Array) -> dict[str, float]:
    return {
        "pearson": _correlation(labels, predicted),
        "spearman": _correlation(_ranks(labels), _ranks(predicted)),
        "mse": float(np.mean((labels.astype(np.float64) - predicted) ** 2)),
    }


def confusion_lines(table: Sequence[Sequence[int]], names: Sequence[str]) -> list[str]:
    rows = [
        ["true \\ predicted", *names],
        *([name, *(f"{count:,}" for count in row)] for name, row in zip(names, table, strict=True)),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
