"""What classification and regression share: a table of texts. A GLUE task is one of them with its layout known."""

import dataclasses
import hashlib
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import warn_of_unknown_tokens
from briskbert.data.examples import Array, Batch, Dataset
from briskbert.data.ragged import Ragged
from briskbert.data.readers.columns import Wanted, label_column, report_reading, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table, read_table
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification.glue import LAYOUTS, GlueLayout
from briskbert.tasks.classification.held_out import split, texts_digest, warn_of_overlap
from briskbert.tasks.classification.rows import TableRows, TextExamples, check_examples, encode_texts
from briskbert.tasks.objectives import Tallies
from briskbert.tasks.task import CUT, Forward, Logits, Prepared, Request, Results, Scorer, Task, Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableTask(Task):
    # What the files settled.
    found_texts: tuple[str, ...] = ()
    found_label: str | None = None
    held_out_digest: str | None = None

    usual_sample: ClassVar[str]
    usual_score: ClassVar[tuple[str, int]]

    @property
    def layout(self) -> GlueLayout | None:
        return LAYOUTS.get(self.settings.task)

    @property
    def samples(self) -> tuple[str, str]:
        folder = self.layout.sample if self.layout else self.usual_sample
        return f"{folder}/train.tsv", f"{folder}/dev.tsv"

    @property
    def best_score(self) -> tuple[str, int]:
        return (self.layout.score, 1) if self.layout else self.usual_score

    @property
    def _text_columns(self) -> tuple[str, ...]:
        return self.found_texts or self.settings.fine_tuning.text_columns or (self.layout.texts if self.layout else ())

    @property
    def _label_column(self) -> str | None:
        if self.found_label is not None:
            return self.found_label
        return self.settings.fine_tuning.label_column or (self.layout.label if self.layout else None)

    @abstractmethod
    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        """The task as these rows settle it, and each row's label."""

    def kept_of(self, logits: Array) -> Array:
        """The outputs that scoring keeps of a batch's logits."""
        return logits

    @abstractmethod
    def score(self, labels: Array, outputs: Array) -> dict[str, Any]: ...

    @abstractmethod
    def prediction(self, output: Array) -> Any:
        """One example's entry in predictions.json."""

    @abstractmethod
    def answer(self, logits: Array, top: int) -> dict[str, Any]:
        """One request's answer."""

    @abstractmethod
    def _spread(self, labels: Array) -> str:
        """How the labels are distributed, in words."""

    def _facts(self, rows: TableRows, dataset: TextExamples) -> dict[str, str]:
        tables = rows.tables
        facts = {
            "format": ", ".join(dict.fromkeys(table.format for table in tables)),
            "columns": some_of(tables[0].columns, 20),
            "text": " and ".join(self._text_columns),
            "rows": f"{len(rows.texts):,}",
            "truncated": f"{dataset.truncated:,} rows ({dataset.truncated / len(dataset):.1%})",
        }
        if dataset.labels is None:
            return facts
        return facts | {"label": f"{self._label_column}: {self._spread(dataset.labels[dataset.rows])}"}

    @property
    def reading(self) -> Reading:
        return self.settings.reading.naming([*self._text_columns, self._label_column], self.layout is not None)

    @property
    def texts_per_request(self) -> int | None:
        return len(self._text_columns) or None

    def _wanted_label(self, needed: bool) -> Wanted:
        required = needed and self.settings.requires_label_column
        return Wanted([self._label_column] if self._label_column else [], required, "--label-column")

    def request_columns(self, table: Table) -> list[int]:
        required = self.settings.requires_text_columns
        label = self._wanted_label(needed=False).find(table)
        flagged = label if table.has_header or self.settings.requires_label_column else []
        columns = text_columns(table, Wanted(self._text_columns, required), flagged)
        if self._text_columns and len(columns) != len(self._text_columns):
            raise InputError(
                f"{table.path}: the model reads the text columns {some_of(self._text_columns)}, but this file has "
                f"{some_of(table.columns, 12)}. Rename its columns, or name them in --text-columns."
            )
        return columns

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, TableRows]:
        task, rows = self, TableRows()
        for path in files:
            table = read_table(path, reading=task.reading)
            texts = task.request_columns(table)
            label = label_column(table, task._wanted_label(needs_label), texts, needs_label)
            task = dataclasses.replace(
                task,
                found_texts=tuple(table.columns[column] for column in texts),
                found_label=task.found_label if label is None else table.columns[label],
            )
            labelled = "no label column" if label is None else f"the label in {task.found_label!r}"
            report_reading(table, texts, f" and {labelled}")
            rows.add(table, texts, label)
        if not rows.texts:
            raise InputError(f"{some_of(files, 3)}: the table has no rows of data. Give one example in each row.")
        return task, rows

    def read(self, training: DataSpec | None, scoring: DataSpec | None, vocabulary: Vocabulary) -> Prepared:
        first = training or scoring
        assert first is not None
        needs_label = first.trains or bool(first.validation_split)
        task, rows = self.read_rows(first.files, needs_label)
        tokenizer = vocabulary(lambda: (text for texts in rows.texts for text in texts))
        assert tokenizer is not None
        task, kept = task._examples(rows, first, tokenizer, skips=needs_label)
        scored = None
        if first.validation_split:
            kept, scored = split(kept, first.validation_split, self._split_seed)
            task = dataclasses.replace(task, held_out_digest=texts_digest(rows.texts_of(scored)))
            log.info(f"{len(scored):,} rows are held out for validation" + ("." if training else ", and scored."))
            warn_of_overlap(rows.texts_of(kept), rows.texts_of(scored), first.files)
        used = scored if scored is not None and not training else kept
        check_examples(used, first.files)
        if training and scoring:
            task, other = (task, rows) if scoring.files == training.files else task.read_rows(scoring.files, True)
            task, scored = task._examples(other, scoring, tokenizer, skips=False)
            warn_of_overlap(rows.texts_of(kept), other.texts_of(scored), scoring.files)
            check_examples(scored, scoring.files)
        trained, scored = (used, scored) if training else (None, used)
        scopes = frozenset({Scope.SPLIT} if first.validation_split else ())
        return Prepared(task, tokenizer, trained, scored, partial(task._facts, rows, used), scopes)

    def _examples(
        self, rows: TableRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool
    ) -> tuple[Self, TextExamples]:
        """`skips` leaves out the rows that training cannot use."""
        task, labels = self._targets(rows, settings.trains)
        labelled, used = task.objectives[0].counted(labels), np.arange(len(labels))[: settings.max_examples]
        tokens = task._tokens(settings.files, rows.texts[: len(used)], tokenizer)
        usable = labelled[used] & (tokens.lengths.reshape(-1, 2).any(1) | (not skips))
        if labelled.any() and not usable.all():
            fate = "a label or a text, and are skipped" if skips else "a label, and are not scored"
            log.warning(
                f"{some_of(settings.files, 3)}: {np.count_nonzero(~usable):,} rows lack {fate}. "
                f"The first is {rows.place(int(usable.argmin()))}."
            )
        paired, chosen, known = (
            len(task._text_columns) == 2,
            used[usable] if skips else used,
            labels if labelled.any() else None,
        )
        return task, TextExamples(tokens, paired, chosen, known, tokenizer, settings.sequence_length, rows.identities())

    @property
    def _split_seed(self) -> int:
        seed = self.settings.fine_tuning.split_seed
        return self.settings.seed if seed is None else seed

    def _tokens(self, files: Sequence[Path], texts: list[tuple[str, ...]], tokenizer: Tokenizer) -> Ragged:
        def make(folder: Path) -> Facts:
            encode_texts(texts, tokenizer).save(folder, "tokens")
            return {}

        reading = self._text_columns, self.settings.fine_tuning.header, self.layout is not None, len(texts)
        key = [fingerprint(files), reading, tokenizer.fingerprint, version("tokenizers")]
        content = hashlib.sha256()  # as the same file gives other texts under another encoding, delimiter or sheet
        for parts in texts:
            content.update(repr(parts).encode())
        tokens = Ragged.load(self.settings.cache.get("table", key, make, {"texts": content.hexdigest()}), "tokens")
        warn_of_unknown_tokens(
            int(np.count_nonzero(tokens.values == tokenizer.unk)), len(tokens.values), files, tokenizer
        )
        return tokens

    def stored_options(self) -> Values:
        stored = super().stored_options() | {"text_columns": self._text_columns, "label_column": self._label_column}
        if self.held_out_digest:
            stored |= {"split_seed": self._split_seed, HELD_OUT: self.held_out_digest}
        return stored

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TextExamples)
        return _RowScorer(self, dataset)

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        count = self.texts_per_request or len(requests[0].texts)
        for request in requests:
            if len(request.texts) != count:
                advice = "Give the second in --text-pair, or after a tab." if count == 2 else "Join them into one."
                reads = "this model reads" if self.texts_per_request else "the rows before it have"
                raise InputError(
                    f"{request.name}: {reads} {'two texts' if count == 2 else 'one text'} for each row. {advice}"
                )
        tokens = encode_texts([request.texts for request in requests], tokenizer)
        examples = TextExamples(
            tokens, count == 2, np.arange(len(requests)), None, tokenizer, self.settings.sequence_length
        )
        rows = (row for _, logits in forward(examples) for row in logits["label"])
        return [self.answer(row, top) | {CUT: cut} for row, cut in zip(rows, examples.is_cut, strict=True)]


class _RowScorer(Scorer):
    reads_logits = True

    def __init__(self, task: TableTask, dataset: TextExamples) -> None:
        self._task, self._dataset = task, dataset
        self._outputs: list[Array] = []

    def add(self, batch: Batch, logits: Logits) -> None:
        self._outputs.append(self._task.kept_of(logits["label"]))

    def finish(self, tallies: Tallies) -> Results:
        outputs, dataset = np.concatenate(self._outputs), self._dataset
        predictions = {
            dataset.ids[row]: self._task.prediction(output) for row, output in zip(dataset.rows, outputs, strict=True)
        }
        results = Results({}, {"predictions.json": predictions})
        if dataset.labels is not None and (scored := tallies["label"].count):
            results.scores = {"examples": scored} | (
                {"unlabelled": len(dataset) - scored} if scored < len(dataset) else {}
            )
            results.scores |= self._task.score(dataset.labels[dataset.rows], outputs)
            results.scores["loss"] = tallies["label"].mean_loss
        return results
