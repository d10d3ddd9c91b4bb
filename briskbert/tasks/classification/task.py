"""What classification and regression share: a table of texts. A GLUE task is one of them with its layout known."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.randomness import Stream, generator
from briskbert.config.declare import Scope
from briskbert.config.options import Options, Values
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import warn_of_unknown_tokens
from briskbert.data.examples import Array, Batch, Dataset
from briskbert.data.ragged import Ragged
from briskbert.data.readers.table import folded, read_table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification.columns import KNOWN_NAMES, Wanted, choose_columns, known_text_names
from briskbert.tasks.classification.glue import LAYOUTS
from briskbert.tasks.classification.rows import Rows, TextExamples, encode_texts
from briskbert.tasks.objectives import Tallies
from briskbert.tasks.task import Forward, Logits, Request, Results, Scorer, Task

log = logging.getLogger(__name__)


class TableTask(Task):
    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        self.scopes.add(Scope.TABLE)
        self.layout = LAYOUTS.get(options.run.task)
        own = options.fine_tuning
        self._text_columns = own.text_columns or (self.layout.texts if self.layout else ())
        self._label_column = own.label_column or (self.layout.label if self.layout else None)
        if self.layout:
            self.samples = f"{self.layout.sample}/train.tsv", f"{self.layout.sample}/dev.tsv"
            self.best_score = self.layout.score, 1
        self._rows: dict[tuple[Path, ...], Rows] = {}
        self._held_out: TextExamples | None = None

    @abstractmethod
    def _targets(self, rows: Rows, training: bool) -> tuple[Array, Array]:
        """Each row's label, and whether it has one."""

    @abstractmethod
    def score(self, labels: Array, logits: Array) -> dict[str, Any]: ...

    @abstractmethod
    def prediction(self, logits: Array) -> Any:
        """One example's entry in predictions.json."""

    @abstractmethod
    def _spread(self, labels: Array) -> str:
        """How the labels are distributed, in words."""

    def describe(self, files: Sequence[Path], dataset: Dataset) -> dict[str, str]:
        assert isinstance(dataset, TextExamples)
        tables = self._read(files, self.options.trains).tables
        facts = {
            "format": ", ".join(dict.fromkeys(table.format for table in tables)),
            "columns": some_of(tables[0].columns, 20),
            "text": " and ".join(self._text_columns),
            "rows": f"{sum(len(table.rows) for table in tables):,}",
            "truncated": f"{dataset.truncated:,} rows ({dataset.truncated / len(dataset):.1%})",
        }
        if dataset.labels is None:
            return facts
        return facts | {"label": f"{self._label_column}: {self._spread(dataset.labels[dataset.rows])}"}

    def _read(self, files: Sequence[Path], needs_label: bool) -> Rows:
        if tuple(files) in self._rows:
            return self._rows[tuple(files)]
        rows, given = Rows(), self.options.given
        for path in files:
            texts = Wanted(self._text_columns, "text_columns" in given and bool(self.options.fine_tuning.text_columns))
            label = Wanted(
                [self._label_column] if self._label_column else [],
                "label_column" in given and needs_label and bool(self.options.fine_tuning.label_column),
            )
            names = KNOWN_NAMES | {folded(name) for name in (*texts.names, *label.names) if not name.isdecimal()}
            table = read_table(path, self.options.fine_tuning.header, names, quotes_are_text=self.layout is not None)
            columns = choose_columns(table, texts, label, needs_label)
            if self._text_columns and len(columns.texts) != len(self._text_columns):
                raise InputError(
                    f"{path}: the model reads the text columns {some_of(self._text_columns)}, but this file has "
                    f"{some_of(table.columns, 12)}. Rename its columns, or name them in --text-columns."
                )
            self._text_columns = tuple(table.columns[column] for column in columns.texts)
            if columns.label is not None:
                self._label_column = table.columns[columns.label]
            labelled = "no label column" if columns.label is None else f"the label in {self._label_column!r}"
            log.info(
                f"{path} ({table.format}): {len(table.rows):,} rows, "
                f"with the text in {' and '.join(map(repr, self._text_columns))} and {labelled}."
            )
            rows.add(table, columns)
        return self._rows.setdefault(tuple(files), rows)

    def texts(self, files: Sequence[Path]) -> Iterator[str]:
        return (text for texts in self._read(files, self.options.trains).texts for text in texts)

    def load(self, files: Sequence[Path], tokenizer: Tokenizer | None, options: Options) -> Dataset:
        assert tokenizer is not None
        rows, name = self._read(files, needs_label=self.options.trains), some_of(files, 3)
        labels, labelled = self._targets(rows, options.trains)
        used = np.arange(len(labels))[: options.data.max_examples]
        tokens = self._tokens(files, rows.texts[: len(used)], tokenizer)
        usable = labelled[used] & (tokens.lengths.reshape(-1, 2).any(1) | (not options.trains))
        if labelled.any() and not usable.all():
            fate = "a label or a text, and are skipped" if options.trains else "a label, and are not scored"
            log.warning(
                f"{name}: {np.count_nonzero(~usable):,} rows lack {fate}. "
                f"The first is {rows.place(int(usable.argmin()))}."
            )

        def examples(chosen: Array) -> TextExamples:
            paired, length = len(self._text_columns) == 2, options.data.sequence_length
            return TextExamples(
                tokens, paired, chosen, labels if labelled.any() else None, tokenizer, length, rows.identities()
            )

        if options.trains:
            used = used[usable]
            if options.fine_tuning.validation_split and not options.for_validation().data.validation_files:
                order = generator(options.run.seed, Stream.SPLIT).permutation(used)
                held, used = map(
                    np.sort, np.split(order, [max(1, round(options.fine_tuning.validation_split * len(used)))])
                )
                self._held_out = examples(held)
                log.info(f"{len(held):,} rows are held out for validation.")
            if not len(used):
                raise InputError(
                    f"{name}: no row with a text and a label is left to train on. Give more labelled rows."
                )
        dataset = examples(used)
        if dataset.truncated:
            log.warning(
                f"{name}: {dataset.truncated:,} of {len(dataset):,} rows are cut to --sequence-length {dataset.length}."
            )
        return dataset

    def _tokens(self, files: Sequence[Path], texts: list[tuple[str, ...]], tokenizer: Tokenizer) -> Ragged:
        def make(folder: Path) -> Facts:
            encode_texts(texts, tokenizer).save(folder, "tokens")
            return {}

        reading = self._text_columns, self.options.fine_tuning.header, self.layout is not None, len(texts)
        key = [fingerprint(files), reading, tokenizer.fingerprint, version("tokenizers")]
        tokens = Ragged.load(self.cache.get("table", key, make), "tokens")
        warn_of_unknown_tokens(
            int(np.count_nonzero(tokens.values == tokenizer.unk)), len(tokens.values), files, tokenizer
        )
        return tokens

    def held_out(self) -> Dataset | None:
        return self._held_out

    def stored_options(self) -> Values:
        columns = {"text_columns": self._text_columns, "label_column": self._label_column}
        return {"sequence_length": self.options.data.sequence_length} | columns

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TextExamples)
        return _RowScorer(self, dataset)

    def read_requests(self, files: Sequence[Path]) -> Iterator[Request]:
        rows = self._read(files, needs_label=False)
        return iter(list(map(Request, rows.identities(), rows.texts))[: self.options.data.max_examples])

    def request_fields(self, record: dict[str, Any]) -> Sequence[str]:
        own = self._text_columns
        return own if own and set(own) <= set(record) else known_text_names(list(record)) or own or ["text"]

    def _request_logits(self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward) -> Array:
        count = len(self._text_columns) or len(requests[0].texts)
        if any(len(request.texts) != count for request in requests):
            advice = "Give the second in --text-pair, or after a tab." if count == 2 else "Join them into one."
            raise InputError(f"This model reads {'two texts' if count == 2 else 'one text'} for each row. {advice}")
        tokens = encode_texts([request.texts for request in requests], tokenizer)
        examples = TextExamples(
            tokens, count == 2, np.arange(len(requests)), None, tokenizer, self.options.data.sequence_length
        )
        if examples.truncated:
            log.warning(f"{examples.truncated:,} texts are cut to --sequence-length {examples.length}.")
        return np.concatenate([logits["label"] for _, logits in forward(examples)])


class _RowScorer(Scorer):
    def __init__(self, task: TableTask, dataset: TextExamples) -> None:
        self._task, self._dataset = task, dataset
        self._logits: list[Array] = []

    def add(self, batch: Batch, logits: Logits) -> None:
        self._logits.append(logits["label"])

    def finish(self, tallies: Tallies) -> Results:
        logits, dataset = np.concatenate(self._logits), self._dataset
        predictions = {
            dataset.ids[row]: self._task.prediction(own) for row, own in zip(dataset.rows, logits, strict=True)
        }
        results = Results({}, {"predictions.json": predictions})
        if dataset.labels is not None and tallies["label"].count:
            results.scores = self._task.score(dataset.labels[dataset.rows], logits) | {
                "loss": tallies["label"].mean_loss
            }
        return results
