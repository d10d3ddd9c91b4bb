"""What classification and regression share: a table of texts. A GLUE task is one of them with its layout known."""

import dataclasses
import hashlib
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data import held_out
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import warn_of_unknown_ids
from briskbert.data.examples import IGNORED, Array, Batch, Dataset, Logits
from briskbert.data.labels.examples import LabelCells, TableRows, TextExamples, encode_texts
from briskbert.data.labels.glue import LAYOUTS, GlueLayout
from briskbert.data.labels.layouts import read_labels
from briskbert.data.labels.marks import Rules
from briskbert.data.labels.survey import Survey
from briskbert.data.ragged import Ragged
from briskbert.data.readers.columns import Wanted, report_reading
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.table import Table, read_table
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.objectives import Losses, LossStats
from briskbert.ops.plain import Ops
from briskbert.serve.processors import processor_class
from briskbert.serve.processors.labels import LabelProcessor
from briskbert.tasks.calibration import Calibration, cross_fitted, first_copies
from briskbert.tasks.rows_task import RowsTask
from briskbert.tasks.task import Results, Scorer, Texts

log = logging.getLogger(__name__)
SUSPECT_FIELDS = "label", "predicted_label", "probability"


@dataclass
class Verdict:
    predictions: list[Any]  # each row's entry in predictions.json
    scores: dict[str, Any] = field(default_factory=dict)
    mistakes: dict[int, tuple[Any, Any, float]] | None = None  # by row: its truth, prediction and probability
    scored: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by labelled row: its truth and prediction
    doubts: dict[int, dict[str, Any]] = field(default_factory=dict)  # by row, the most suspect label first


def surest_first(is_wrong: Array, probabilities: Array) -> list[int]:
    """Returns the wrong rows, in the order of mistakes.csv."""
    wrong = np.flatnonzero(is_wrong)
    return wrong[np.argsort(-probabilities[wrong], kind="stable")].tolist()


def describe_counts(names: Sequence[str], counts: Sequence[int], rows: int) -> str:
    return some_of([f"{name!r} {count:,} ({count / rows:.1%})" for name, count in zip(names, counts, strict=True)], 50)


def unseen_label(place: str, name: str, labels: Sequence[str], advice: str) -> InputError:
    fact = f"the label {name!r} is not one that training saw ({some_of(labels, 10)})"
    return InputError(f"{place}: {fact}.{did_you_mean(name, labels) or advice}")


@dataclass
class RowScorer(Scorer):
    dataset: TextExamples
    task: "TableTask"
    reads_logits = True
    _outputs: list[Array] = field(default_factory=list)
    _waiting: list[Array] = field(default_factory=list)  # windows of a row that the next batch goes on with
    _rows_done: int = 0

    def add(self, batch: Batch, logits: Logits) -> None:
        starts, pending = self.dataset.starts, np.concatenate([*self._waiting, logits["label"]])
        rows_done = int(starts.searchsorted(starts[self._rows_done] + len(pending), "right")) - 1
        if whole := starts[rows_done] - starts[self._rows_done]:
            rows = self.dataset.by_row(pending[:whole], self.task.processor.joined, self._rows_done)
            self._outputs.append(self.task.kept_of(rows))
        self._waiting, self._rows_done = [pending[whole:]], rows_done

    def outputs(self) -> Array:
        return np.concatenate(self._outputs)

    def finish(self, stats: Losses) -> Results:
        return self.task.results(self.dataset, self.outputs(), stats.get("label"))


