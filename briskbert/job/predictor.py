"""Predictions from a saved model: the `predict` command, and the Python API."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from briskbert.backends import compile_session
from briskbert.backends.session import Blueprint
from briskbert.base.errors import InputError
from briskbert.base.text import well_formed
from briskbert.config.bert_config import Head
from briskbert.config.options import Options
from briskbert.data.examples import Batch, Dataset, Example, collate
from briskbert.data.plan import Plan
from briskbert.job.saved_model import open_model
from briskbert.job.vocabulary import WithinTables
from briskbert.tasks import TASKS
from briskbert.tasks.task import Logits, Request


class Predictor:
    """A model that is ready to answer. Several threads may call one at the same time."""

    def __init__(self, options: Options) -> None:
        asked = TASKS[options.run.task](options).head if "task" in options.given else None
        model = open_model(options.with_defaults({"low_latency_inference": True}), asked)
        self.options, self.config, self.tokenizer = model.options, model.config, model.tokenizer
        self._source = model.checkpoint.source
        self.task = TASKS[self.options.run.task](self.options, model.config.labels)
        self.session = compile_session(Blueprint(self.options, model.config, model.weights))

    def predict(self, inputs: Sequence[str | Sequence[str]], top: int | None = None) -> list[dict[str, Any]]:
        """One answer for each text, pair of texts, or (question, context)."""
        texts = [
            (item,) if isinstance(item, str) else item for item in ([inputs] if isinstance(inputs, str) else inputs)
        ]
        return self.answer([Request(str(row), tuple(map(well_formed, parts))) for row, parts in enumerate(texts)], top)

    def answer(self, requests: Sequence[Request], top: int | None = None) -> list[dict[str, Any]]:
        if self.config.head == Head.NONE:
            raise InputError(f"{self._source}: an encoder without a head predicts nothing. Fine-tune it first.")
        if self.tokenizer is None:
            raise InputError(f"{self._source}: it comes without a vocabulary. Give its vocab.txt in --vocab-file.")
        top = top or (5 if self.config.predicts_words else 1)
        return self.task.predict(requests, self.tokenizer, self._forward, top) if requests else []

    def logits(self, ids: Sequence[int], segments: Sequence[int] | None = None, masked: Sequence[int] = ()) -> Logits:
        """The head's outputs for one sequence of token ids, [CLS] and [SEP] included."""
        segments = [0] * len(ids) if segments is None else segments
        tokens, parts, positions = (np.asarray(values, np.int64) for values in (ids, segments, masked))
        config = self.config
        if tokens.ndim != 1 or not 0 < len(tokens) <= config.max_positional_length or parts.shape != tokens.shape:
            raise InputError(
                f"A sequence needs 1 to {config.max_positional_length} ids and as many segments, "
                f"not {len(tokens)} and {len(parts)}."
            )
        limits = (
            ("id", tokens, config.vocab_length),
            ("segment", parts, config.segment_types),
            ("masked position", positions, len(tokens)),
        )
        for what, values, limit in limits:
            if len(outside := values[(values < 0) | (values >= limit)]):
                raise InputError(f"The {what} {outside[0]} is outside this model's range of 0 to {limit - 1}.")
        return self.session.infer(collate([Example(tokens, parts, masked=positions)]))

    def _forward(self, examples: Dataset) -> Iterator[tuple[Batch, Logits]]:
        dataset = WithinTables.of(examples, self.config, self.tokenizer, self.options)
        plan = Plan.for_inference(self.options, len(dataset))
        for step in range(plan.steps):
            for batch in map(collate, plan.updates(dataset, step)):
                yield batch, self.session.infer(batch)
