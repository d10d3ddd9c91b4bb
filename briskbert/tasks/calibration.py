"""Making a classifier's probabilities true, and choosing its thresholds, on rows that it has not learned."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from briskbert.data.examples import Array, Arrays
from briskbert.serve.processors.base import sigmoid
from briskbert.tasks.scores import wilson

CALIBRATED = "classifier.weight", "classifier.bias"
_PARTS = 5
_MOST_ROWS = 5000  # More would hardly change a fit of two numbers.
_ONE_SIDED_Z = 1.644854  # 95%
_LEAST_UNSURE = 0.05  # of the rows
# Those nearest to a half come first, and so win a tie.
_PERCENTS = np.array(sorted(range(1, 100), key=lambda percent: abs(percent / 100 - 0.5)))


@dataclass(frozen=True)
class Calibration:
    """Each field is a number, or a column [rows, 1] with one for each row."""

    scale: Any = 1.0  # of the logits, which is one over their temperature
    shift: Any = 0.0
    threshold: Any = None  # The least probability of a label that applies, or of a class that is sure.
    rows: Any = 0  # on which it was fitted

    def applied(self, logits: Array) -> Array:
        return np.asarray(logits * self.scale + self.shift, np.float32)

    def head(self, weights: Arrays) -> Arrays:
        """The classifier's tensors that give the calibrated logits."""
        matrix, bias = CALIBRATED
        return {matrix: weights[matrix] * np.float32(self.scale), bias: self.applied(weights[bias])}


def first_copies(keys: Array, is_labelled: Array) -> Array:
    """The indices of the labelled rows, with one for each text. Its copies are no further evidence."""
    rows = np.flatnonzero(is_labelled)
    return np.sort(rows[np.unique(keys[rows], return_index=True)[1]])


def cross_fitted(
    fit: Callable[[Array], Calibration], keys: Array, is_labelled: Array
) -> tuple[Calibration, Calibration]:
    """The calibration from all labelled rows, and for each row one in whose choice it had no part.

    `fit` takes the indices of some rows, and `keys` are the fingerprints of their texts.
    """
    rows, parts = first_copies(keys, is_labelled), np.unique(keys, return_inverse=True)[1] % _PARTS
    others = [astuple(fit(rows[parts[rows] != part])) for part in range(_PARTS)]
    return fit(rows), Calibration(*np.array(others, float)[parts].T[:, :, None])


def _some_of(*arrays: Array) -> list[Array]:
    return [array[:: 1 + len(array) // _MOST_ROWS] for array in arrays]


def class_scale(logits: Array, is_right: Array, top_probabilities: Callable[[Array], Array]) -> float:
    """The scale under which the top probability best foretells whether the top class is right.

    The likelihood of all classes would let a few wrong labels flatten every answer. A normal prior on the scale's
    logarithm keeps it finite where every row is right.
    """
    from scipy.optimize import minimize_scalar

    logits, is_right = _some_of(logits, is_right)

    def loss(logarithm: float) -> float:
        top = top_probabilities(logits * math.exp(logarithm)).clip(max=1 - 1e-9)
        return float(logarithm**2 / 2 - (is_right * np.log(top) + (1 - is_right) * np.log1p(-top)).sum())

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x) if len(logits) else 1.0


def label_scale_and_shift(logits: Array, shares: Array, may_shift: bool) -> tuple[float, float]:
    """Platt's, for all labels together, under a normal prior. A share below 0 is one that nobody has stated."""
    from scipy.optimize import minimize

    logits, shares = _some_of(logits, shares)
    logits, shares = logits[shares >= 0].astype(np.float64), shares[shares >= 0]

    def loss(point: Array) -> tuple[float, Array]:
        scaled = logits * math.exp(point[0])
        errors = sigmoid(scaled + point[1]) - shares
        total = (np.logaddexp(0, scaled + point[1]) - shares * (scaled + point[1])).sum() + point @ point / 2
        return total, point + np.array([(errors * scaled).sum(), errors.sum()])

    logarithm, shift = minimize(loss, np.zeros(2), jac=True, bounds=[(-4, 4), (-20 * may_shift, 20 * may_shift)]).x
    return math.exp(logarithm), float(shift)


def best_label_threshold(probabilities: Array, truth: Array, is_micro: bool) -> float:
    """The whole percent that gives the best F1. Both arrays are [rows, labels]."""
    labels = truth.shape[1]
    cells = np.searchsorted(np.arange(1, 100) / 100, probabilities, "right") * labels + np.arange(labels)
    counts = (np.bincount(some, minlength=100 * labels).reshape(100, labels) for some in (cells[truth], cells.ravel()))
    right, predicted = (count[::-1].cumsum(0)[::-1][_PERCENTS] for count in counts)  # [thresholds, labels]
    sizes = predicted + truth.sum(0)
    if is_micro:
        right, sizes = right.sum(1, keepdims=True), sizes.sum(1, keepdims=True)
    f1 = (2 * right / np.maximum(1, sizes)).sum(1) / np.maximum(1, np.count_nonzero(sizes, 1))
    return int(_PERCENTS[f1.round(12).argmax()]) / 100


def sure_threshold(probabilities: Array, is_right: Array, target: float) -> float | None:
    """The lowest at which the answers reach the target with 95% confidence, by Wilson's bound. None if none does.

    A model that reaches it on all rows would then be sure of any text, even of one that belongs to no class. So the
    least likely twentieth of the rows stays unsure, but for those whose own probability reaches the target.
    """
    order = np.argsort(-probabilities, kind="stable")
    ranked, right = probabilities[order].tolist(), np.cumsum(is_right[order]).tolist()
    for count in range(len(ranked), 0, -1):
        ends_ties = count == len(ranked) or ranked[count] < ranked[count - 1]
        if ends_ties and wilson(right[count - 1] / count, count, _ONE_SIDED_Z)[0] >= target:
            floor = min(target, np.quantile(probabilities, _LEAST_UNSURE))
            return min(float(max(ranked[count - 1], floor)), 1 - 1e-9)
    return None


def fewest_rows_for(target: float) -> int:
    """So many answers support the target if none is wrong."""
    return math.ceil(_ONE_SIDED_Z**2 * target / (1 - target))