@dataclass(frozen=True)
class TableTask(RowsTask):
    # What the files settled.
    found_texts: tuple[str, ...] = ()
    found_label: str | None = None
    found_columns: tuple[str, ...] = ()  # if the labels are in several
    found_labels: tuple[str, ...] = ()
    is_soft: bool = False  # whether the labels are shares of votes
    class_weights: tuple[float, ...] = ()
    rehearsed: Calibration | None = None  # if trial runs have chosen it, so that the scored rows need not

    layouts: ClassVar[str] = "REGRESSION"  # its key among the layouts of labels
    usual_sample: ClassVar[str]
    table_score: ClassVar[str]  # unless GLUE has another

    @cached_property
    def processor(self) -> LabelProcessor:
        kind = processor_class(self.head)
        assert issubclass(kind, LabelProcessor)
        return kind(self.settings, self.labels, self.embedding, self.found_texts, self.found_label, self.found_columns)

    @property
    def layout(self) -> GlueLayout | None:
        return LAYOUTS.get(self.settings.task)

    @property
    def samples(self) -> tuple[str, str]:
        folder = self.layout.sample if self.layout else self.usual_sample
        return f"{folder}/train.tsv", f"{folder}/dev.tsv"

    @property
    def usual_score(self) -> str:
        return self.layout.score if self.layout else self.table_score

    @abstractmethod
    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        """The task as these rows settle it, and each row's label."""

    def kept_of(self, logits: Array) -> Array:
        """The outputs that scoring keeps of some rows' logits."""
        return logits

    @abstractmethod
    def truths(self, labels: Array) -> dict[int, Any]:
        """By row, for those that have a label: a class, a list of labels, or a value."""

    @abstractmethod
    def judge(self, labels: Array | None, outputs: Array, final: Calibration, fair: Calibration) -> Verdict:
        """`labels` is None if no row has one. The model gets the `final` calibration, and its scores the `fair`."""

    def results(self, dataset: TextExamples, outputs: Array, loss: LossStats | None) -> Results:
        source = dataset.source
        assert source is not None
        labels = dataset.labels[dataset.rows] if dataset.labels is not None and loss and loss.count else None
        final, fair = self._calibrations(dataset, labels, outputs)
        verdict, ids, rows = self.judge(labels, outputs, final, fair), source.identities(), dataset.rows.tolist()

        def record(at: int, **fields: Any) -> dict[str, Any]:
            return (
                {"id": ids[rows[at]]} | dict(zip(("text", "text_pair"), source.texts[rows[at]], strict=False)) | fields
            )

        predictions = {ids[row]: prediction for row, prediction in zip(rows, verdict.predictions, strict=True)}
        results = Results({"examples": len(predictions)}, {"predictions.json": predictions})
        if labels is None or loss is None:
            return results
        unlabelled = len(predictions) - verdict.scores["examples"]
        results.scores |= ({"unlabelled": unlabelled} if unlabelled else {}) | verdict.scores
        results.scores.setdefault("loss", loss.mean_loss)
        results.calibration = final if Scope.CALIBRATION in self.scopes else None
        results.scored_rows = [record(at, truth=truth, prediction=ours) for at, (truth, ours) in verdict.scored.items()]
        results.suspects = lambda: [
            record(at, **doubt, place=source.place(rows[at])) for at, doubt in verdict.doubts.items()
        ]
        if verdict.mistakes is not None:
            results.mistakes = [
                record(at, truth=truth, prediction=ours, probability=probability)
                for at, (truth, ours, probability) in verdict.mistakes.items()
            ]
        return results

    def _calibration(self, labels: Array, outputs: Array) -> Calibration:
        """The one that suits these rows."""
        return Calibration()

    def calibration(self, dataset: TextExamples, outputs: Array) -> Calibration:
        """For a trial, whose rows all have labels and are not scored."""
        assert dataset.labels is not None
        rows = first_copies(self._keys(dataset), np.ones(len(outputs), bool))
        return self._calibration(dataset.labels[dataset.rows[rows]], outputs[rows])

    def _keys(self, dataset: TextExamples) -> Array:
        return np.fromiter(map(held_out.fingerprint, self.texts_of(dataset)), np.uint64)

    def _calibrations(
        self, dataset: TextExamples, labels: Array | None, outputs: Array
    ) -> tuple[Calibration, Calibration]:
        tuning = self.settings.fine_tuning
        if self.settings.trains and Scope.CALIBRATION in self.scopes and labels is not None and not self.rehearsed:
            is_labelled = (labels != IGNORED).reshape(len(labels), -1).any(1)
            return cross_fitted(
                lambda rows: self._calibration(labels[rows], outputs[rows]), self._keys(dataset), is_labelled
            )
        threshold = (tuning.label_threshold or 0.5) if Scope.MULTI_LABEL in self.scopes else tuning.answer_threshold
        settled = self.rehearsed or Calibration(threshold=threshold)
        return settled, settled

    def _calibrated_loss(self, labels: Array, logits: Array) -> dict[str, float]:
        """It takes the place of the loss of the plain logits."""
        if not (self.settings.trains and self.settings.fine_tuning.calibrate):
            return {}
        objective, flat = self.objectives[0], labels.reshape(-1)
        loss, _ = objective.measure(Ops(), torch.from_numpy(logits), torch.from_numpy(flat), None)  # type: ignore[arg-type]
        return {"loss": float(loss) / max(1, int(objective.counted(flat).sum()))}

    @abstractmethod
    def _spread(self, labels: Array) -> str:
        """How the labels are distributed, in words."""

    def _facts(self, rows: TableRows, dataset: TextExamples) -> dict[str, str]:
        tables = rows.tables
        facts = {
            "format": ", ".join(dict.fromkeys(table.format for table in tables)),
            "columns": some_of(tables[0].columns, 20),
            "text": " and ".join(self.processor.text_columns),
            "rows": f"{len(rows.texts):,}",
            "truncated": f"{dataset.truncated:,} rows ({dataset.truncated / len(dataset.rows):.1%})",
        }
        if dataset.labels is not None:
            spread = self._spread(dataset.labels[dataset.rows])
            facts["label"] = f"{self.processor.label_column or 'in columns'}: {spread}"
        return facts

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, TableRows]:
        task, rows = self, TableRows()
        for path in files:
            table = annotated(read_table(path, reading=task.processor.reading))
            texts = task.processor.request_columns(table)
            task, labels = task._label_cells(table, texts, needs_label)
            task = dataclasses.replace(task, found_texts=tuple(table.columns[column] for column in texts))
            report_reading(table, texts, f" and {labels.description}")
            rows.add(table, texts, labels)
        if not rows.texts:
            raise InputError(f"{some_of(files, 3)}: the table has no rows of data. Give one example in each row.")
        return task, rows

    def _label_cells(self, table: Table, texts: Sequence[int], needed: bool) -> tuple[Self, LabelCells]:
        settings, tuning = self.settings, self.settings.fine_tuning
        column = next(iter(self.processor.wanted_label(needed).find(table)), None)
        is_required = needed and settings.requires_label_columns
        columns = Wanted(self.processor.label_columns, is_required, "--label-columns").find(table)
        is_flagged = settings.requires_label_column or settings.requires_label_columns
        for both in (at for at in texts if is_flagged and at in (column, *columns)):
            raise InputError(
                f"{table.path}: {table.columns[both]!r} cannot be both the text and the label. Name another."
            )
        column = None if column in texts else column
        is_settled = bool(self.found_texts or self.layout or not settings.trains or settings.resumes_earlier_release)
        empty = "unlabelled" if settings.partly_labelled else None
        empty = tuning.empty_labels or ("negative" if settings.resumes_earlier_release else empty)
        known = self.found_labels or self.known_labels
        exact, merges = bool(tuning.exact_labels), not settings.resumes_earlier_release
        rules = Rules(tuning.label_separator, settings.label_names, tuning.missing_labels, empty, exact, known, merges)
        is_named = (is_flagged or is_settled) and (column is not None or bool(columns))
        had_labels = bool(self.processor.label_column or self.processor.label_columns)
        is_flagged = is_named and (is_flagged or settings.resumes_earlier_release or bool(self.layout))
        survey = Survey(table, self.layouts, texts, rules, needed, column, columns, is_flagged, is_named, had_labels)
        if columns and not is_named and survey.has_new_switches():  # beside the columns that the model remembers
            survey = dataclasses.replace(survey, columns=())
        labels, used = read_labels(survey)
        if not used:
            return self, labels
        if len(used) == 1 and not survey.columns:
            return dataclasses.replace(self, found_label=table.columns[used[0]]), labels
        return dataclasses.replace(self, found_columns=tuple(table.columns[at] for at in used)), labels

    def _examples(
        self, rows: TableRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool
    ) -> tuple[Self, TextExamples]:
        task, labels = self._targets(rows, settings.trains)
        labelled = np.asarray(task.objectives[0].counted(labels.reshape(-1)).reshape(len(labels), -1).any(1))
        used = np.arange(len(labels))[: settings.max_examples]
        tokens = task.tokens(settings.files, rows.texts[: len(used)], tokenizer)
        usable = labelled[used] & (tokens.lengths.reshape(-1, 2).any(1) | (not skips))
        if labelled.any() and not usable.all():
            fate = "a label or a text, and are skipped" if skips else "a label, and are not scored"
            log.warning(
                f"{some_of(settings.files, 3)}: {np.count_nonzero(~usable):,} rows lack {fate}. "
                f"The first is {rows.place(int(usable.argmin()))}."
            )
        paired, chosen = len(task.processor.text_columns) == 2, used[usable] if skips else used
        lengths = tokens.lengths.reshape(-1, 2).sum(1) + tokenizer.template.overhead(paired)
        task, length = task._with_length(lengths, settings)
        known, long_texts = labels if labelled.any() else None, settings.fine_tuning.long_texts
        return task, TextExamples(tokens, paired, chosen, known, tokenizer, length, long_texts, rows)

    def tokens(self, files: Sequence[Path], texts: list[tuple[str, ...]], tokenizer: Tokenizer) -> Ragged:
        def make(folder: Path) -> Facts:
            encode_texts(texts, tokenizer).save(folder, "tokens")
            return {}

        reading = self.processor.text_columns, self.settings.fine_tuning.header, self.layout is not None, len(texts)
        content = hashlib.sha256()  # as the same file gives other texts under another encoding, delimiter or sheet
        for parts in texts:
            content.update(repr(parts).encode())
        # The texts that a teacher tokenises again for its student come without files.
        kind, source = ("table", fingerprint(files)) if files else ("teacher-tokens", content.hexdigest())
        key = [source, reading, tokenizer.fingerprint, version("tokenizers")]
        tokens = Ragged.load(self.settings.cache.get(kind, key, make, {"texts": content.hexdigest()}), "tokens")
        warn_of_unknown_ids(tokens.values, files, tokenizer)
        return tokens

    def stored_options(self) -> Values:
        columns: Values = {"text_columns": self.processor.text_columns, "label_column": self.processor.label_column}
        columns |= {"label_columns": self.processor.label_columns} if self.processor.label_columns else {}
        return super().stored_options() | columns | {"long_texts": self.settings.fine_tuning.long_texts}

    def texts_of(self, dataset: Dataset) -> Texts:
        assert isinstance(dataset, TextExamples) and dataset.source is not None
        return [dataset.source.texts[row] for row in dataset.rows]

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TextExamples)
        return RowScorer(dataset, self)
