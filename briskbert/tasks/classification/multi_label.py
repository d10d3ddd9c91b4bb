"""Classification in which any number of labels apply to a row."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import IGNORED, Array, Example
from briskbert.data.labels.examples import TableRows, TextExamples
from briskbert.data.labels.marks import Marks
from briskbert.data.labels.names import (
    ask_about_numbers,
    ask_about_raw_answers,
    ask_about_spellings,
    class_weights,
    describe_shares,
    extended_labels,
    label_key,
    label_names,
)
from briskbert.data.readers.cells import word_count
from briskbert.data.readers.layouts import question
from briskbert.model.objectives import BinaryLoss, BinarySharesLoss, Objective
from briskbert.serve.processors.base import sigmoid
from briskbert.spec.heads import MULTI_LABEL
from briskbert.spec.model import ModelSpec
from briskbert.tasks.calibration import Calibration, best_label_threshold, label_scale_and_shift
from briskbert.tasks.classification.task import (
    SUSPECT_FIELDS,
    TableTask,
    Verdict,
    describe_counts,
    surest_first,
    unseen_label,
)
from briskbert.tasks.scores import BINS, log_per_class, per_class, precision_recall_f1, reliability
from briskbert.tasks.task import Results, Words

log = logging.getLogger(__name__)

_UNSEEN = " Train on rows of it too, correct this row, or name numbers in --label-names."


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
    starting_bias: tuple[float, ...] = ()

    head = MULTI_LABEL
    layouts = "MULTI_LABEL"
    table_score = "f1"
    score_names = ("f1", "micro_f1", "precision", "recall", "loss")
    usual_sample = "topics"

    @property
    def scopes(self) -> frozenset[Scope]:  # type: ignore[override]
        in_training = (Scope.POOLING, Scope.CALIBRATION) if self.settings.trains else ()
        return frozenset({Scope.TABLE, Scope.CLASSES, Scope.MULTI_LABEL, Scope.LABELS, Scope.LABELLED, *in_training})

    @property
    def labels(self) -> tuple[str, ...]:
        return self.found_labels or self.known_labels or ("0", "1")

    @property
    def objectives(self) -> tuple[Objective, ...]:
        loss = BinarySharesLoss if self.is_soft else BinaryLoss
        return (loss("label", width=len(self.labels), class_weights=self.class_weights),)

    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        """[rows, labels]: ones and zeros, or shares. IGNORED stands where nobody has said whether a label applies."""
        key = str if self.settings.fine_tuning.exact_labels else label_key
        marks: list[Marks | None] = rows.labels
        cells = [name for each in marks if each for name in each.shares]
        task = self
        if training or not (self.settings.trains or self.known_labels):
            task = dataclasses.replace(self, found_labels=self._choose_labels(cells, rows))
        limits.check_shape(rows.tables[0].path, len(marks), len(task.labels))
        by_key = {key(name): place for place, name in enumerate(task.labels)}
        places = {cell: by_key[key(cell)] for cell in {*cells, *rows.columns} if key(cell) in by_key}
        has_shares = any(0 < share < 1 for each in marks if each for share in each.shares.values())
        task = dataclasses.replace(task, is_soft=has_shares) if training else task
        targets = np.full((len(marks), len(task.labels)), IGNORED, np.float32 if task.is_soft else np.int8)
        denied: dict[int, Array] = {}  # the rows of a table share one tuple of names
        for row, each in enumerate(marks):
            if each is None:
                continue
            if each.denied is not None and id(each.denied) not in denied:
                denied[id(each.denied)] = np.array([places[name] for name in each.denied if name in places], np.int64)
            is_closed = each.denied is None or self.settings.resumes_earlier_release
            targets[row, slice(None) if is_closed else denied[id(each.denied)]] = 0
            for name, share in each.shares.items():
                if name in places:
                    target = share if task.is_soft else share >= 0.5
                    targets[row, places[name]] = IGNORED if math.isnan(share) else target
                elif share > 0:
                    raise unseen_label(rows.place(row), name, task.labels, _UNSEEN)
        if without := np.count_nonzero((targets == 0).all(1)):
            log.info(f"{without:,} of {len(marks):,} rows are examples to which no label applies.")
        if training and has_shares:
            log.info("Some labels are shares of votes, and are learned as such.")
        return task, targets

    def _choose_labels(self, cells: list[str], rows: TableRows) -> tuple[str, ...]:
        settings, exact = self.settings, self.settings.fine_tuning.exact_labels
        key, where = str if exact else label_key, f"{rows.place(0)} and below"
        in_cells = tuple(sorted({*cells, *rows.columns})) if exact else label_names([*rows.columns, *cells])
        in_columns = tuple(sorted(rows.columns, key=label_key))
        names = in_columns or rows.meanings or in_cells
        listed = set(map(key, names))
        names += tuple(name for name in in_cells if key(name) not in listed and in_columns)  # of a further file
        known = set(map(key, self.known_labels))
        if settings.trains and (not names or len(known | listed) < 2):
            raise InputError(
                f"{where}: there are fewer than two different labels. Name the right --label-column, or use --task "
                "classification."
            )
        if settings.trains and not known.issuperset(map(key, names)):
            self._check_outcome(names, rows)
            ask_about_numbers(self.known_labels, names, settings, where)
        if exact is None:
            owners = [row for row, each in enumerate(rows.labels) if each for _ in each.shares]
            ask_about_spellings(cells, lambda cell: rows.place(owners[cell]))
            if not rows.columns:
                ask_about_raw_answers(cells, lambda cell: rows.place(owners[cell]), self.known_labels)
        names = extended_labels(self.known_labels, names, settings)
        if respelt := sorted(set(cells) - set(names)):
            log.warning(
                f"{some_of(list(map(repr, respelt)))}: counted with the label that differs only in spelling. "
                "--exact-labels keeps them apart."
            )
        log.info(f"{len(names):,} labels: {some_of(names, 10)}.")
        return names

    def _check_outcome(self, names: Sequence[str], rows: TableRows) -> None:
        """What a wrong column or a wrong reading of its cells would give."""
        settings, where = self.settings, f"{rows.place(0)} and below"
        marks: list[Marks] = [each for each in rows.labels if each is not None]
        counts = Counter(name for each in marks for name, share in each.shares.items() if share == 1)
        is_named = settings.requires_label_column or settings.requires_label_columns
        everywhere = [name for name, count in counts.items() if count == len(marks) > 5]
        if len(everywhere) == len(counts) > 1:
            raise InputError(
                f"{where}: every label applies to every row. If another column says which do, call it `value`, with a "
                "row for each text and `label`, or give each label a column of ones and zeros."
            )
        # The first rows of a sorted file share a label. Cells that hold it alone show that it is no mere prefix.
        is_only_column = all(len(table.names) == len(rows.texts[0]) + 1 for table in rows.tables)
        if everywhere and is_only_column and len(counts) > 1 and any(len(each.shares) == 1 for each in marks):
            log.warning(f"{where}: {everywhere[0]!r} applies to every row, so the model will give it to every text.")
        elif everywhere and not is_named:
            flag = "--label-columns" if rows.columns else "--label-column"
            fact = f"{some_of(list(map(repr, everywhere)))} applies to every row, as no label would"
            raise question(where, fact, {"to say where the labels are": flag})
        if len(names) > max(20, len(marks) / 2) and sum(map(word_count, names)) > 4 * len(names) and not is_named:
            fact = f"the {len(names):,} labels look like texts, such as {names[0][:60]!r}"
            raise question(where, fact, {"to say where the labels are": "--label-column"})
        if rows.is_joined and settings.fine_tuning.label_separator is None and all(len(m.shares) < 2 for m in marks):
            readings = {
                "if a mark parts the labels in a cell": "--label-separator MARK",
                "if each cell is one label": "--label-separator none",
                "if exactly one applies to each text": "--task classification",
            }
            raise question(where, f"no row has two labels, when they are read as {some_of(names, 6)}", readings)

    def _trained_on(self, dataset: TextExamples) -> Self:
        """Each output starts at its label's odds, so that the first updates need not learn how rare it is."""
        assert dataset.labels is not None
        labels = dataset.labels[dataset.rows]
        counts = labels.clip(0).sum(0, np.float64)
        odds = (counts + 0.5) / (np.count_nonzero(labels != IGNORED, 0) - counts + 0.5)
        weights = class_weights(self.settings.fine_tuning.class_weights, self.labels, 1 / odds)
        bias = np.log(odds * np.maximum(1e-6, weights or 1))
        return dataclasses.replace(self, class_weights=weights, starting_bias=tuple(bias.tolist()))

    def starting_values(self, spec: ModelSpec) -> dict[str, Array]:
        return {"classifier.bias": np.array(self.starting_bias, np.float32)} if self.starting_bias else {}

    def stored_options(self) -> Values:
        tuning = self.settings.fine_tuning
        reading = {"label_columns": self.processor.label_columns, "label_separator": tuning.label_separator}
        return super().stored_options() | reading | {"label_threshold": tuning.label_threshold}

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(2, size=len(self.labels), dtype=np.int8)}

    def _names(self, applies: Array) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(applies)]

    def _calibration(self, labels: Array, outputs: Array) -> Calibration:
        """A shift would undo what the weights of labels are for."""
        tuning = self.settings.fine_tuning
        found = Calibration(*label_scale_and_shift(outputs, labels, not self.class_weights) if tuning.calibrate else ())
        judged, is_micro = sigmoid(found.applied(outputs)) * (labels != IGNORED), self.best_score[0] == "micro_f1"
        threshold = tuning.label_threshold or best_label_threshold(judged, labels >= 0.5, is_micro)
        return dataclasses.replace(found, threshold=threshold, rows=len(labels))

    def truths(self, labels: Array) -> dict[int, list[str]]:
        return {row: self._names(labels[row] >= 0.5) for row in np.flatnonzero((labels != IGNORED).any(1)).tolist()}

    def judge(self, labels: Array | None, outputs: Array, final: Calibration, fair: Calibration) -> Verdict:
        if labels is None:
            return Verdict(list(map(self._names, sigmoid(outputs) >= final.threshold)))
        is_stated, truth = labels != IGNORED, labels >= 0.5  # An answer to what nobody has said counts for nothing.
        known = is_stated.any(1)
        probabilities, fair_logits = sigmoid(final.applied(outputs)), fair.applied(outputs)
        answers, fair_probabilities = probabilities >= final.threshold, sigmoid(fair_logits)
        predicted, scored = answers & is_stated, (fair_probabilities >= fair.threshold) & is_stated
        verdict = Verdict(list(map(self._names, answers)))
        verdict.scores = {"examples": int(known.sum())} | _scores(truth[known], scored[known], self.labels)
        verdict.scores |= {"label_threshold": final.threshold} | self._calibrated_loss(labels, fair_logits)
        matters = is_stated & (fair_probabilities >= 1 / BINS)  # The many near 0 would hide the others' error.
        verdict.scores |= reliability(fair_probabilities[matters], labels[matters])
        verdict.scored = {row: (names, self._names(scored[row])) for row, names in self.truths(labels).items()}
        # A row's probability is that of its surest wrong answer.
        sureness = np.where(truth != predicted, np.where(predicted, probabilities, 1 - probabilities), 0).max(1)
        verdict.mistakes = {
            row: (self._names(truth[row]), self._names(predicted[row]), float(sureness[row]))
            for row in surest_first((truth != predicted).any(1), sureness)
        }
        verdict.doubts = {row: dict(zip(SUSPECT_FIELDS, wrong, strict=True)) for row, wrong in verdict.mistakes.items()}
        return verdict

    def calibrated_options(self, calibration: Calibration) -> Values:
        return {"label_threshold": calibration.threshold}

    def _spread(self, labels: Array) -> str:
        return describe_counts(self.labels, np.count_nonzero(labels >= 0.5, 0).tolist(), len(labels))

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        return {"labels": describe_shares(self.labels, example.labels["label"])} if example.labels else {}

    def announce(self, results: Results, folder: Path) -> None:
        log_per_class(results.scores)
