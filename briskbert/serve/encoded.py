"""Requests on their way through a model: encoded as examples, and waiting for those examples' logits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskbert.data.examples import Dataset, Listed
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import ERROR, Answer, Outputs, Processor
from briskbert.serve.requests import Request


@dataclass(frozen=True)
class Overrides:
    """What one call asks beyond the model's own options. Requests with equal overrides can share a batch."""

    top: int | None = None
    raw: bool = False  # as `Processor.raw`
    targets: tuple[int, ...] = ()  # as `Processor.targets`
    sequence_length: int | None = None
    cuts_left: bool | None = None
    options: tuple[tuple[str, Any], ...] = ()  # keys of `FineTuningOptions`, with their values

    @classmethod
    def for_vectors(cls, prompt: str, length: int | None = None) -> "Overrides":
        """As arrays, after this prompt and no other."""
        return cls(raw=True, sequence_length=length, options=(("prompt", prompt), ("prompt_name", None)))

    def reading(self, long_texts: str) -> "Overrides":
        return replace(self, options=(*self.options, ("long_texts", long_texts)))

    def applied_to(self, processor: Processor) -> Processor:
        settings = processor.settings
        tuning = replace(settings.fine_tuning, **dict(self.options))
        settings = replace(
            settings, fine_tuning=tuning, sequence_length=self.sequence_length or settings.sequence_length
        )
        return replace(processor, settings=settings, raw=self.raw, targets=self.targets)


ONE_VECTOR = Overrides(raw=True).reading("cut")  # for each text, even from a model that reads them in pieces


class Encoded:
    """A request that cannot be answered has no example. It gets nulls and an error, and leaves the others alone."""

    def __init__(
        self, requests: Sequence[Request], processor: Processor, tokenizer: Tokenizer, top: int | None
    ) -> None:
        self._requests, self._processor, self._top = requests, processor, top or processor.usual_top
        self._problems = processor.problems(requests, tokenizer) if requests else []
        self._sound = [request for request, problem in zip(requests, self._problems, strict=True) if not problem]
        self.examples: Dataset = processor.encode(self._sound, tokenizer) if self._sound else Listed([])

    def token_counts(self, lengths: Sequence[int]) -> list[int]:
        """How many tokens the model read for each request, from the length of each example."""
        if not self._sound:
            return [0] * len(self._requests)
        counts = iter(np.add.reduceat(lengths, self._processor.first_examples(self.examples)).tolist())
        return [0 if problem else next(counts) for problem in self._problems]

    def answers(self, outputs: Outputs) -> list[Answer]:
        decoded = iter(self._processor.decode(self._sound, self.examples, outputs, self._top) if self._sound else ())
        return [
            dict.fromkeys(self._processor.fields) | {ERROR: f"{request.name}: {problem}"} if problem else next(decoded)
            for request, problem in zip(self._requests, self._problems, strict=True)
        ]


def with_empty_answers(requests: Sequence[Request], answers: Iterable[Answer], fields: Sequence[str]) -> list[Answer]:
    """`answers` are those of the requests that have a text. The others get nulls."""
    answers = iter(answers)
    return [dict.fromkeys(fields) if request.is_empty else next(answers) for request in requests]
