"""Scores of classes, labels, entities and values. An undefined one, such as a constant's correlation, is 0 or absent.

scikit-learn and SciPy take a second to import, so that waits for the first score.
"""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from briskbert.base.printing import aligned, printable
from briskbert.data.examples import Array
from briskbert.data.held_out import fingerprint
from briskbert.serve.processors.base import softmax

log = logging.getLogger(__name__)

Figures = dict[str, float]
_MOST_SHOWN = 20
MOST_RANKED_CLASSES = 1000  # AUC needs every row's logits, and Matthews' correlation a table of every pair of classes
Interval = tuple[float, float]

BINS = 15  # of probability, as in Guo et al., 2017
_COVERAGE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_FEW_ROWS = 1000
_MOST_COMPARED = 20_000
_Z = 1.959964
_SPEARMAN_VARIANCE = 1.06  # Fieller, Hartley and Pearson, 1957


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
    """Logs a table of the classes with the lowest F1."""
    classes, columns = scores.get("per_class", {}), ("precision", "recall", "f1")
    rows = [
        (printable(name)[:40], *(f"{row[column]:.3f}" for column in columns), f"{row['support']:,}")
        for name, row in sorted(classes.items(), key=lambda item: item[1]["f1"])[:_MOST_SHOWN]
    ]
    for line in aligned([("", *columns, "support"), *rows], numbers_from=1) if rows else ():
        log.info(line)
    if len(classes) > len(rows):
        log.info(f"  summary.json has the {len(classes) - len(rows):,} that score higher.")


def auc(scores: Array, positive: Array) -> float | None:
    """By the Mann-Whitney statistic. Training asks at each step, where roc_auc_score's checks would slow it."""
    others = np.sort(scores[~positive])
    if not 0 < len(others) < len(scores):
        return None
    below, up_to = (others.searchsorted(scores[positive], side) for side in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(others)))


def confusion(labels: Array, predicted: Array, classes: int) -> Array:
    """Returns the counts [true class, predicted class]."""
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def commonest_confusions(labels: Array, predicted: Array) -> list[list[int]]:
    """Each is a true class, a predicted class and a count."""
    pairs = Counter(pair for pair in zip(labels.tolist(), predicted.tolist(), strict=True) if pair[0] != pair[1])
    return [[*pair, count] for pair, count in pairs.most_common(100)]


def class_scores(labels: Array, outputs: Array, positive: int = 1) -> dict[str, float]:
    """`outputs` are logits [rows, classes], or just the predicted classes [rows].

    With two classes, F1 and AUC are those of the `positive` one. With more, they are means over the classes.
    """
    from sklearn import metrics

    predicted, binary = outputs.argmax(1) if outputs.ndim == 2 else outputs, outputs.shape[1:] == (2,)
    classes, right = [positive] if binary else np.union1d(labels, predicted), labels == predicted
    counts = [np.bincount(part, minlength=max(classes) + 1)[classes] for part in (labels[right], predicted, labels)]
    found = {"accuracy": right.mean(), "f1": np.mean([each["f1"] for each in map(precision_recall_f1, *counts)])}
    if outputs.ndim == 2:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns of few rows for a class.
            found["matthews"] = metrics.matthews_corrcoef(labels, predicted)
    if outputs.ndim == 2 and len(present := np.unique(labels)) > 1:
        probabilities, ranked = softmax(outputs), classes if binary else present
        found["auc"] = np.mean([metrics.roc_auc_score(labels == label, probabilities[:, label]) for label in ranked])
    return {name: float(value) for name, value in found.items()}


def reliability(probabilities: Array, are_right: Array) -> dict[str, Any]:
    """The expected calibration error, and its curve: each bin's mean probability, share that is right, and count."""
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    counts, expected, right = (np.bincount(bins, weights, BINS) for weights in (None, probabilities, are_right))
    curve = [[expected[at] / counts[at], right[at] / counts[at], int(counts[at])] for at in np.flatnonzero(counts)]
    return {"ece": float(np.abs(expected - right).sum() / max(1, len(bins))), "reliability": np.array(curve).tolist()}


def answered(is_sure: Array, are_right: Array) -> Figures:
    return {"answered": float(is_sure.mean())} | (
        {"answered_accuracy": float(are_right[is_sure].mean())} if is_sure.any() else {}
    )


def coverage(probabilities: Array, are_right: Array) -> list[Figures]:
    return [{"threshold": least} | answered(probabilities >= least, are_right) for least in _COVERAGE_THRESHOLDS]


