"""What classification and regression share: a table of texts. A GLUE task is one of them with its layout known."""

import hashlib
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.randomness import Stream, generator
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.declare import Scope
from briskbert.config.options import Options, Values
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import warn_of_unknown_tokens
from briskbert.data.examples import Array, Batch, Dataset, digest_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.columns import Wanted, label_column, report_reading, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table, read_table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification.glue import LAYOUTS
from briskbert.tasks.classification.rows import Rows, TextExamples, encode_texts
from briskbert.tasks.objectives import Tallies
from briskbert.tasks.task import CUT, Forward, Logits, Request, Results, Scorer, Task

log = logging.getLogger(__name__)


class TableTask(Task):
    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        self.scopes.add(Scope.TABLE)
        self.layout = LAYOUTS.get(options.run.task)
        tuning = options.fine_tuning
        self._text_columns = tuning.text_columns or (self.layout.texts if self.layout else ())
        self._label_column = tuning.label_column or (self.layout.label if self.layout else None)
        if self.layout:
            self.samples = f"{self.layout.sample}/train.tsv", f"{self.layout.sample}/dev.tsv"
            self.best_score = self.layout.score, 1
        self._rows: dict[tuple[Path, ...], Rows] = {}
        self._held_out: TextExamples | None = None
        self._held_out_digest: str | None = None
        self._training_texts: list[tuple[str, ...]] = []

    @abstractmethod
    def _targets(self, rows: Rows, training: bool) -> tuple[Array, Array]:
        """Each row's label, and whether it has one."""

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

    def describe(self, files: Sequence[Path], dataset: Dataset) -> dict[str, str]:
        assert isinstance(dataset, TextExamples)
        rows = self._read(files, self.options.trains)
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
        return Reading.of(self.options, [*self._text_columns, self._label_column], self.layout is not None)

    @property
    def texts_per_request(self) -> int | None:
        return len(self._text_columns) or None

    def _wanted_label(self, needed: bool) -> Wanted:
        required = needed and "label_column" in self.options.given and bool(self.options.fine_tuning.label_column)
        return Wanted([self._label_column] if self._label_column else [], required, "--label-column")

    def request_columns(self, table: Table) -> list[int]:
        required = "text_columns" in self.options.given and bool(self.options.fine_tuning.text_columns)
        label = self._wanted_label(needed=False).find(table)
        flagged = label if table.has_header or "label_column" in self.options.given else []
        columns = text_columns(table, Wanted(self._text_columns, required), flagged)
        if self._text_columns and len(columns) != len(self._text_columns):
            raise InputError(
                f"{table.path}: the model reads the text columns {some_of(self._text_columns)}, but this file has "
                f"{some_of(table.columns, 12)}. Rename its columns, or name them in --text-columns."
            )
        return columns

    def _read(self, files: Sequence[Path], needs_label: bool) -> Rows:
        if tuple(files) in self._rows:
            return self._rows[tuple(files)]
        rows = Rows()
        for path in files:
            table = read_table(path, reading=self.reading)
            texts = self.request_columns(table)
            label = label_column(table, self._wanted_label(needs_label), texts, needs_label)
            self._text_columns = tuple(table.columns[column] for column in texts)
            if label is not None:
                self._label_column = table.columns[label]
            labelled = "no label column" if label is None else f"the label in {self._label_column!r}"
            report_reading(table, texts, f" and {labelled}")
            rows.add(table, texts, label)
        if not rows.texts:
            raise InputError(f"{some_of(files, 3)}: the table has no rows of data. Give one example in each row.")
        return self._rows.setdefault(tuple(files), rows)

    def texts(self, files: Sequence[Path]) -> Iterator[str]:
        return (text for texts in self._read(files, self.options.trains).texts for text in texts)

    def load(self, files: Sequence[Path], tokenizer: Tokenizer | None, options: Options) -> Dataset:
        assert tokenizer is not None
        splits = options.fine_tuning.validation_split and not options.for_validation().data.validation_files
        splits = bool(splits) and options.trains == self.options.trains  # and so not a 2020 run's validation
        rows, name = self._read(files, needs_label=self.options.trains or splits), some_of(files, 3)
        labels, labelled = self._targets(rows, options.trains)
        used = np.arange(len(labels))[: options.data.max_examples]
        tokens = self._tokens(files, rows.texts[: len(used)], tokenizer)
        skips = options.trains or splits
        usable = labelled[used] & (tokens.lengths.reshape(-1, 2).any(1) | (not skips))
        if labelled.any() and not usable.all():
            fate = "a label or a text, and are skipped" if skips else "a label, and are not scored"
            log.warning(
                f"{name}: {np.count_nonzero(~usable):,} rows lack {fate}. "
                f"The first is {rows.place(int(usable.argmin()))}."
            )

        def examples(chosen: Array) -> TextExamples:
            paired, length = len(self._text_columns) == 2, options.data.sequence_length
            return TextExamples(
                tokens, paired, chosen, labels if labelled.any() else None, tokenizer, length, rows.identities()
            )

        used, held = self._split(used[usable], rows) if splits else (used[usable] if skips else used, None)
        if skips:
            self._training_texts = [rows.texts[row] for row in used]
        if held is not None:
            self._held_out = examples(held)
        if held is not None or not skips:
            self._count_overlap([rows.texts[row] for row in (used if held is None else held)], name)
        dataset = examples(held if held is not None and not options.trains else used)
        if not len(dataset):
            raise InputError(f"{name}: no row with a text and a label is left to train on. Give more labelled rows.")
        if dataset.truncated:
            log.warning(
                f"{name}: {dataset.truncated:,} of {len(dataset):,} rows are cut to --sequence-length {dataset.length}."
            )
        return dataset

    @property
    def _split_seed(self) -> int:
        seed = self.options.fine_tuning.split_seed
        return self.options.run.seed if seed is None else seed

    def _split(self, usable: Array, rows: Rows) -> tuple[Array, Array]:
        """The rows to train on, and those that are held out."""
        self.scopes.add(Scope.SPLIT)
        order = generator(self._split_seed, Stream.SPLIT).permutation(usable)
        count = max(1, round(self.options.fine_tuning.validation_split * len(usable)))
        held, used = np.sort(order[:count]), np.sort(order[count:])
        self._held_out_digest = digest_of([_compared(rows.texts[row]) for row in held])
        log.info(f"{len(held):,} rows are held out for validation" + ("." if self.options.trains else ", and scored."))
        return used, held

    def _count_overlap(self, scored: list[tuple[str, ...]], name: str) -> None:
        trained_on = set(map(_compared, self._training_texts))
        if count := sum(_compared(texts) in trained_on for texts in scored):
            log.warning(
                f"{name}: {count:,} of the {len(scored):,} validation texts are also in the training part, "
                "which flatters the scores."
            )

    def _tokens(self, files: Sequence[Path], texts: list[tuple[str, ...]], tokenizer: Tokenizer) -> Ragged:
        def make(folder: Path) -> Facts:
            encode_texts(texts, tokenizer).save(folder, "tokens")
            return {}

        reading = self._text_columns, self.options.fine_tuning.header, self.layout is not None, len(texts)
        key = [fingerprint(files), reading, tokenizer.fingerprint, version("tokenizers")]
        content = hashlib.sha256()  # as the same file gives other texts under another encoding, delimiter or sheet
        for parts in texts:
            content.update(repr(parts).encode())
        tokens = Ragged.load(self.cache.get("table", key, make, {"texts": content.hexdigest()}), "tokens")
        warn_of_unknown_tokens(
            int(np.count_nonzero(tokens.values == tokenizer.unk)), len(tokens.values), files, tokenizer
        )
        return tokens

    def held_out(self) -> Dataset | None:
        return self._held_out

    def stored_options(self) -> Values:
        stored: Values = {"sequence_length": self.options.data.sequence_length}
        stored |= {"text_columns": self._text_columns, "label_column": self._label_column}
        return stored | (
            {"split_seed": self._split_seed, HELD_OUT: self._held_out_digest} if self._held_out_digest else {}
        )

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
            tokens, count == 2, np.arange(len(requests)), None, tokenizer, self.options.data.sequence_length
        )
        rows = (row for _, logits in forward(examples) for row in logits["label"])
        return [self.answer(row, top) | {CUT: cut} for row, cut in zip(rows, examples.is_cut, strict=True)]


def _compared(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(text.casefold().split()) for text in texts)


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
