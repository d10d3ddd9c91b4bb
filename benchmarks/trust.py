"""Whether a classifier knows when not to answer, and finds wrong labels. All of it is on Banking77."""

import csv
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.classifiers import DRAWS, Rows, banking, data_folder, draw, logistic_regression, ours, spread, train
from benchmarks.common import print_table

_TARGET = "--target-accuracy", 0.95


def _strangers(rows: Rows, test: Rows, per_class: int) -> Iterator[list[str]]:
    """The model learns 20 classes. The test texts of the other 57 belong to none."""
    from sklearn.metrics import roc_auc_score

    ourselves, theirs, caught, texts = [], [], [], [text for text, _ in test]
    for seed in range(DRAWS):
        some = draw(rows, per_class, seed, 20)
        is_known = [label in {label for _, label in some} for _, label in test]
        found = ours(some, texts, *_TARGET)
        assert found.are_sure is not None
        ourselves.append(100 * roc_auc_score(is_known, found.probabilities))
        theirs.append(100 * roc_auc_score(is_known, logistic_regression(some, texts).probabilities))
        caught.append(100 - 100 * found.are_sure[[not each for each in is_known]].mean())
    yield [f"AUROC for strangers, with 20 classes of {per_class} rows", spread(ourselves, ".1f"), spread(theirs, ".1f")]
    yield ["Those strangers that are unsure at a target of 0.95, in %", spread(caught, ".1f"), ""]


def _target(rows: Rows, test: Rows) -> Iterator[list[str]]:
    shares, accuracies = [], []
    for seed in range(DRAWS):
        found = ours(draw(rows, 5, seed), [text for text, _ in test], *_TARGET)
        assert found.are_sure is not None
        shares.append(100 * found.are_sure.mean())
        accuracies.append(100 * found.are_right(test)[found.are_sure].mean())
    yield ["Texts answered at a target of 0.95, with 77 classes of 5 rows, in %", spread(shares, ".1f"), ""]
    yield ["Their accuracy", spread(accuracies, ".1f"), ""]


def _wrong_labels(rows: Rows) -> Iterator[list[str]]:
    shares = []
    for seed in range(DRAWS):
        some, rng = draw(rows, 30, seed, 20), random.Random(seed)
        names, changed = sorted({label for _, label in some}), rng.sample(range(len(some)), 60)
        for at in changed:
            some[at] = some[at][0], rng.choice([name for name in names if name != some[at][1]])
        with tempfile.TemporaryDirectory() as folder:
            train(Path(folder), some, "--folds", 5)
            with open(Path(folder, "run/suspects.csv"), newline="") as stream:
                first = [int(row["id"]) for row in csv.DictReader(stream)][:60]
        shares.append(100 * len(set(first) & set(changed)) / len(changed))
    yield ["Of 60 labels changed in 600 rows, those among the first 60 suspects, in %", spread(shares, ".1f"), ""]


def _table(data: Path) -> Iterator[list[str]]:
    rows, test = banking(data, "train"), banking(data, "test")
    yield from _strangers(rows, test, 10)
    yield from _target(rows, test)
    yield from _wrong_labels(rows)


def main() -> None:
    if data := data_folder():
        print_table("Knowing when not to answer", ("", "briskbert", "Logistic regression"), _table(data))