def log_coverage(scores: dict[str, Any]) -> None:
    rows = [
        (f"{row['threshold']:.2f}", f"{row['answered']:.1%}", f"{row['answered_accuracy']:.1%}")
        for row in scores.get("coverage", ())
        if row["answered"]
    ]
    for line in aligned([("probability of at least", "answered", "accuracy"), *rows], numbers_from=0) if rows else ():
        log.info(line)


def value_scores(labels: Array, predicted: Array) -> dict[str, float]:
    from scipy import stats

    labels, predicted = labels.astype(np.float64), predicted.astype(np.float64)
    varies = np.ptp(labels) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": float(np.corrcoef(labels, predicted)[0, 1]) if varies else 0.0,
        "spearman": float(stats.spearmanr(labels, predicted).statistic) if varies else 0.0,
        "mse": float(np.mean((labels - predicted) ** 2)),
    }


def confusion_lines(table: Sequence[Sequence[int]], names: Sequence[str]) -> list[str]:
    names = [printable(name) for name in names]
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in zip(names, table, strict=True)]
    return aligned([["true \\ predicted", *names], *rows], "", 0)


def wilson(share: float, rows: float, z: float = _Z) -> Interval:
    spread = z**2 / rows
    middle, half = share + spread / 2, math.sqrt(max(0, spread * share * (1 - share)) + spread**2 / 4)
    return max(0.0, min(share, (middle - half) / (1 + spread))), min(1.0, max(share, (middle + half) / (1 + spread)))


def _fisher(correlation: float, rows: float, variance: float) -> Interval:
    if rows <= 3:
        return -1.0, 1.0
    most = 1 - 6 / rows**3  # about the nearest to 1 that ranks can come without reaching it
    middle, half = math.atanh(max(-most, min(most, correlation))), _Z * math.sqrt(variance / (rows - 3))
    return min(correlation, math.tanh(middle - half)), max(correlation, math.tanh(middle + half))


def _chi_squared(mean_square: float, rows: float) -> Interval:
    from scipy import stats

    low, high = rows * mean_square / stats.chi2.isf([0.025, 0.975], rows)
    return float(low), float(high)


def _worth(scores: dict[str, Any], name: str) -> float:
    """In rows, for a score that rests on each class's own rows."""
    supports = [figures["support"] for figures in scores.get("per_class", {}).values() if figures["support"]]
    if not supports:
        return 1 if "per_class" in scores else scores["examples"]
    if len(scores.get("labels", ())) == 2:
        return min(supports) if len(supports) == 2 else 1
    is_mean_over_classes = "labels" in scores or ("micro_f1" in scores and name == "f1")
    return len(supports) ** 2 / sum(1 / support for support in supports) if is_mean_over_classes else sum(supports)


def intervals(scores: dict[str, Any], texts: Sequence[Sequence[str]], always: bool = False) -> dict[str, list[float]]:
    """Returns 95% intervals by the scores' names, unless the rows are many. Copies among the `texts` count once.

    They are in closed form, so that even 4 right answers of 4 get a wide one. A share has Wilson's interval. F1, AUC
    and Matthews' correlation have it too, for as many rows as their rarer classes are worth, which is approximate and
    on the wide side. A correlation has Fisher's, and a squared error the chi-squared one of normal errors.
    """
    if not texts or not scores["examples"] or (scores["examples"] > _MOST_COMPARED and not always):
        return {}
    different = len(set(map(fingerprint, texts))) / len(texts)
    if (rows := different * scores["examples"]) >= _FEW_ROWS and not always:
        return {}
    found: dict[str, Interval] = {}
    for name, score in scores.items():
        if name in ("exact_match", "f1") and "exact_match" in scores:  # SQuAD's are percentages
            low, high = wilson(score / 100, rows)
            found[name] = 100 * low, 100 * high
        elif name in ("accuracy", "recall_at_1"):
            found[name] = wilson(score, rows)
        elif name in ("f1", "micro_f1", "auc"):
            found[name] = wilson(score, min(rows, different * _worth(scores, name)))
        elif name == "matthews":
            low, high = wilson((1 + score) / 2, min(rows, different * _worth(scores, name)))
            found[name] = 2 * low - 1, 2 * high - 1
        elif name in ("pearson", "spearman"):
            found[name] = _fisher(score, rows, _SPEARMAN_VARIANCE if name == "spearman" else 1)
        elif name == "mse":
            found[name] = _chi_squared(score, rows)
    return {name: list(interval) for name, interval in found.items()}
