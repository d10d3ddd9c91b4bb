"""What the benchmarks of classifiers share: draws of rows, and contenders that give their probabilities for texts.

A contender's time is all of its training, from the start of its process: imports, loading, calibration and saving.
BENCH_DATA names a folder with intents/banking77/, glue/SST-2/ and multilabel/goemotions/.
"""

import csv
import os
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import briskbert
from benchmarks.common import MINILM, isolated, run_in
from briskbert.data.examples import Array

Rows = list[tuple[str, str]]  # texts and labels
DRAWS = 3


@dataclass
class Answers:
    labels: list[Any]
    probabilities: Array  # of those labels
    seconds: float
    are_sure: Array | None = None

    def are_right(self, rows: Rows) -> Array:
        return np.array([ours == label for ours, (_, label) in zip(self.labels, rows, strict=False)])

    def ece(self, rows: Rows) -> float:
        bins, gaps = np.minimum(14, (15 * self.probabilities).astype(int)), self.probabilities - self.are_right(rows)
        return float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps))


def data_folder() -> Path | None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nThe classifiers are left out. {__doc__.strip().splitlines()[-1]}")
        return None
    return Path(os.environ["BENCH_DATA"]).resolve()


def banking(data: Path, part: str) -> Rows:
    with open(data / f"intents/banking77/{part}.csv", newline="") as stream:
        return [(row["text"], row["category"]) for row in csv.DictReader(stream)]


def draw(rows: Rows, per_class: int, seed: int, classes: int | None = None) -> Rows:
    rng, names = random.Random(seed), sorted({label for _, label in rows})
    chosen = rng.sample(names, classes) if classes else names
    return [row for name in chosen for row in rng.sample([row for row in rows if row[1] == name], per_class)]


def train(folder: Path, rows: Rows, *flags: object) -> float:
    """Leaves folder/run, and gives its seconds. The run sees no validation data."""
    with open(folder / "train.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *rows])
    started = time.perf_counter()
    run_in(
        folder,
        "--task",
        "classification",
        "--init-from",
        MINILM,
        "--input-files",
        "train.csv",
        "--cache-dir",
        "cache",
        *flags,
    )
    return time.perf_counter() - started


def _predict(model: Path, texts: Sequence[str]) -> list[dict[str, Any]]:
    return list(briskbert.load(model, device="cpu").predict(texts))


def ours(rows: Rows, texts: Sequence[str], *flags: object) -> Answers:
    with tempfile.TemporaryDirectory() as folder:
        seconds = train(Path(folder), rows, *flags)
        found = isolated(_predict, Path(folder, "run"), texts)
    labels = [answer["label"] if "label" in answer else answer["labels"] for answer in found]
    probabilities = np.array([answer.get("probability", 0) for answer in found])
    return Answers(labels, probabilities, seconds, np.array([not answer.get("unsure") for answer in found]))


def _logistic_regression(rows: Rows, texts: Sequence[str], started: float) -> Answers:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(MINILM, device="cpu")
    # scikit-learn's usual C of 1 is far too low for vectors of unit length.
    head = LogisticRegression(C=100, max_iter=1000).fit(
        encoder.encode([text for text, _ in rows]), [label for _, label in rows]
    )
    seconds, shares = time.time() - started, head.predict_proba(encoder.encode(list(texts)))
    return Answers(head.classes_[shares.argmax(1)].tolist(), shares.max(1), seconds)


def _setfit(rows: Rows, texts: Sequence[str], started: float) -> Answers:
    """With the 20 pairs of each kind for each row that its paper uses. Its default of all pairs takes hours here."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MINILM, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            num_iterations=20,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
            logging_strategy="no",
        )
        table = Dataset.from_list([{"text": text, "label": label} for text, label in rows])
        Trainer(model, settings, train_dataset=table).train()
    seconds, shares = time.time() - started, np.asarray(model.predict_proba(list(texts)))
    return Answers(model.model_head.classes_[shares.argmax(1)].tolist(), shares.max(1), seconds)


def logistic_regression(rows: Rows, texts: Sequence[str]) -> Answers:
    return isolated(_logistic_regression, rows, texts, time.time())


def setfit(rows: Rows, texts: Sequence[str]) -> Answers:
    return isolated(_setfit, rows, texts, time.time())


def spread(values: Sequence[float], form: str) -> str:
    """The mean, and the range of several."""
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{np.mean(values):{form}}{extremes}"


def figures(found: Sequence[Answers], test: Rows) -> list[str]:
    """The accuracy, the calibration error and the seconds."""
    accuracies, errors = [100 * each.are_right(test).mean() for each in found], [each.ece(test) for each in found]
    return [spread(accuracies, ".1f"), spread(errors, ".3f"), spread([each.seconds for each in found], ".0f")]
