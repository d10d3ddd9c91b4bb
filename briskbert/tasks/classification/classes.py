"""Classification: one named label for each row."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import IGNORED, Array, Example, Logits
from briskbert.data.labels.examples import TableRows, TextExamples
from briskbert.data.labels.marks import ask_about_reminders, is_mark, missing_flag, missing_marks, share_in
from briskbert.data.labels.names import (
    ask_about_numbers,
    ask_about_raw_answers,
    ask_about_spellings,
    check_last_row,
    class_weights,
    describe_shares,
    doubt_classes,
    extended_labels,
    label_key,
    label_names,
    refuse_several_labels,
    undecorated,
)
from briskbert.data.labels.positive import plain_positive_index, positive_index
from briskbert.data.readers.cells import is_number
from briskbert.data.readers.layouts import question
from briskbert.model.objectives import ClassLoss, Objective, SharesLoss, WeightedClassLoss
from briskbert.serve.processors.base import softmax
from briskbert.spec.heads import CLASSIFIER
from briskbert.tasks import scores
from briskbert.tasks.calibration import Calibration, class_scale, sure_threshold
from briskbert.tasks.classification.task import (
    SUSPECT_FIELDS,
    TableTask,
    Verdict,
    describe_counts,
    surest_first,
    unseen_label,
)
from briskbert.tasks.task import Results, Watcher, Words

log = logging.getLogger(__name__)

Place = Callable[[int], str]
_MOST_CLASSES_SHOWN, _MOST_CONFUSIONS_SHOWN, _WIDEST_TABLE = 20, 10, 100
_UNSEEN = " Train on rows of it too, correct this row, or name it in --missing-labels if it means no label."
_MOST_KEPT = 400  # logits of a row, if there are too many
_MOST_CLASSES_IN_A_TABLE = 200  # whose size is their square


def _top_classes(labels: Array) -> Array:
    """[rows], from shares [rows, classes] too. A tie has no class, unless every row is one."""
    if labels.ndim == 1:
        return labels
    has_one = np.count_nonzero(labels == labels.max(1, keepdims=True), 1) == 1
    return np.where(has_one if has_one.any() else labels[:, 0] != IGNORED, labels.argmax(1), IGNORED)


def _agreement(labels: Array, predicted: Array) -> Array:
    """[rows]: 1 where the prediction is right. Of several voters, it is the share that agree with it."""
    return labels[np.arange(len(labels)), predicted] if labels.ndim == 2 else (labels == predicted).astype(np.float32)


@dataclass
class _MovingAuc:
    size: int
    window: Array = field(default_factory=lambda: np.empty((0, 2)))  # the latest examples' scores and labels

    def __call__(self, logits: Logits, labels: dict[str, Array]) -> dict[str, float]:
        classes = labels["label"].reshape(len(logits["label"]), -1)  # shares have a column for each class
        classes = classes[:, 0] if classes.shape[1] == 1 else _top_classes(classes)
        latest = np.column_stack([logits["label"][:, 1] - logits["label"][:, 0], classes])
        self.window = np.concatenate([self.window, latest])[-self.size :]
        auc = scores.auc(self.window[:, 0], self.window[:, 1] == 1)
        return {} if auc is None else {"window_auc": auc}


@dataclass(frozen=True)
class Classification(TableTask):
    found_meanings: tuple[str, ...] = ()

    head = CLASSIFIER
    layouts = "CLASSIFICATION"
    table_score = "accuracy"
    score_names = ("accuracy", "f1", "matthews", "auc", "loss")
    usual_sample = "sentiment"

    @property
    def scopes(self) -> frozenset[Scope]:  # type: ignore[override]
        in_training = (Scope.POOLING, Scope.CALIBRATION, Scope.TARGET) if self.settings.trains else ()
        return frozenset({Scope.TABLE, Scope.CLASSES, Scope.ONE_CLASS, Scope.LABELS, Scope.LABELLED, *in_training})

    @property
    def objectives(self) -> tuple[Objective, ...]:
        weights = self.class_weights
        if self.is_soft:
            return (SharesLoss("label", width=len(self.labels), class_weights=weights),)
        return (WeightedClassLoss("label", class_weights=weights) if weights else ClassLoss("label"),)

    def _trained_on(self, dataset: TextExamples) -> Self:
        assert dataset.labels is not None
        labels = dataset.labels[dataset.rows]
        counts = labels.sum(0) if self.is_soft else np.bincount(labels, minlength=len(self.labels))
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
    def _given_positive(self) -> str | None:
        """Not the starting model's, if a new head has left that class behind."""
        given = self.settings.fine_tuning.positive_label
        return None if given in self.known_labels and given not in self.labels else given

    @property
    def _positive(self) -> int:
        """The one of two classes whose F1 and AUC are given."""
        if given := self._given_positive:
            return positive_index(self.labels, given)
        plain = None if self.layout else plain_positive_index(self.labels)
        return 1 if plain is None else plain

    def stored_options(self) -> Values:
        given = self._given_positive
        stored = super().stored_options() | {"answer_threshold": self.settings.fine_tuning.answer_threshold}
        return stored | ({"positive_label": self.labels[self._positive]} if given else {})

    @property
    def watched(self) -> tuple[str, ...]:
        return ("label",) if len(self.labels) == 2 else ()

    def watcher(self) -> Watcher:
        return _MovingAuc(self.settings.fine_tuning.auc_window) if self.watched else super().watcher()

    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        """[rows], or [rows, classes] if the labels are shares. A cell here is one vote, or one class's share."""
        task = dataclasses.replace(self, found_meanings=rows.meanings or self.found_meanings)
        chooses = training or not (self.settings.trains or self.known_labels or self.layout)
        voted = [label if isinstance(label, dict) else {label or "": 1.0} for label in rows.labels]
        owners = np.repeat(np.arange(len(voted)), list(map(len, voted)))

        def place(cell: int) -> str:
            return rows.place(int(owners[cell]))

        cells = [cell for shares in voted for cell in shares]
        if not (self.settings.fine_tuning.exact_labels or self.settings.resumes_earlier_release):
            names = undecorated(cells, {*self.known_labels, *self.labels})
            cells = [names[cell] for cell in cells]
            if chooses and not (self.settings.fine_tuning.missing_labels or set(cells) <= {"", *self.known_labels}):
                ask_about_reminders(cells, place)
        cells = task._without_missing(cells, chooses)
        if not self.settings.fine_tuning.exact_labels:
            check_last_row(rows.texts[-1], cells, place(len(cells) - 1))
            if not set(cells) <= {"", *self.known_labels, *self.labels}:
                refuse_several_labels(cells, place)
        if chooses:
            task = dataclasses.replace(task, found_labels=task._choose_labels(cells, rows, place))
        indices = task._indices(cells, rows, place)
        classes = np.array([indices.get(cell, IGNORED) for cell in cells], np.int64)
        if given := task._given_positive:
            positive_index(task.labels, given)  # so that a wrong name stops the run before it trains
        if len(cells) == len(voted) and not task.is_soft:
            return task, classes
        limits.check_shape(rows.tables[0].path, len(voted), len(task.labels))
        targets, known = np.zeros((len(voted), len(task.labels)), np.float32), classes != IGNORED
        weights = np.array([share for shares in voted for share in shares.values()])
        np.add.at(targets, (owners[known], classes[known]), weights[known])
        sums = targets.sum(1, keepdims=True)
        targets = np.where(sums > 0, targets / np.maximum(sums, 1e-30), np.float32(IGNORED))
        if training and (divided := np.count_nonzero(np.count_nonzero(targets > 0, 1) > 1)):
            log.info(f"{divided:,} of {len(voted):,} rows have shares of several classes, and are learned as such.")
            task = dataclasses.replace(task, is_soft=True)
        return task, targets if task.is_soft else _top_classes(targets)

    def _without_missing(self, cells: list[str], chooses: bool) -> list[str]:
        distinct, stated = set(cells) - {""}, self.settings.fine_tuning.missing_labels
        marks = set(stated) if stated else missing_marks(distinct) - set(self.known_labels if chooses else self.labels)
        if not stated and not chooses:
            marks |= {cell for cell in distinct - set(self.labels) if is_mark(cell)}
        if not stated and (self._meanings or (distinct == {"-1"} and "-1" not in self.labels)):
            marks |= {"-", "-1"}  # as GLUE and Hugging Face's data sets mark them
        if found := sorted(marks & distinct):
            log.warning(f"{some_of(list(map(repr, found)))}: taken to mean no label. --missing-labels says otherwise.")
        if chooses and not stated:
            doubtful = [cell for cell in distinct - marks if is_mark(cell)]
            doubtful += ["-1"] if {"-1", "0", "2"} <= distinct - marks and "-2" not in distinct else []
            for cell in sorted(doubtful):
                log.warning(f"{cell!r} is taken as a class. If it means no label, add {missing_flag([cell, *found])}.")
        return ["" if cell in marks else cell for cell in cells]

    def _indices(self, cells: list[str], rows: TableRows, place: Place) -> dict[str, int]:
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
                raise unseen_label(place(cells.index(cell)), cell, self.labels, _UNSEEN)
            indices[cell] = index
        respelt = [cell for cell in distinct if cell not in exact and key(cell) not in numbered]
        # pandas writes all whole numbers as `2.0` in a column that has a gap, and nothing is merged then.
        if respelt and not (all(map(is_number, respelt)) and len(set(indices.values())) == len(indices)):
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
        outputs_in_order, in_order = range(len(self.labels)), {}
        if any(name.lstrip("-").isdecimal() for name in by_key):
            if len(meanings) == len(self.labels):
                in_order = dict(zip(meanings, outputs_in_order, strict=True))
        elif meanings or not self.settings.trains:
            in_order = {str(index): index for index in outputs_in_order}
        if used := [key for key in keys if key in in_order]:
            pairs = some_of([f"{key} as {self.labels[in_order[key]]!r}" for key in sorted(used)])
            log.warning(f"{rows.tables[0].path}: its labels are read in the order of the model's outputs: {pairs}.")
        return in_order

    def _choose_labels(self, cells: list[str], rows: TableRows, place: Place) -> tuple[str, ...]:
        settings, exact = self.settings, self.settings.fine_tuning.exact_labels
        in_cells = tuple(sorted(set(cells) - {""})) if exact else label_names(cells)
        names = self.layout.labels if self.layout else rows.meanings or in_cells
        key = str if exact else label_key
        known, where = set(map(key, self.known_labels)), f"{rows.place(0)} and below"
        for spelling in names, self._meanings, in_cells if rows.meanings else ():
            if len(spelling) > 1 and known.issuperset(map(key, spelling)):
                return extended_labels(self.known_labels, spelling, settings)
        if len(names) < 2 and not settings.trains:
            return self.labels
        if not names or len(known.union(map(key, names))) < 2:
            found = f"only the label {names[0]!r}" if names else "no labels"
            raise InputError(f"{where}: the table has {found}. Give rows of two classes or more.")
        new = [name for name in names if key(name) not in known]
        if len(new) > max(_MOST_CLASSES_SHOWN, len(cells) / 2) and not rows.meanings:
            raise InputError(
                f"{where}: the labels have {len(names):,} different values in {len(cells):,} rows. Name the right "
                "--label-column, or use --task regression for numbers."
            )
        if exact is None and not settings.resumes_earlier_release:
            ask_about_spellings(cells, place)
            ask_about_raw_answers(cells, place, self.known_labels)
            doubt_classes(cells, place)
        if exact is None and len(names) > 3 and all(is_number(n) and share_in(n) is not None for n in names):
            readings = {
                "for values": "--task regression",
                "for one class's shares of votes": f"--label-columns {self.processor.label_column}",
                "for classes": "--exact-labels",
            }
            raise question(where, f"the labels are fractions, such as {some_of(names[1:], 3)}", readings)
        if not self.layout:
            ask_about_numbers(self.known_labels, names, settings, where)
            names = extended_labels(self.known_labels, names, settings)
        log.info(f"{len(names):,} labels: {some_of(names, 10)}.")
        return names

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(len(self.labels), size=1)}

    def kept_of(self, logits: Array) -> Array:
        """[rows, 1 + classes]: the predicted class, and the logits. Of too many it keeps some, by their rank."""
        kept = logits if len(self.labels) <= scores.MOST_RANKED_CLASSES else -np.sort(-logits, 1)[:, self._ranks[0]]
        return np.column_stack([logits.argmax(1), kept]).astype(np.float32)

    @cached_property
    def _ranks(self) -> tuple[Array, Array]:
        """Those whose logits are kept, ever further apart, and for how many classes each stands."""
        edges = np.unique(np.geomspace(1, len(self.labels) + 1, _MOST_KEPT).round().astype(int)) - 1
        return (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges)

    def _top_probabilities(self, logits: Array) -> Array:
        """[rows], from the logits that were kept."""
        counts = 1 if len(self.labels) <= scores.MOST_RANKED_CLASSES else self._ranks[1]
        return np.asarray(1 / (np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True)) * counts).sum(1))

    def _calibration(self, labels: Array, outputs: Array) -> Calibration:
        tuning, predicted, logits = self.settings.fine_tuning, outputs[:, 0].astype(np.int64), outputs[:, 1:]
        scale = class_scale(logits, _agreement(labels, predicted), self._top_probabilities) if tuning.calibrate else 1.0
        if tuning.target_accuracy is None:
            return Calibration(scale, 0.0, tuning.answer_threshold, len(labels))
        probabilities, is_right = self._top_probabilities(logits * scale), _top_classes(labels) == predicted
        return Calibration(scale, 0.0, sure_threshold(probabilities, is_right, tuning.target_accuracy), len(labels))

    def truths(self, labels: Array) -> dict[int, str]:
        return {row: self.labels[at] for row, at in enumerate(_top_classes(labels).tolist()) if at != IGNORED}

    def judge(self, labels: Array | None, outputs: Array, final: Calibration, fair: Calibration) -> Verdict:
        names, predicted, logits = self.labels, outputs[:, 0].astype(np.int64), outputs[:, 1:]
        verdict = Verdict([names[index] for index in predicted])
        if labels is None:
            return verdict
        truth, has_all = _top_classes(labels), logits.shape[1] == len(names)
        known, is_right = truth != IGNORED, truth == predicted
        fair_logits, final_logits = fair.applied(logits), final.applied(logits)
        # A temperature leaves the order of two classes' rows as it is.
        ranked = (logits if len(names) == 2 else fair_logits) if has_all else predicted
        verdict.scores = self._scores(truth[known], predicted[known], ranked[known])
        verdict.scores |= self._calibrated_loss(labels, fair_logits) if has_all else {}
        sureness, probabilities = self._top_probabilities(fair_logits), self._top_probabilities(final_logits)
        verdict.scores |= scores.reliability(sureness[known], _agreement(labels, predicted)[known])
        verdict.scores["coverage"] = scores.coverage(sureness[known], is_right[known])
        if final.threshold:
            found = scores.answered(probabilities[known] >= final.threshold, is_right[known])
            chose_it = (
                final is not fair and self.settings.fine_tuning.target_accuracy
            )  # which would flatter the accuracy
            verdict.scores |= {"answer_threshold": final.threshold} | (
                {"answered": found["answered"]} if chose_it else found
            )
        verdict.scored = {row: (name, names[predicted[row]]) for row, name in self.truths(labels).items()}
        wrong = surest_first(known & ~is_right, probabilities)
        verdict.mistakes = {row: (*verdict.scored[row], float(probabilities[row])) for row in wrong}
        of_label = softmax(final_logits)[np.arange(len(truth)), truth] if has_all else 1 - probabilities
        for row in surest_first(known & ~is_right, -of_label):
            verdict.doubts[row] = dict(zip(SUSPECT_FIELDS, verdict.mistakes[row], strict=True))
        return verdict

    def _scores(self, labels: Array, predicted: Array, ranked: Array) -> dict[str, Any]:
        names = self.labels
        found: dict[str, Any] = {"examples": len(labels)} | scores.class_scores(labels, ranked, self._positive)
        found |= ({"positive_label": names[self._positive]} if len(names) == 2 else {}) | {"labels": list(names)}
        if len(names) <= _MOST_CLASSES_IN_A_TABLE:
            found["confusion"] = scores.confusion(labels, predicted, len(names)).tolist()
        counts = (np.bincount(part, minlength=len(names)) for part in (labels[labels == predicted], predicted, labels))
        confused = scores.commonest_confusions(labels, predicted)
        return found | {"confused": confused, "per_class": scores.per_class(names, *counts)}

    def calibrated_options(self, calibration: Calibration) -> Values:
        return {"answer_threshold": calibration.threshold}

    def _spread(self, labels: Array) -> str:
        labels = _top_classes(labels)
        counts = np.bincount(labels[labels != IGNORED], minlength=len(self.labels)).tolist()
        return describe_counts(self.labels, counts, sum(counts))

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        label = example.labels.get("label", np.array([IGNORED]))
        if label[0] == IGNORED:
            return {}
        return {"label": describe_shares(self.labels, label) if self.is_soft else self.labels[label[0]]}

    def announce(self, results: Results, folder: Path) -> None:
        scores.log_per_class(results.scores)
        table = results.scores.get("confusion") if len(self.labels) <= _MOST_CLASSES_SHOWN else None
        lines = scores.confusion_lines(table, self.labels) if table else []
        if lines and len(lines[0]) <= _WIDEST_TABLE:
            for line in lines:
                log.info(f"  {line}")
        elif confused := results.scores.get("confused"):
            log.info("The commonest confusions:")
            for truth, taken_for, count in confused[:_MOST_CONFUSIONS_SHOWN]:
                log.info(f"  {count:,} times {self.labels[truth]!r} as {self.labels[taken_for]!r}")
        scores.log_coverage(results.scores)
        predicted = list(results.files.get("predictions.json", {}).values())
        if len(predicted) > 1 and len(set(predicted)) == 1 and results.scores.get("accuracy") != 1:
            log.warning(
                f"The model predicts only one class, {predicted[0]!r}, for all {len(predicted):,} examples. "
                "Train for longer, try another --learning-rate, or check the balance of the labels."
            )
