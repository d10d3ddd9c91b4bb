"""The scheduler's units of work. A job is what one client asks, and a group is the texts that share their passes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from briskbert.data.examples import Batch, Example, Logits, collate, micro_batches
from briskbert.serve.encoded import Encoded, Overrides
from briskbert.serve.processors.base import Answer
from briskbert.serve.requests import Request
from briskbert.server.models import Served

_BYTES_PER_TOKEN, _SPECIAL_TOKENS = 4, 2


def estimated_tokens(request: Request) -> int:
    """Near enough in any script to fill a group before it is tokenised. Its passes are cut by the true count."""
    return sum(len(text.encode()) for text in request.texts) // _BYTES_PER_TOKEN + _SPECIAL_TOKENS


class Job:
    """`future` gets the answers. The workers never read its state, which the event loop changes at any moment."""

    def __init__(self, served: Served, requests: Sequence[Request], overrides: Overrides) -> None:
        self.served, self.requests, self.overrides = served, requests, overrides
        self.estimates = [estimated_tokens(request) for request in requests]
        self.future: asyncio.Future[list[Answer]] = asyncio.get_running_loop().create_future()
        self.arrived, self.tokens = time.perf_counter(), 0
        self._answers: list[Answer] = [{}] * len(requests)
        self._unanswered = len(requests)
        # The scheduler's lock guards these.
        self.taken, self.tokens_waiting, self.is_queued = 0, sum(self.estimates), False
        self.is_withdrawn = False
        self.paused: deque[Group] = deque()  # long texts that are between two passes

    @property
    def has_work(self) -> bool:
        return (self.taken < len(self.requests) or bool(self.paused)) and not self.is_withdrawn

    @property
    def kind(self) -> tuple[object, ...]:
        """Its next text can join a group of the same kind."""
        return self.served, self.overrides, len(self.requests[self.taken].texts)

    def take(self, tokens: int, at_least_one: bool) -> "Part":
        """Its next texts of one kind, up to so many tokens."""
        start, count, taken = self.taken, len(self.requests[self.taken].texts), 0
        while self.taken < len(self.requests) and len(self.requests[self.taken].texts) == count:
            if taken + self.estimates[self.taken] > tokens and (taken or not at_least_one):
                break
            taken += self.estimates[self.taken]
            self.taken += 1
        self.tokens_waiting -= taken
        return Part(self, slice(start, self.taken), taken)

    def receive(self, rows: slice, answers: list[Answer] | Exception, tokens: int) -> None:
        """On the event loop's thread."""
        if self.future.done():
            return
        if isinstance(answers, Exception):
            self.future.set_exception(answers)
            return
        self._answers[rows] = answers
        self._unanswered -= len(answers)
        self.tokens += tokens
        if not self._unanswered:
            self.future.set_result(self._answers)


class Part(NamedTuple):
    job: Job
    rows: slice
    estimated_tokens: int


class Outcome(NamedTuple):
    part: Part
    answers: list[Answer] | Exception
    tokens: int = 0


class Group:
    """Parts of jobs of one kind. They are encoded together and decoded together."""

    def __init__(self, parts: Sequence[Part], pass_tokens: int) -> None:
        self.parts, self.served, self.pass_tokens = parts, parts[0].job.served, pass_tokens
        self.is_one_long_text = parts[0].estimated_tokens > pass_tokens
        self._encoded: Encoded | None = None
        self._passes: deque[Sequence[Example]] = deque()
        self._outputs: list[tuple[Batch, Logits]] = []

    def advance(self, infer: Callable[[Batch], Logits]) -> list[Outcome]:
        """Runs one forward pass. After the last one, it gives each part's answers."""
        model = self.served.model
        if self._encoded is None:
            requests = [request for job, rows, _ in self.parts for request in job.requests[rows]]
            self._encoded = model.encode(requests, self.parts[0].job.overrides)
            examples = model.checked(self._encoded.examples)
            self._passes += micro_batches([examples.example(at, 0) for at in range(len(examples))], self.pass_tokens)
        if self._passes:
            batch = collate(self._passes.popleft())
            self._outputs.append((batch, infer(batch)))
        if self._passes:
            return []
        answers = self._encoded.answers(self._outputs)
        tokens = self._encoded.token_counts([len(example) for batch, _ in self._outputs for example in batch.examples])
        outcomes, start = [], 0
        for part in self.parts:
            end = start + part.rows.stop - part.rows.start
            outcomes.append(Outcome(part, answers[start:end], sum(tokens[start:end])))
            start = end
        return outcomes
