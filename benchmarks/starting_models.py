"""Models to start from, with the rate that briskbert chooses: one run of each job, and its seconds of training.

BENCH_DATA names a folder with intents/banking77/, glue/CoLA/ and glue/STS-B/.
"""

import csv
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import briskbert as library
from benchmarks.classifiers import banking, draw
from benchmarks.common import DEBERTA, MINILM, MPNET, briskbert, isolated, print_table
from benchmarks.tasks import rows_of

MODELS = MINILM, "distilbert/distilbert-base-uncased", DEBERTA, MPNET
CLASSES, ROWS_A_CLASS = 20, 5


def _trained(model: str, task: str, train: Path, dev: Path, *flags: object) -> str:
    files = "--input-files", train, "--validation-files", dev
    summary = briskbert("--task", task, "--init-from", model, *files, "--calibrate", "false", *flags)
    return f"{100 * summary['scores']['accuracy']:.1f} ({summary['train_seconds']:.0f} s)"


def _embedded(model: str, pairs: list[list[str]]) -> list[str]:
    """Spearman's correlation of the untrained model's cosines with the pairs' scores, and its texts per second."""
    embed = library.load(model, task="embedding", dtype="int8", device="cpu").embed
    started = time.perf_counter()
    first, second = (embed([pair[column] for pair in pairs]) for column in (7, 8))
    seconds = time.perf_counter() - started
    cosines = (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    correlation = spearmanr(cosines, [float(pair[9]) for pair in pairs]).statistic
    return [f"{100 * correlation:.1f}", f"{2 * len(pairs) / seconds:,.0f}"]


def _rows(data: Path, folder: Path) -> Iterator[list[str]]:
    few = draw(banking(data, "train"), ROWS_A_CLASS, 0, CLASSES)
    test = [row for row in banking(data, "test") if row[1] in {label for _, label in few}]
    for name, rows in ("few.csv", few), ("test.csv", test):
        with open(folder / name, "w", newline="") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    train, dev = (data / "glue/CoLA" / name for name in ("train.tsv", "dev.tsv"))
    grammar = "--max-examples", 1000, "--epochs", 3
    for model in MODELS:
        yield [
            f"`{model}`",
            _trained(model, "classification", folder / "few.csv", folder / "test.csv"),
            _trained(model, "CoLA", train, dev, *grammar),
            _trained(model, "CoLA", train, dev, *grammar, "--dtype", "int8"),
            *isolated(_embedded, model, rows_of(data / "glue/STS-B/dev.tsv")[1:]),
        ]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nThe starting models are left out. {__doc__.strip().splitlines()[-1]}")
        return
    header = "Model", "20 intents, 5 rows each", "Grammar, 1,000 rows", "The same in int8", "STS-B", "Texts/s in int8"
    with tempfile.TemporaryDirectory() as folder:
        print_table("Models to start from", header, _rows(Path(os.environ["BENCH_DATA"]).resolve(), Path(folder)))
