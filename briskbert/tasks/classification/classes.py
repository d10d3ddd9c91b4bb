"""Classification: one named label for each row."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.config.declare import Scope
from briskbert.data.examples import IGNORED, Array, Example
from briskbert.data.readers.cells import MISSING_MARKS
from briskbert.spec.heads import CLASSIFIER
from briskbert.tasks.classification import scores
from briskbert.tasks.classification.examples import TextExamples
from briskbert.tasks.classification.labels import (
    check_last_row,
    class_weights,
    label_key,
    label_names,
    missing_marks,
    refuse_several_labels,
)
from briskbert.tasks.classification.rows import TableRows
from briskbert.tasks.classification.scorer import Verdict
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.objectives import ClassLoss, Objective, WeightedClassLoss, softmax
from briskbert.tasks.per_class import log_per_class, per_class
from briskbert.tasks.task import Logits, Results, Watcher, Words

log = logging.getLogger(__name__)

_MOST_CLASSES_SHOWN, _MOST_CONFUSIONS_SHOWN = 20, 10
_MOST_CLASSES_IN_A_TABLE = 200  # whose size is their square


@dataclass
class _MovingAuc:
    size: int
    window: Array = field(default_factory=lambda: np.empty((0, 2)))  # the latest examples' scores and labels

    def __call__(self, logits: Logits, labels: dict[str, Array]) -> dict[str, float]:
        latest = np.column_stack([logits["label"][:, 1] - logits["label"][:, 0], labels["label"]])
        self.window = np.concatenate([self.window, latest])[-self.size :]
        auc = scores.auc(self.window[:, 0], self.window[:, 1] == 1)
        return {} if auc is None else {"window_auc": auc}


@dataclass(frozen=True)
class Classification(TableTask):
    found_labels: tuple[str, ...] = ()
    found_meanings: tuple[str, ...] = ()
    class_weights: tuple[float, ...] = ()

    head = CLASSIFIER
    table_score = "accuracy"
    score_names = ("accuracy", "f1", "matthews", "auc", "loss")
    usual_sample = "sentiment"
    answer_fields = ("label", "probability")
    scopes = frozenset({Scope.TABLE, Scope.CLASSES, Scope.LABELS, Scope.LABELLED})

    @property
    def objectives(self) -> tuple[Objective, ...]:
        weights = self.class_weights
        return (WeightedClassLoss("label", class_weights=weights) if weights else ClassLoss("label"),)

    def _trained_on(self, dataset: TextExamples) -> Self:
        assert dataset.labels is not None
        counts = np.bincount(dataset.labels[dataset.rows], minlength=len(self.labels))
        balanced = counts.sum() / np.count_nonzero(counts) / np.maximum(1, counts)
        weights = class_weights(self.settings.fine_tuning.class_weights, self.labels, balanced)
        return dataclasses.replace(self, class_weights=weights)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.found_labels or self.known_labels or (self.layout.labels if self.layout else ("0", "1"))

    @property
    def _meanings(self) -> tuple[str, ...]:
        """Of a file's numbers."""
        return self.found_meanings or ((self.layout.meanings or self.layout.labels) if self.layout else ())

    @property
    def watched(self) -> tuple[str, ...]:
        return ("label",) if len(self.labels) == 2 else ()

    def watcher(self) -> Watcher:
        return _MovingAuc(self.settings.fine_tuning.auc_window) if self.watched else super().watcher()

    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        task = dataclasses.replace(self, found_meanings=rows.meanings or self.found_meanings)
        chooses = training or not (self.settings.trains or self.known_labels or self.layout)
        cells = task._without_missing(rows, chooses)
        if not self.settings.fine_tuning.exact_labels and not set(cells) <= {"", *self.known_labels, *self.labels}:
            refuse_several_labels(cells, rows.place)
        if chooses:
            task = dataclasses.replace(task, found_labels=task._choose_labels(cells, rows))
        indices = task._indices(cells, rows)
        return task, np.array([indices.get(cell, IGNORED) for cell in cells], np.int64)

    def _without_missing(self, rows: TableRows, chooses: bool) -> list[str]:
        distinct, stated = set(rows.labels) - {""}, self.settings.fine_tuning.missing_labels
        marks = set(stated) if stated else missing_marks(distinct) - set(() if chooses else self.labels)
        if not stated and not chooses:
            marks |= {cell for cell in distinct - set(self.labels) if cell.casefold() in MISSING_MARKS}
        if not stated and (self._meanings or (distinct == {"-1"} and "-1" not in self.labels)):
            marks |= {"-", "-1"}  # as GLUE and Hugging Face's data sets mark them
        if found := sorted(marks & distinct):
            log.warning(f"{some_of(list(map(repr, found)))}: taken to mean no label. --missing-labels says otherwise.")
        if chooses and not stated:
            doubtful = [cell for cell in distinct - marks if cell.casefold() in MISSING_MARKS]
            doubtful += ["-1"] if {"-1", "0", "2"} <= distinct - marks and "-2" not in distinct else []
            for cell in sorted(doubtful):
                log.warning(f"{cell!r} is taken as a class. If it means no label, add --missing-labels={cell}.")
        cells = ["" if cell in marks else cell for cell in rows.labels]
        if not self.settings.fine_tuning.exact_labels:
            check_last_row(rows.texts[-1], cells, rows.place(len(cells) - 1))
        return cells

    def _indices(self, cells: list[str], rows: TableRows) -> dict[str, int]:
        """The output that each distinct cell stands for."""
        key = str if self.settings.fine_tuning.exact_labels else label_key
        distinct = [cell for cell in dict.fromkeys(cells) if cell]
        exact = {name: index for index, name in enumerate(self.labels)}
        by_key = {key(name): index for name, index in exact.items()}
        numbered = self._numbered(by_key, [key(cell) for cell in distinct], rows)
        indices = {}
        for cell in distinct:
            index = numbered.get(key(cell), exact.get(cell, by_key.get(key(cell))))
            if index is None:
                advice = did_you_mean(cell, self.labels) or " Correct the row, or name it in --missing-labels."
                raise InputError(
                    f"{rows.place(cells.index(cell))}: the label {cell!r} is not one that training saw "
                    f"({some_of(self.labels, 10)}).{advice}"
                )
            indices[cell] = index
        if respelt := [cell for cell in distinct if cell not in exact and key(cell) not in numbered]:
            pairs = some_of([f"{cell!r} as {self.labels[indices[cell]]!r}" for cell in respelt])
            count = sum(map(set(respelt).__contains__, cells))
            log.warning(
                f"{count:,} labels differ only in spelling, and count {pairs}. --exact-labels keeps them apart."
            )
        return indices

    def _numbered(self, by_key: dict[str, int], keys: list[str], rows: TableRows) -> dict[str, int]:
        """Outputs for labels that the file numbers and the model names, or the other way round."""
        meanings = [label_key(name) for name in self._meanings]
        outputs = [by_key.get(meaning) for meaning in meanings]
        unclaimed = set(range(len(self.labels))).difference(outputs)
        if outputs.count(None) == len(unclaimed) == 1:  # such as `not_entailment`, which models call many things
            outputs[outputs.index(None)] = unclaimed.pop()
        if any(output is not None for output in outputs):
            return {str(number): output for number, output in enumerate(outputs) if output is not None}
        if any(name.lstrip("-").isdecimal() for name in by_key):
            in_order = (
                dict(zip(meanings, range(len(self.labels)), strict=False)) if len(meanings) == len(self.labels) else {}
            )
        else:
            in_order = (
                {str(index): index for index in range(len(self.labels))} if meanings or not self.settings.trains else {}
            )
        if used := [key for key in keys if key in in_order]:
            pairs = some_of([f"{key} as {self.labels[in_order[key]]!r}" for key in sorted(used)])
            log.warning(f"{rows.tables[0].path}: its labels are read in the order of the model's outputs: {pairs}.")
        return in_order

    def _choose_labels(self, cells: list[str], rows: TableRows) -> tuple[str, ...]:
        in_cells = tuple(sorted(set(cells) - {""})) if self.settings.fine_tuning.exact_labels else label_names(cells)
        names = self.layout.labels if self.layout else rows.meanings or in_cells
        key = str if self.settings.fine_tuning.exact_labels else label_key
        known = set(map(key, self.known_labels))
        for spelling in names, self._meanings, in_cells if rows.meanings else ():
            if len(spelling) > 1 and known.issuperset(map(key, spelling)):
                return self.known_labels  # so that the checkpoint's head goes on training
        if len(names) < 2:
            if not self.settings.trains:
                return self.labels
            found = f"only the label {names[0]!r}" if names else "no labels"
            raise InputError(
                f"{rows.place(0)} and below: {self._label_column!r} has {found}. Give rows of two classes or more."
            )
        if len(names) > max(_MOST_CLASSES_SHOWN, len(cells) / 2) and not rows.meanings:
            raise InputError(
                f"{rows.place(0)} and below: "
                f"{self._label_column!r} has {len(names):,} different values in {len(cells):,} "
                "rows. Name the right --label-column, or use --task regression for numbers."
            )
        log.info(f"{len(names):,} labels: {some_of(names, 10)}.")
        return names

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(len(self.labels), size=1)}

    def kept_of(self, logits: Array) -> Array:
        """[rows, 2 + classes]: the predicted class, its probability, and the logits unless they are too many."""
        ranked = logits if len(self.labels) <= scores.MOST_RANKED_CLASSES else logits[:, :0]
        return np.column_stack([logits.argmax(1), softmax(logits).max(1), ranked]).astype(np.float32)

    def judge(self, labels: Array | None, outputs: Array) -> Verdict:
        names, predicted, probabilities = self.labels, outputs[:, 0].astype(np.int64), outputs[:, 1]
        verdict = Verdict([names[index] for index in predicted])
        if labels is None:
            return verdict
        known = labels != IGNORED
        wrong = np.flatnonzero(known & (labels != predicted))
        verdict.mistakes = {
            row: {
                "truth": names[labels[row]],
                "prediction": names[predicted[row]],
                "probability": float(probabilities[row]),
            }
            for row in wrong[np.argsort(-probabilities[wrong], kind="stable")].tolist()
        }
        labels, predicted, logits = labels[known], predicted[known], outputs[known, 2:]
        verdict.scores = {"examples": len(labels)} | scores.class_scores(labels, logits if logits.size else predicted)
        verdict.scores["labels"] = list(names)
        if len(names) <= _MOST_CLASSES_IN_A_TABLE:
            verdict.scores["confusion"] = scores.confusion(labels, predicted, len(names)).tolist()
        counts = (np.bincount(part, minlength=len(names)) for part in (labels[labels == predicted], predicted, labels))
        verdict.scores |= {
            "confused": scores.commonest_confusions(labels, predicted),
            "per_class": per_class(names, *counts),
        }
        return verdict

    def _spread(self, labels: Array) -> str:
        counts = np.bincount(labels[labels != IGNORED], minlength=len(self.labels)).tolist()
        return some_of(
            [f"{name!r} {n:,} ({n / sum(counts):.1%})" for name, n in zip(self.labels, counts, strict=True)], 50
        )

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        (label,) = example.labels.get("label", [IGNORED])
        return {} if label == IGNORED else {"label": self.labels[label]}

    def announce(self, results: Results, folder: Path) -> None:
        log_per_class(results.scores)
        if "confusion" in results.scores and len(self.labels) <= _MOST_CLASSES_SHOWN:
            for line in scores.confusion_lines(results.scores["confusion"], self.labels):
                log.info(f"  {line}")
        elif confused := results.scores.get("confused"):
            log.info("The commonest confusions:")
            for truth, taken_for, count in confused[:_MOST_CONFUSIONS_SHOWN]:
                log.info(f"  {count:,} times {self.labels[truth]!r} as {self.labels[taken_for]!r}")
        predicted = list(results.files.get("predictions.json", {}).values())
        if len(predicted) > 1 and len(set(predicted)) == 1 and results.scores.get("accuracy") != 1:
            log.warning(
                f"The model predicts only one class, {predicted[0]!r}, for all {len(predicted):,} examples. "
                "Train for longer, try another --learning-rate, or check the balance of the labels."
            )

    def answer(self, logits: Array, top: int) -> dict[str, Any]:
        row = softmax(logits)
        best = {self.labels[index]: float(row[index]) for index in np.argsort(-row, kind="stable")[:top]}
        return {"label": next(iter(best)), "probability": float(row.max())} | ({"labels": best} if top > 1 else {})
