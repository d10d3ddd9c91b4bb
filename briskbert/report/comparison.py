"""Runs side by side on the rows that all of them scored, and whether their differences are more than noise."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from briskbert.base.errors import InputError
from briskbert.base.ownership import json_object
from briskbert.base.randomness import generator
from briskbert.data.examples import Array
from briskbert.data.held_out import fingerprint
from briskbert.data.labels.names import label_key
from briskbert.report.history import SCORED_ROWS

Row = dict[str, Any]  # its `id`, `text`, any `text_pair`, `truth` and `prediction`
_SWAPS, _SWAPS_AT_ONCE = 10_000, 100
_NOISE = 0.05


@dataclass(frozen=True)
class Measure:
    """A score that is a function of sums over the rows."""

    name: str
    counts: list[Any]  # for each run, sparse [rows, sums]
    of_sums: Callable[[Array], Array]  # from [..., sums]
    sign: int = 1  # or -1 if lower is better

    def score(self, run: int) -> float:
        return float(self.of_sums(self.counts[run].sum(0)))

    def p_value(self, run: int) -> float:
        """Of its difference from the first run: how often one as large comes from swapping their answers at random."""
        first, second = self.counts[0], self.counts[run]
        changes, sums, rng = second - first, (first.sum(0), second.sum(0)), generator(0)
        changes = changes[np.flatnonzero(abs(changes).sum(1))]
        seen, as_large = abs(self.score(run) - self.score(0)), 0
        for _ in range(_SWAPS // _SWAPS_AT_ONCE):
            moved = rng.integers(2, size=(_SWAPS_AT_ONCE, changes.shape[0])) @ changes
            as_large += sum(abs(self.of_sums(sums[0] + moved) - self.of_sums(sums[1] - moved)) >= seen * (1 - 1e-9))
        return (1 + int(as_large)) / (1 + _SWAPS)


def stored_rows(folder: Path) -> list[Row]:
    rows = json_object(folder / SCORED_ROWS).get("rows")
    if not rows or not all(
        isinstance(row, dict) and {"id", "text", "truth", "prediction"} <= row.keys() for row in rows
    ):
        raise InputError(
            f"{folder}: it has no scored rows of a classifier or a regressor ({SCORED_ROWS}). "
            "Give a labelled table in --input-files, on which every model is scored."
        )
    return list(rows)


def _keys(answer: Any) -> Any:
    """The same for all spellings of a label, and for any order of several."""
    return (
        answer
        if isinstance(answer, float)
        else frozenset(map(label_key, answer if isinstance(answer, list) else [answer]))
    )


def common_rows(runs: Sequence[Sequence[Row]]) -> list[list[Row]]:
    """Those with the same text and truth in every run, in the first run's order. A copy is a row of its own."""
    keyed = []
    for rows in runs:
        copies, by_key = Counter[Any](), {}
        for row in rows:
            key = fingerprint([row["text"], row.get("text_pair", "")]), _keys(row["truth"])
            copies[key] += 1
            by_key[key, copies[key]] = row
        keyed.append(by_key)
    shared = [key for key in keyed[0] if all(key in by_key for by_key in keyed)]
    return [[by_key[key] for key in shared] for by_key in keyed]


def _mean(name: str, values: Sequence[Sequence[float]], sign: int = 1) -> Measure:
    counts = [sparse.csr_array(np.array(each, float)[:, None]) for each in values]
    return Measure(name, counts, lambda sums: sums[..., 0] / len(values[0]), sign)


def _macro_f1(runs: Sequence[Sequence[Row]]) -> Measure:
    """Each label has two sums: its right answers twice, and its answers and truths together."""
    columns: dict[Any, int] = {}
    entries = []
    for rows in runs:
        pairs = ((at, _keys(row["truth"]), _keys(row["prediction"])) for at, row in enumerate(rows))
        entries.append(
            [
                (at, 2 * columns.setdefault(label, len(columns)) + side)
                for at, truth, ours in pairs
                for label in (*truth, *ours)
                for side in ((0, 1) if label in truth and label in ours else (1,))
            ]
        )
    shape = len(runs[0]), 2 * len(columns)
    counts = [
        sparse.csr_array((np.ones(len(each)), tuple(np.array(each, int).reshape(-1, 2).T)), shape) for each in entries
    ]

    def f1(sums: Array) -> Array:
        right, sizes = sums[..., ::2], sums[..., 1::2]
        return np.asarray((right / np.maximum(1, sizes)).sum(-1) / np.maximum(1, np.count_nonzero(sizes, -1)))

    return Measure("macro_f1", counts, f1)


def is_right(row: Row) -> bool:
    return bool(_keys(row["truth"]) == _keys(row["prediction"]))


def measures(runs: Sequence[Sequence[Row]]) -> list[Measure]:
    """The first is the one that decides."""
    truth = runs[0][0]["truth"]
    if isinstance(truth, float):
        return [_mean("mse", [[(row["truth"] - row["prediction"]) ** 2 for row in rows] for rows in runs], -1)]
    right = [list(map(is_right, rows)) for rows in runs]
    return (
        [_mean("accuracy", right), _macro_f1(runs)]
        if isinstance(truth, str)
        else [_macro_f1(runs), _mean("all_right", right)]
    )


def verdict(measure: Measure, run: int, names: Sequence[str]) -> str:
    """Each further run is one more chance of a fluke, so the p-value is multiplied by their number."""
    difference, p = measure.score(run) - measure.score(0), min(1.0, measure.p_value(run) * (len(names) - 1))
    figures = f"{measure.name} {difference:+.4f}, " + ("p < 0.001" if p < 0.001 else f"p = {p:.3f}")
    if p >= _NOISE:
        return f"{names[run]} and {names[0]} differ by no more than noise ({figures})."
    return f"{names[run]} is {'better' if measure.sign * difference > 0 else 'worse'} than {names[0]} ({figures})."


def changed_rows(runs: Sequence[Sequence[Row]]) -> list[tuple[Row, ...]]:
    """Each as every run has it. Those that the first run got right come first, or the values that moved most."""
    changed = [rows for rows in zip(*runs, strict=True) if len({_keys(row["prediction"]) for row in rows}) > 1]
    if isinstance(runs[0][0]["truth"], float):
        return sorted(changed, key=lambda rows: -np.ptp([row["prediction"] for row in rows]))
    return sorted(changed, key=lambda rows: (not is_right(rows[0]), not any(map(is_right, rows))))
