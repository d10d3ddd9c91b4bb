"""A classifier from a few rows of each class of Banking77, against a random head, logistic regression and SetFit."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.classifiers import (
    DRAWS,
    RANDOM_HEAD,
    Answers,
    Rows,
    banking,
    data_folder,
    draw,
    figures,
    logistic_regression,
    ours,
    setfit,
)
from benchmarks.common import print_table

# Each with its number of draws. One of SetFit's takes longer than all of the others together.
CONTENDERS: dict[str, tuple[Callable[[Rows, Sequence[str]], Answers], int]] = {
    "briskbert": (ours, DRAWS),
    "With a random head": (lambda rows, texts: ours(rows, texts, *RANDOM_HEAD), DRAWS),
    "Logistic regression": (logistic_regression, DRAWS),
    "SetFit": (setfit, 1),
}


def _table(data: Path) -> Iterator[list[str]]:
    rows, test = banking(data, "train"), banking(data, "test")
    for per_class in 5, 10:
        found: dict[str, list[Answers]] = {name: [] for name in CONTENDERS}
        for seed in range(DRAWS):
            for name, (contender, draws) in CONTENDERS.items():
                if seed < draws:
                    found[name].append(contender(draw(rows, per_class, seed), [text for text, _ in test]))
        yield from ([str(per_class), name, *figures(answers, test)] for name, answers in found.items())


def main() -> None:
    if data := data_folder():
        print_table("Banking77 from a few rows", ("Rows a class", "", "Accuracy", "ece", "Seconds"), _table(data))
