"""A classifier from a few rows of each class of Banking77, against a random head, logistic regression and SetFit."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.classifiers import (
    DRAWS,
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
from benchmarks.common import RANDOM_HEAD, print_table

CONTENDERS: dict[str, Callable[[Rows, Sequence[str]], Answers]] = {
    "briskbert": ours,
    "With a random head": lambda rows, texts: ours(rows, texts, *RANDOM_HEAD),
    "Logistic regression": logistic_regression,
}


def _table(data: Path) -> Iterator[list[str]]:
    rows, test = banking(data, "train"), banking(data, "test")
    texts = [text for text, _ in test]
    for per_class in 5, 10:
        draws = [draw(rows, per_class, seed) for seed in range(DRAWS)]
        contenders = {name: each for name, each in CONTENDERS.items() if per_class == 5 or "random" not in name}
        turns = [[contender(some, texts) for contender in contenders.values()] for some in draws]
        for name, found in zip(contenders, zip(*turns, strict=True), strict=True):
            yield [str(per_class), name, *figures(found, test)]
    # This one run takes about as long as all of the others together.
    yield ["5", "SetFit, on the first draw", *figures([setfit(draw(rows, 5, 0), texts)], test)]


def main() -> None:
    if data := data_folder():
        print_table("Banking77 from a few rows", ("Rows a class", "", "Accuracy", "ece", "Seconds"), _table(data))
