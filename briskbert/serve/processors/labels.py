"""A text or a pair gets a class, several labels or a value."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Array
from briskbert.data.labels.examples import TextExamples, encode_texts
from briskbert.data.labels.glue import LAYOUTS, GlueLayout
from briskbert.data.labels.survey import named_like_labels
from briskbert.data.readers.columns import Wanted, ask_about_partners, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import UNSURE, Answer, Outputs, Processor, marked, sigmoid, softmax
from briskbert.serve.requests import Request
from briskbert.spec.heads import RERANKING


@dataclass(frozen=True)
class LabelProcessor(Processor):
    # The columns that a run has found in its first file. They beat the options, which beat GLUE's layout.
    found_texts: tuple[str, ...] = ()
    found_label: str | None = None
    found_columns: tuple[str, ...] = ()  # if the labels are in several

    @property
    def layout(self) -> GlueLayout | None:
        return LAYOUTS.get(self.settings.task)

    @property
    def text_columns(self) -> tuple[str, ...]:
        return self.found_texts or self.settings.fine_tuning.text_columns or (self.layout.texts if self.layout else ())

    @property
    def label_column(self) -> str | None:
        if self.found_label is not None or self.found_columns or self.settings.requires_label_columns:
            return self.found_label
        return self.settings.fine_tuning.label_column or (self.layout.label if self.layout else None)

    @property
    def label_columns(self) -> tuple[str, ...]:
        if self.settings.requires_label_columns:
            return self.found_columns or self.settings.fine_tuning.label_columns
        is_one = self.found_label is not None or self.settings.requires_label_column
        return () if is_one else self.found_columns or self.settings.fine_tuning.label_columns

    @property
    def reading(self) -> Reading:
        names = [*self.text_columns, self.label_column, *self.label_columns]
        return self.settings.reading.naming(names, self.layout is not None)

    @property
    def texts_per_request(self) -> int | None:
        return len(self.text_columns) or None

    @property
    def _usual_columns(self) -> tuple[str, ...]:
        """Those that are taken, if a table has them, by a model that remembers none."""
        return ("query", "passage") if self.settings.task == RERANKING else ()

    def wanted_label(self, needed: bool) -> Wanted:
        required = needed and self.settings.requires_label_column
        return Wanted([self.label_column] if self.label_column else [], required, "--label-column")

    def request_columns(self, table: Table) -> list[int]:
        required = self.settings.requires_text_columns
        label = self.wanted_label(needed=False).find(table)
        flagged = label if table.has_header or self.settings.requires_label_column else []
        flagged += [] if self.text_columns else [*Wanted(self.label_columns).find(table), *named_like_labels(table)]
        columns = text_columns(table, Wanted(self.text_columns or self._usual_columns, required), flagged)
        if not self.text_columns and not self.settings.resumes_earlier_release:
            ask_about_partners(table, columns)
        if self.text_columns and len(columns) != len(self.text_columns):
            raise InputError(
                f"{table.path}: the model reads the text columns {some_of(self.text_columns)}, but this file has "
                f"{some_of(table.columns, 12)}. Rename its columns, or name them in --text-columns."
            )
        return columns

    def _wrong_count(self, count: int) -> str:
        reads = "this model reads" if self.texts_per_request else "the other rows have"
        if count == 2:
            return f"{reads} two texts for each row. Give the second in --text-pair, or after a tab."
        return f"{reads} one text for each row. Join them into one."

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> TextExamples:
        tokens, paired = encode_texts([request.texts for request in requests], tokenizer), len(requests[0].texts) == 2
        cutting = self.settings.sequence_length, self.settings.fine_tuning.long_texts
        return TextExamples(tokens, paired, np.arange(len(requests)), None, tokenizer, *cutting)

    def first_examples(self, examples: TextExamples) -> Array:
        return examples.starts[:-1]

    def decode(self, requests: Sequence[Request], examples: TextExamples, outputs: Outputs, top: int) -> list[Answer]:
        windows = np.concatenate([logits["label"] for _, logits in outputs])
        rows = zip(examples.by_row(windows, self.joined), itertools.pairwise(examples.starts.tolist()), strict=True)
        answers = (
            {"logits": row, "windows": windows[start:end]} if self.raw else self.answer(row, top)
            for row, (start, end) in rows
        )
        return [marked(answer, cut) for answer, cut in zip(answers, examples.is_cut, strict=True)]

    def joined(self, logits: Array) -> Array:
        """A text's logits, from those of its windows [windows, outputs]."""
        return np.asarray(logits.mean(0))

    @abstractmethod
    def activated(self, logits: Array) -> Array:
        """The probabilities or the values of logits [..., outputs]."""

    @abstractmethod
    def answer(self, logits: Array, top: int) -> Answer: ...


class ClassProcessor(LabelProcessor):
    @property
    def fields(self) -> tuple[str, ...]:
        return "label", "probability", *[UNSURE] * bool(self.settings.fine_tuning.answer_threshold)

    def is_unsure(self, logits: Array) -> bool:
        return bool(softmax(logits).max() < (self.settings.fine_tuning.answer_threshold or 0))

    def activated(self, logits: Array) -> Array:
        return softmax(logits)

    def answer(self, logits: Array, top: int) -> Answer:
        row = self.activated(logits)
        best = {self.labels[index]: float(row[index]) for index in np.argsort(-row, kind="stable")[:top]}
        answer = dict(zip(self.fields, (next(iter(best)), float(row.max()), self.is_unsure(logits)), strict=False))
        return answer | ({"labels": best} if top > 1 else {})


class MultiLabelProcessor(LabelProcessor):
    fields = ("labels", "probabilities")
    usual_top = 0

    def joined(self, logits: Array) -> Array:
        """A label applies to a text if it applies to any part."""
        return np.asarray(logits.max(0))

    def activated(self, logits: Array) -> Array:
        return sigmoid(logits)

    def answer(self, logits: Array, top: int) -> Answer:
        """The likeliest label comes first."""
        probabilities, threshold = self.activated(logits), self.settings.fine_tuning.label_threshold or 0.5
        order = np.argsort(-probabilities, kind="stable")
        return {
            "labels": [self.labels[index] for index in order[probabilities[order] >= threshold]],
            "probabilities": {self.labels[index]: float(probabilities[index]) for index in order[: top or None]},
        }


class ValueProcessor(LabelProcessor):
    """Its sigmoid is in float64, so that large logits keep their order."""

    @property
    def fields(self) -> tuple[str, ...]:
        return ("value", "probability") if self.activation is None else ("value",)

    @property
    def activation(self) -> str | None:
        """None if neither the model nor the user says. Training fits the plain output to the labels."""
        return "identity" if self.settings.trains else self.settings.fine_tuning.value_activation

    @property
    def texts_per_request(self) -> int | None:
        return 2 if self.settings.task == RERANKING else super().texts_per_request

    def joined(self, logits: Array) -> Array:
        """A passage answers a query if any part of it does."""
        return np.asarray(logits.max(0)) if self.settings.task == RERANKING else super().joined(logits)

    def activated(self, logits: Array) -> Array:
        return sigmoid(logits.astype(np.float64)) if self.activation == "sigmoid" else logits

    def answer(self, logits: Array, top: int) -> Answer:
        """A model that does not say may be a regressor or a cross-encoder, so its answer has both readings."""
        unstated = {"probability": float(sigmoid(logits.astype(np.float64))[0])} if self.activation is None else {}
        return {"value": float(self.activated(logits)[0])} | unstated
