"""Regression: one number for each row."""

import logging
from typing import Any

import numpy as np

from briskbert.config.bert_config import Head
from briskbert.config.options import Options
from briskbert.data.examples import Array, Example
from briskbert.tasks.classification import scores
from briskbert.tasks.classification.labels import check_last_row, parse_numbers
from briskbert.tasks.classification.rows import Rows
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.objectives import Kind, Objective
from briskbert.tasks.task import Words

log = logging.getLogger(__name__)


class Regression(TableTask):
    head = Head.REGRESSOR
    objectives = (Objective("label", Kind.VALUE),)
    best_score = ("mse", -1)
    samples = ("similarity/train.tsv", "similarity/dev.tsv")
    answer_fields = ("value",)

    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        self.labels = known_labels or ("value",)

    def _targets(self, rows: Rows, training: bool) -> tuple[Array, Array]:
        cells = list(rows.labels)
        check_last_row(rows.texts[-1], cells, rows.place(len(cells) - 1))
        values = parse_numbers(cells, rows.place)
        labelled = ~np.isnan(values)
        if training and labelled.any() and (largest := np.abs(values[labelled]).max()) > 100:
            log.warning(
                f"The labels reach {largest:g}, but the model's output starts near 0. It learns faster on scaled ones."
            )
        return values, labelled

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.random(1, np.float32)}

    def score(self, labels: Array, outputs: Array) -> dict[str, Any]:
        return scores.value_scores(labels[~np.isnan(labels)], outputs[~np.isnan(labels), 0])

    def prediction(self, output: Array) -> Any:
        return float(output[0])

    def _spread(self, labels: Array) -> str:
        return f"from {np.nanmin(labels):g} to {np.nanmax(labels):g}, mean {np.nanmean(labels):g}"

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        return {"label": f"{example.labels['label'][0]:g}"} if example.labels else {}

    def answer(self, logits: Array, top: int) -> dict[str, Any]:
        return {"value": float(logits[0])}
