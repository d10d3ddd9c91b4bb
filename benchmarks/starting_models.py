"""Models to start from, with the rate that briskbert chooses: one run of each job, and its seconds of training.

BENCH_DATA names a folder with intents/banking77/ and glue/CoLA/.
"""

import csv
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import briskbert as library
from benchmarks.classifiers import banking, draw
from benchmarks.common import DEBERTA, MINILM, MPNET, briskbert, isolated, print_table

MODELS = MINILM, "distilbert/distilbert-base-uncased", DEBERTA, MPNET
CLASSES, ROWS_A_CLASS = 20, 5


def _trained(model: str, task: str, train: Path, dev: Path, *flags: object) -> str:
    files = "--input-files", train, "--validation-files", dev
    summary = briskbert("--task", task, "--init-from", model, *files, "--calibrate", "false", *flags)
    return f"{100 * summary['scores']['accuracy']:.1f} ({summary['train_seconds']:.0f} s)"


def _texts_per_second(model: str, texts: list[str]) -> float:
    embed = library.load(model, task="embedding", dtype="int8", device="cpu").embed
    started = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - started)


def _rows(data: Path, folder: Path) -> Iterator[list[str]]:
    few = draw(banking(data, "train"), ROWS_A_CLASS, 0, CLASSES)
    test = [row for row in banking(data, "test") if row[1] in {label for _, label in few}]
    for name, rows in ("few.csv", few), ("test.csv", test):
        with open(folder / name, "w", newline="") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    train, dev = (data / "glue/CoLA" / name for name in ("train.tsv", "dev.tsv"))
    for model in MODELS:
        yield [
            f"`{model}`",
            _trained(model, "classification", folder / "few.csv", folder / "test.csv"),
            _trained(model, "CoLA", train, dev, "--max-examples", 1000, "--epochs", 3),
            f"{isolated(_texts_per_second, model, [text for text, _ in test]):,.0f}",
        ]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nThe starting models are left out. {__doc__.strip().splitlines()[-1]}")
        return
    header = "Model", "20 intents, 5 rows each", "Grammar, 1,000 rows", "Texts/s in int8"
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "Models to start from, accuracy", header, _rows(Path(os.environ["BENCH_DATA"]).resolve(), Path(folder))
        )
