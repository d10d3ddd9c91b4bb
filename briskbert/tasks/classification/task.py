"""The classification and regression tasks. A GLUE task is one of them with its layout known."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.base.randomness import Stream, generator
from briskbert.config.bert_config import Head
from briskbert.config.declare import Scope
from briskbert.config.options import Options, Values
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import warn_of_unknown_tokens
from briskbert.data.examples import IGNORED, Array, Batch, Dataset, Example
from briskbert.data.ragged import Ragged
from briskbert.data.readers.table import folded, read_table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification import scores
from briskbert.tasks.classification.columns import KNOWN_NAMES, Wanted, choose_columns, known_text_names
from briskbert.tasks.classification.glue import LAYOUTS
from briskbert.tasks.classification.labels import label_key, label_names, parse_numbers
from briskbert.tasks.classification.rows import Rows, TextExamples, encode_texts
from briskbert.tasks.objectives import Kind, Objective, Tallies
from briskbert.tasks.task import Forward, Logits, Request, Results, Scorer, Task

log = logging.getLogger(__name__)

_MOST_CLASSES_SHOWN = 20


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
                f"{path}: {len(table.rows):,} rows, "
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
            log.info(f"{respelt:,} labels differ only in case, spacing or a decimal zero, and count as the same.")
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


class Regression(TableTask):
    head = Head.REGRESSOR
    objectives = (Objective("label", Kind.VALUE),)
    best_score = ("mse", -1)
    samples = ("similarity/train.tsv", "similarity/dev.tsv")

    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        self.labels = known_labels or ("value",)

    def _targets(self, rows: Rows, training: bool) -> tuple[Array, Array]:
        values = parse_numbers(rows.labels, rows.place)
        labelled = ~np.isnan(values)
        if training and labelled.any() and (largest := np.abs(values[labelled]).max()) > 100:
            log.warning(
                f"The labels reach {largest:g}, but the model's output starts near 0. It learns faster on scaled ones."
            )
        return values, labelled

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.random(1, np.float32)}

    def score(self, labels: Array, logits: Array) -> dict[str, Any]:
        return scores.value_scores(labels[~np.isnan(labels)], logits[~np.isnan(labels), 0])

    def prediction(self, logits: Array) -> Any:
        return float(logits[0])

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        return [{"value": float(row[0])} for row in self._request_logits(requests, tokenizer, forward)]
