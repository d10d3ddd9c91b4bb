"""Predictions from a saved model: the `predict` command, and the Python API."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.backends import compile_session
from briskbert.backends.session import check_finite
from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.base.text import well_formed
from briskbert.config.options import Options
from briskbert.data.examples import Array, Batch, Dataset, Example, collate
from briskbert.data.readers.table import table_of
from briskbert.job.guest import as_guest
from briskbert.job.resolve import inference_plan, run_spec_from, task_of
from briskbert.job.saved_model import open_model
from briskbert.job.vocabulary import CheckedIds
from briskbert.spec.heads import NO_HEAD, SPAN
from briskbert.tasks.task import CUT, Logits, Request

log = logging.getLogger(__name__)

Prediction = dict[str, Any]


class Predictor:
    """A model that is ready to answer. Several threads may call one at the same time, and so may a forked process."""

    def __init__(self, options: Options) -> None:
        as_guest(partial(self._open, options))

    def _open(self, options: Options) -> None:
        quick = options.with_defaults({"low_latency_inference": True})
        self.options, self._checkpoint, model = open_model(quick, serving=True)
        self.config, self.tokenizer = model.spec, model.tokenizer
        self.task = task_of(self.options, model.spec.labels)
        self.session = compile_session(run_spec_from(self.options, model.spec, model.weights))

    def predict(self, inputs: Iterable[Any], top: int | None = None) -> list[Prediction]:
        """One answer for each text, pair of texts, (question, context), or record with the model's columns."""
        if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # a DataFrame, which iterates over its names
            inputs = inputs.to_dict("records")
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            inputs = [inputs]
        return self.answer([self._request(row, item) for row, item in enumerate(inputs)], top)

    def _request(self, row: int, item: Any) -> Request:
        place = f"Input {row}"
        if isinstance(item, Mapping) and item:
            record = {str(key): value for key, value in item.items()}
            columns = self.task.request_columns(table_of(record, Path(place), 1))
            item = [list(record.values())[column] for column in columns]
        texts = list(item) if isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim) else [item]
        if not 1 <= len(texts) <= 2 or not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"{place}: {repr(item)[:60]} is not a text, a pair of texts or a record. Give one of those."
            )
        limits.check_text(max(texts, key=len), place)
        return Request(str(row), tuple(map(well_formed, texts)), place)

    def answer(self, requests: Sequence[Request], top: int | None = None) -> list[Prediction]:
        return [answer for _, answer in self.stream(requests, top)]

    def stream(
        self, requests: Iterable[Request], top: int | None = None, at_once: int = 256
    ) -> Iterator[tuple[Request, Prediction]]:
        """Each request with its answer, whose fields are None if it has no text. Any warnings come at the end."""
        self.check_ready()
        assert self.tokenizer is not None
        if top is not None and (not isinstance(top, int | np.integer) or top < 0):
            raise InputError(f"top must be a whole number of at least 1, not {top!r}.")
        top = top or (5 if self.config.predicts_words else 1)
        empty, cut, total, pending = [], [], 0, iter(requests)
        while block := list(itertools.islice(pending, at_once)):
            filled = [request for request in block if any(map(str.strip, request.texts))]
            answers = iter(self.task.predict(filled, self.tokenizer, self._forward, top) if filled else [])
            for request in block:
                if any(map(str.strip, request.texts)):
                    answer = next(answers)
                    if answer.pop(CUT, False):
                        cut.append(request.id or request.place)
                else:
                    answer = dict.fromkeys(self.task.answer_fields)
                    empty.append(request.id or request.place)
                total += 1
                yield request, answer
        if empty:
            log.warning(f"{len(empty):,} of {total:,} rows have no text, so their answers are empty: {some_of(empty)}.")
        if cut:
            key = "max_query_length" if self.config.head == SPAN else "sequence_length"
            limit = f"--{key.replace('_', '-')} {self.options[key]}"
            log.warning(f"{len(cut):,} of {total:,} texts are cut to {limit}: {some_of(cut)}.")

    def check_ready(self) -> None:
        """Refuse a model that can give logits, but no answers."""
        source = self._checkpoint.source
        self._checkpoint.refuse_other_head()
        if self.config.head == NO_HEAD:
            raise InputError(f"{source}: an encoder without a head predicts nothing. Fine-tune it first.")
        if self.tokenizer is None:
            self._checkpoint.refuse_other_tokenizer()
            raise InputError(f"{source}: it comes without a vocabulary. Give its vocab.txt in --vocab-file.")

    def logits(self, ids: Sequence[int], segments: Sequence[int] | None = None, masked: Sequence[int] = ()) -> Logits:
        """The head's outputs for one sequence of token ids, with its special tokens."""
        tokens, positions, spec = _integers(ids, "ids"), _integers(masked, "masked"), self.config
        parts = np.zeros_like(tokens) if segments is None else _integers(segments, "segments")
        if not 0 < len(tokens) <= spec.max_positional_length or parts.shape != tokens.shape:
            raise InputError(
                f"A sequence needs 1 to {spec.max_positional_length} ids and as many segments, "
                f"not {len(tokens)} and {len(parts)}."
            )
        ranges = (
            ("id", tokens, spec.vocab_length),
            ("segment", parts, max(1, spec.segment_types)),
            ("masked position", positions, len(tokens)),
        )
        for what, values, limit in ranges:
            if len(outside := values[(values < 0) | (values >= limit)]):
                raise InputError(f"The {what} {outside[0]} is outside this model's range of 0 to {limit - 1}.")
        return self._infer(collate([Example(tokens, parts, masked=positions)]))

    def _infer(self, batch: Batch) -> Logits:
        description = self.session.description
        threads = description["threads"] if description["backend"] == "pytorch" else None  # the engine has its own
        logits = as_guest(partial(self.session.infer, batch), threads)
        check_finite(logits.values(), self._checkpoint.source)
        return logits

    def _forward(self, examples: Dataset) -> Iterator[tuple[Batch, Logits]]:
        dataset = CheckedIds.of(examples, self.config, self.tokenizer, self.options)
        plan = inference_plan(self.options, len(dataset))
        for step in range(plan.steps):
            for batch in map(collate, plan.updates(dataset, step)):
                yield batch, self._infer(batch)


def _integers(values: Any, name: str) -> Array:
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iufb" and (array == array.round()).all():
            return array.astype(np.int64)
    except (ValueError, TypeError):  # ragged
        pass
    raise InputError(f"{name} must be a list of whole numbers, not {repr(values)[:60]}.")
