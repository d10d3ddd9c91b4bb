"""Classification: one named label for each row."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.config.bert_config import Head
from briskbert.config.options import Options
from briskbert.data.examples import IGNORED, Array, Example
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification import scores
from briskbert.tasks.classification.labels import label_key, label_names
from briskbert.tasks.classification.rows import Rows
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.objectives import Kind, Objective
from briskbert.tasks.task import Forward, Logits, Request, Results, Words

log = logging.getLogger(__name__)

_MOST_CLASSES_SHOWN = 20


class Classification(TableTask):
    head = Head.CLASSIFIER
    objectives = (Objective("label", Kind.CLASS),)
    best_score = ("accuracy", 1)
    samples = ("sentiment/train.tsv", "sentiment/dev.tsv")
    watched = ("label",)

    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        self.labels = known_labels or (self.layout.labels if self.layout else ("0", "1"))
        self._window = np.empty((0, 2))  # the latest training examples' scores and labels

    def _targets(self, rows: Rows, training: bool) -> tuple[Array, Array]:
        cells = ["" if self.layout and cell in ("-", "-1") else cell for cell in rows.labels]  # GLUE's "no label"
        if training or not (self.options.trains or self.known_labels or self.layout):
            self.labels = self._choose_labels(cells, rows)
        by_key = {label_key(name): index for index, name in enumerate(self.labels)}
        if not any(key.lstrip("-").isdecimal() for key in by_key) and (self.layout or not self.options.trains):
            by_key |= {str(index): index for index in range(len(self.labels))}  # a file may number named labels
        elif self.layout and len(self.layout.labels) == len(self.labels):
            by_key = {name: index for index, name in enumerate(self.layout.labels)} | by_key
        indices = {cell: by_key.get(label_key(cell)) for cell in dict.fromkeys(cells) if cell}
        for cell, index in indices.items():
            if index is None:
                advice = did_you_mean(cell, self.labels) or " Correct the row, or add the label to the training data."
                raise InputError(
                    f"{rows.place(cells.index(cell))}: the label {cell!r} is not one that training saw "
                    f"({some_of(self.labels, 10)}).{advice}"
                )
        respelt = sum(cell not in self.labels and not cell.isdecimal() for cell in cells if cell)
        if respelt:
            log.info(f"{respelt:,} labels differ only in case, spacing or a final . or .0, and count as the same.")
        labels = np.array([indices.get(cell, IGNORED) for cell in cells], np.int64)
        return labels, labels != IGNORED

    def _choose_labels(self, cells: list[str], rows: Rows) -> tuple[str, ...]:
        names = self.layout.labels if self.layout else label_names(cells)
        if (
            self.known_labels
            and set(map(label_key, names)) <= set(map(label_key, self.known_labels))
            and len(names) > 1
        ):
            return self.known_labels  # so that the checkpoint's head goes on training
        if len(names) < 2:
            if not self.options.trains:
                return self.labels
            found = f"only the label {names[0]!r}" if names else "no labels"
            raise InputError(
                f"{rows.place(0)} and below: {self._label_column!r} has {found}. Give rows of two classes or more."
            )
        if len(names) > max(_MOST_CLASSES_SHOWN, len(cells) / 2):
            raise InputError(
                f"{rows.place(0)} and below: "
                f"{self._label_column!r} has {len(names):,} different values in {len(cells):,} "
                "rows. Name the right --label-column, or use --task regression for numbers."
            )
        log.info(f"{len(names)} labels: {some_of(names, 10)}.")
        return names

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(len(self.labels), size=1)}

    def step_metrics(self, logits: Logits, labels: dict[str, Array]) -> dict[str, float]:
        if len(self.labels) != 2:
            return {}
        latest = np.column_stack([logits["label"][:, 1] - logits["label"][:, 0], labels["label"]])
        self._window = np.concatenate([self._window, latest])[-self.options.fine_tuning.auc_window :]
        auc = scores.auc(self._window[:, 0], self._window[:, 1] == 1)
        return {} if auc is None else {"window_auc": auc}

    def score(self, labels: Array, logits: Array) -> dict[str, Any]:
        labels, logits = labels[labels != IGNORED], logits[labels != IGNORED]
        table = scores.confusion(labels, logits.argmax(1), len(self.labels))
        return scores.class_scores(labels, logits) | {"labels": list(self.labels), "confusion": table.tolist()}

    def prediction(self, logits: Array) -> Any:
        return self.labels[int(logits.argmax())]

    def _spread(self, labels: Array) -> str:
        counts = np.bincount(labels[labels != IGNORED], minlength=len(self.labels)).tolist()
        return some_of(
            [f"{name!r} {n:,} ({n / sum(counts):.1%})" for name, n in zip(self.labels, counts, strict=True)], 50
        )

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        (label,) = example.labels.get("label", [IGNORED])
        return {} if label == IGNORED else {"label": self.labels[label]}

    def announce(self, results: Results, folder: Path) -> None:
        if "confusion" in results.scores and len(self.labels) <= _MOST_CLASSES_SHOWN:
            for line in scores.confusion_lines(results.scores["confusion"], self.labels):
                log.info(f"  {line}")
        predicted = list(results.files.get("predictions.json", {}).values())
        if len(predicted) > 1 and len(set(predicted)) == 1:
            log.warning(
                f"The model predicts only one class, {predicted[0]!r}, for all {len(predicted):,} examples. "
                "Train for longer, try another --learning-rate, or check the balance of the labels."
            )

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        answers = []
        for row in scores.softmax(self._request_logits(requests, tokenizer, forward)):
            best = {self.labels[index]: float(row[index]) for index in np.argsort(-row, kind="stable")[:top]}
            answers.append(
                {"label": next(iter(best)), "probability": float(row.max())} | ({"labels": best} if top > 1 else {})
            )
        return answers
