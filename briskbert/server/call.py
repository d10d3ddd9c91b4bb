"""One HTTP request as a route sees it: it chooses a model, asks it, and notes what the client should be told."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from briskbert.serve.encoded import Overrides
from briskbert.serve.processors.base import ERROR, TRUNCATED, Answer
from briskbert.serve.ranking import Question
from briskbert.serve.requests import Request
from briskbert.server.jobs import Job
from briskbert.server.limits import Limits, Ticket
from briskbert.server.models import Ability, Models, Served
from briskbert.server.refusal import Refusal
from briskbert.server.scheduler import Scheduler

log = logging.getLogger(__name__)

MOST_CANDIDATES = 100  # for a mask
_warned_of_cuts = set[str]()


@dataclass
class Call:
    models: Models
    scheduler: Scheduler
    limits: Limits
    ticket: Ticket
    of_path: Served | None  # the model that the path names
    served: Served | None = None  # the one that was chosen
    ignored: list[str] = field(default_factory=list)  # the request's fields that had no effect
    tokens: int = 0
    truncated: int = 0

    def choose(self, ability: Ability, name: str | None) -> Served:
        self.served = self.models.chosen(ability, name, self.of_path)
        return self.served

    def ignore(self, body: object, *names: str) -> None:
        self.ignored += [name for name in names if getattr(body, name) is not None]

    def check_count(self, inputs: Sequence[object]) -> None:
        self.limits.check_count(len(inputs))
        if not inputs:
            raise Refusal(400, "The list of texts is empty. Send at least one.")

    def requests(self, inputs: Sequence[str | Sequence[str]], may_be_empty: bool = False) -> list[Request]:
        """From texts or pairs. As in the protocols that we follow, an empty string is refused."""
        self.check_count(inputs)
        requests = [
            Request(str(row), (each,) if isinstance(each, str) else tuple(each)) for row, each in enumerate(inputs)
        ]
        if not may_be_empty and (empty := next((each for each in requests if not any(each.texts)), None)):
            raise Refusal(400, f"{empty.name} is empty. Leave it out.")
        return requests

    async def answers(
        self, requests: Sequence[Request], overrides: Overrides, may_cut: bool | None = None
    ) -> list[Answer]:
        (answers,) = await self.answers_to([(requests, overrides)], may_cut)
        return answers

    async def answers_to(self, questions: Sequence[Question], may_cut: bool | None = None) -> list[list[Answer]]:
        """For a protocol that has no place for one text's error, so that such an error refuses the request."""
        assert self.served
        for request in _requests_in(questions):
            self.served.check_texts(request)
        answers = await self.run(questions)
        for request, answer in zip(_requests_in(questions), (each for part in answers for each in part), strict=True):
            if ERROR in answer:
                raise Refusal(422, answer[ERROR])
            if may_cut is False and TRUNCATED in answer:
                length = self.served.model.options.data.sequence_length
                raise Refusal(422, f"{request.name} has over {length} tokens. Shorten it, or set `truncate` to true.")
        return answers

    async def run(self, questions: Sequence[Question]) -> list[list[Answer]]:
        served, requests = self.served, list(_requests_in(questions))
        assert served
        places = self.limits.places_of(requests)
        if served.model.spec.predicts_words:  # Each mask costs about as much as a text, in time and in its answer.
            masks = sum(text.count(served.tokenizer.mask_token) for request in requests for text in request.texts)
            self.limits.check_count(masks, "masks")
            if any((overrides.top or 0) > MOST_CANDIDATES for _, overrides in questions):
                raise Refusal(422, f"A mask has at most {MOST_CANDIDATES} candidates. Ask for fewer.")
            places = max(places, masks)
        self.ticket.add_places(places)
        jobs = [Job(served, *question) for question in questions]
        try:
            for job in jobs:
                self.scheduler.submit(job)
            answers = [await job.future if job.requests else [] for job in jobs]
        except BaseException:
            for job in jobs:
                self.scheduler.withdraw(job)
            raise
        self.tokens += sum(job.tokens for job in jobs)
        self._count_cuts(served, sum(TRUNCATED in answer for part in answers for answer in part))
        return answers

    def _count_cuts(self, served: Served, count: int) -> None:
        if not count:
            return
        self.truncated += count
        served.metrics.truncated.inc(count)
        if served.name not in _warned_of_cuts:
            _warned_of_cuts.add(served.name)
            log.warning(
                f"A text for {served.name} was too long, and was cut. Its answer says so, and "
                "te_request_truncated in /metrics counts such texts. This is logged only once."
            )


def _requests_in(questions: Iterable[Question]) -> Iterable[Request]:
    return (request for requests, _ in questions for request in requests)
