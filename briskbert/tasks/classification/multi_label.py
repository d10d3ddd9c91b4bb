"""Classification in which any number of labels apply to a row."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base import limits
from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import IGNORED, Array, Example
from briskbert.data.readers.cells import Column
from briskbert.data.readers.columns import Wanted, label_column, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table
from briskbert.spec.heads import MULTI_LABEL
from briskbert.spec.model import ModelSpec
from briskbert.tasks.classification import label_sets
from briskbert.tasks.classification.examples import TextExamples
from briskbert.tasks.classification.labels import class_weights, label_key, label_names
from briskbert.tasks.classification.rows import LabelCells, TableRows
from briskbert.tasks.classification.scorer import Verdict
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.objectives import BinaryLoss, Objective
from briskbert.tasks.per_class import log_per_class, per_class, precision_recall_f1
from briskbert.tasks.task import Results, Words

log = logging.getLogger(__name__)

# Those nearest to a half come first, and so win a tie.
_THRESHOLDS = sorted((step / 100 for step in range(1, 100)), key=lambda threshold: abs(threshold - 0.5))


def _sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def _scores(truth: Array, predicted: Array, names: Sequence[str]) -> dict[str, Any]:
    """The macro mean is over the labels that the data has or that are predicted."""
    counts = [np.count_nonzero(part, 0) for part in (truth & predicted, predicted, truth)]
    classes = per_class(names, *counts)
    overall = precision_recall_f1(*(int(part.sum()) for part in counts))
    return {
        "f1": sum(figures["f1"] for figures in classes.values()) / max(1, len(classes)),
        "micro_f1": overall["f1"],
        "precision": overall["precision"],
        "recall": overall["recall"],
        "per_class": classes,
    }


@dataclass(frozen=True)
class MultiLabel(TableTask):
    found_labels: tuple[str, ...] = ()
    found_columns: tuple[str, ...] = ()  # if each label has one
    class_weights: tuple[float, ...] = ()
    starting_bias: tuple[float, ...] = ()

    head = MULTI_LABEL
    table_score = "f1"
    score_names = ("f1", "micro_f1", "precision", "recall", "loss")
    usual_top = 0
    usual_sample = "topics"
    answer_fields = ("labels", "probabilities")
    scopes = frozenset({Scope.TABLE, Scope.CLASSES, Scope.MULTI_LABEL, Scope.LABELS, Scope.LABELLED})

    @property
    def labels(self) -> tuple[str, ...]:
        return self.found_labels or self.known_labels or ("0", "1")

    @property
    def objectives(self) -> tuple[Objective, ...]:
        return (BinaryLoss("label", width=len(self.labels), class_weights=self.class_weights),)

    @property
    def _label_columns(self) -> tuple[str, ...]:
        return self.found_columns or self.settings.fine_tuning.label_columns

    @property
    def reading(self) -> Reading:
        return self.settings.reading.naming([*self._text_columns, self._label_column, *self._label_columns])

    def request_columns(self, table: Table) -> list[int]:
        if self._text_columns:
            return super().request_columns(table)
        labels = [*self._wanted_label(False).find(table), *label_sets.list_columns(table)]
        return text_columns(table, Wanted(), [*labels, *label_sets.switch_columns(table, ())])

    def _label_cells(self, table: Table, texts: Sequence[int], needed: bool) -> tuple[Self, LabelCells]:
        tuning, stated = self.settings.fine_tuning, self._wanted_label(needed).find(table)
        switches = Wanted(self._label_columns, needed and not self.found_columns, "--label-columns").find(table)
        if not (stated or switches):
            stated, found = label_sets.list_columns(table), label_sets.switch_columns(table, texts)
            if len(found) > 1 and set(stated) <= set(found):
                stated, switches = [], found
                label_sets.warn_of_other_columns(table, [*texts, *found])
        if switches:
            names = tuple(table.columns[column] for column in switches)
            return dataclasses.replace(self, found_columns=names), label_sets.from_switches(table, switches)
        if not stated and (needed or not table.has_header):
            stated = [at for at in range(len(table.names)) if at not in texts and Column(table.cells(at)).repeats]
        column = stated[0] if len(stated) == 1 else label_column(table, Wanted(flag="--label-column"), texts, needed)
        if column is None:
            return self, LabelCells(lambda row: None, "no labels")
        reading = tuning.label_separator, self.settings.label_names, tuning.missing_labels
        return dataclasses.replace(self, found_label=table.columns[column]), label_sets.from_cells(
            table, column, *reading
        )

    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        """[rows, labels]"""
        key = str if self.settings.fine_tuning.exact_labels else label_key
        cells = [name for names in rows.labels for name in names or ()]
        task = self
        if training or not (self.settings.trains or self.known_labels):
            task = dataclasses.replace(self, found_labels=self._choose_labels(cells, rows))
        limits.check_shape(rows.tables[0].path, len(rows.labels), len(task.labels))
        by_key = {key(name): place for place, name in enumerate(task.labels)}
        places = {cell: by_key[key(cell)] for cell in set(cells) if key(cell) in by_key}
        targets = np.zeros((len(rows.labels), len(task.labels)), np.int8)
        for row, names in enumerate(rows.labels):
            if unknown := [name for name in names or () if name not in places]:
                advice = did_you_mean(unknown[0], task.labels) or " Correct the row, or name numbers in --label-names."
                raise InputError(
                    f"{rows.place(row)}: the label {unknown[0]!r} is not one that training saw "
                    f"({some_of(task.labels, 10)}).{advice}"
                )
            if names is None:
                targets[row] = IGNORED
            else:
                targets[row, [places[name] for name in names]] = 1
        if without := rows.labels.count(()):
            log.info(f"{without:,} of {len(rows.labels):,} rows are examples to which no label applies.")
        return task, targets

    def _choose_labels(self, cells: list[str], rows: TableRows) -> tuple[str, ...]:
        exact = self.settings.fine_tuning.exact_labels
        in_columns = tuple(sorted(self.found_columns, key=label_key))
        names = in_columns or rows.meanings or (tuple(sorted(set(cells))) if exact else label_names(cells))
        if names and set(map(label_key, self.known_labels)).issuperset(map(label_key, names)):
            return self.known_labels  # so that the checkpoint's head goes on training
        if len(names) < 2 and self.settings.trains:
            raise InputError(
                f"{rows.place(0)} and below: there are fewer than two different labels. "
                "Name the right --label-column, or use --task classification."
            )
        if respelt := sorted(set(cells) - set(names)):
            log.warning(f"{some_of(list(map(repr, respelt)))}: counted with the label that differs only in spelling.")
        log.info(f"{len(names):,} labels: {some_of(names, 10)}.")
        return names

    def _trained_on(self, dataset: TextExamples) -> Self:
        """Each output starts at its label's odds, so that the first updates need not learn how rare it is."""
        assert dataset.labels is not None
        counts = np.count_nonzero(dataset.labels[dataset.rows], 0)
        odds = (counts + 0.5) / (len(dataset.rows) - counts + 0.5)
        weights = class_weights(self.settings.fine_tuning.class_weights, self.labels, 1 / odds)
        bias = np.log(odds * np.maximum(1e-6, weights or 1))
        return dataclasses.replace(self, class_weights=weights, starting_bias=tuple(bias.tolist()))

    def starting_values(self, spec: ModelSpec) -> dict[str, Array]:
        return {"classifier.bias": np.array(self.starting_bias, np.float32)} if self.starting_bias else {}

    def stored_options(self) -> Values:
        tuning = self.settings.fine_tuning
        reading = {"label_columns": self._label_columns, "label_separator": tuning.label_separator}
        return super().stored_options() | reading | {"label_threshold": tuning.label_threshold}

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(2, size=len(self.labels), dtype=np.int8)}

    def joined(self, logits: Array) -> Array:
        """A label applies to a text if it applies to any part."""
        return np.asarray(logits.max(0))

    def _names(self, applies: Array) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(applies)]

    def judge(self, labels: Array | None, outputs: Array) -> Verdict:
        probabilities, threshold = _sigmoid(outputs), self.settings.fine_tuning.label_threshold
        if labels is None:
            return Verdict(list(map(self._names, probabilities >= (threshold or 0.5))))
        known, truth = labels[:, 0] != IGNORED, labels == 1
        if threshold is None and self.settings.trains:
            aim, scored = "micro_f1" if self.best_score[0] == "micro_f1" else "f1", (truth[known], probabilities[known])
            threshold = max(_THRESHOLDS, key=lambda least: _scores(scored[0], scored[1] >= least, self.labels)[aim])
        threshold = threshold or 0.5
        predicted = probabilities >= threshold
        scores = {"examples": int(known.sum())} | _scores(truth[known], predicted[known], self.labels)
        # A row's probability is that of its surest wrong answer.
        sureness = np.where(truth != predicted, np.where(predicted, probabilities, 1 - probabilities), 0).max(1)
        wrong = np.flatnonzero(known & (truth != predicted).any(1))
        mistakes = {
            row: {
                "truth": self._names(truth[row]),
                "prediction": self._names(predicted[row]),
                "probability": float(sureness[row]),
            }
            for row in wrong[np.argsort(-sureness[wrong], kind="stable")].tolist()
        }
        kept = {"label_threshold": threshold}
        return Verdict(list(map(self._names, predicted)), scores | kept, mistakes, kept)

    def _spread(self, labels: Array) -> str:
        counts = np.count_nonzero(labels == 1, 0).tolist()
        return some_of(
            [f"{name!r} {n:,} ({n / len(labels):.1%})" for name, n in zip(self.labels, counts, strict=True)], 50
        )

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        return {"labels": ", ".join(self._names(example.labels["label"] == 1)) or "(none)"} if example.labels else {}

    def announce(self, results: Results, folder: Path) -> None:
        log_per_class(results.scores)

    def answer(self, logits: Array, top: int) -> dict[str, Any]:
        """The likeliest first. A `top` of 0 lists every probability."""
        probabilities, threshold = _sigmoid(logits), self.settings.fine_tuning.label_threshold or 0.5
        order = np.argsort(-probabilities, kind="stable")
        return {
            "labels": [self.labels[index] for index in order if probabilities[index] >= threshold],
            "probabilities": {self.labels[index]: float(probabilities[index]) for index in order[: top or None]},
        }
