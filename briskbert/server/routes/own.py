"""briskbert's own route, which every model has."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from briskbert.serve.encoded import Overrides, with_empty_answers
from briskbert.serve.output.answer_rows import AnswerRows
from briskbert.serve.processors.base import ERROR, Answer, Processor
from briskbert.serve.python_inputs import requests_of
from briskbert.serve.requests import Request
from briskbert.serve.zero_shot import Candidates
from briskbert.server.call import Call
from briskbert.server.models import Ability, Served
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import Count, ModelName, Pair, Route, listed
from briskbert.server.routes.shared import Cutting, for_vectors, judged
from briskbert.spec.heads import EMBEDDER, REGRESSOR, TAGGER

_LONGEST_PROMPT = 2000
Record = Annotated[dict[str, Any], Meta(description="A row of a table, such as one with `id` and `text`.")]


class AnswerRequest(Struct, forbid_unknown_fields=True):
    """A list in `inputs` holds texts, pairs of texts, questions with their contexts, or records."""

    inputs: str | Record | list[str | Pair | Record]
    model: ModelName = None
    top: Count | None = None
    prompt: Annotated[str, Meta(max_length=_LONGEST_PROMPT)] | None = None
    prompt_name: str | None = None
    candidate_labels: str | list[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None


async def _requests(call: Call, inputs: list[Any], reader: Processor) -> list[Request]:
    call.limits.check_count(len(inputs))
    fields = {frozenset(each.keys() - {"id"}) for each in inputs if isinstance(each, dict)}
    if not fields:
        return call.requests(inputs, may_be_empty=True) if inputs else []
    if len(fields) > 1:  # They are read as one table, where one record's fields would change another's answer.
        raise Refusal(422, "The records have different fields. Give each the same ones, such as `id` and `text`.")
    requests = await asyncio.to_thread(requests_of, inputs, reader)
    call.limits.check_count(len(requests))
    return [replace(request, row={}, table=None) for request in requests]


async def _usual_answers(call: Call, served: Served, body: AnswerRequest, requests: list[Request]) -> list[Answer]:
    is_embedder, lists_nothing = served.head == EMBEDDER, served.head in (TAGGER, EMBEDDER, REGRESSOR)
    call.ignore(body, "hypothesis_template", "multi_label", *["top"] * lists_nothing)
    call.ignore(body, *["prompt", "prompt_name"] * (not is_embedder))
    overrides = for_vectors(served, body.prompt_name, body.prompt) if is_embedder else Overrides(body.top)
    (answers,) = await call.run([(requests, overrides)])
    if answers and all(ERROR in each for each in answers):
        served.check_texts(requests[0])
    return answers


async def answer(call: Call, body: AnswerRequest) -> list[dict[str, Any]]:
    """For each input, the object that `briskbert predict` prints. One that cannot be answered gets an `error`."""
    served = call.choose(Ability.ANSWER if body.candidate_labels is None else Ability.ZERO_SHOT, body.model)
    model, zero_shot = served.model, None
    if body.candidate_labels is not None:
        zero_shot = model.zero_shot(Candidates.of(body.candidate_labels, body.hypothesis_template, body.multi_label))
        call.ignore(body, "prompt", "prompt_name")
    requests = await _requests(call, listed(body.inputs), model.reader(zero_shot))
    filled = [request for request in requests if not request.is_empty]
    if zero_shot:
        answers = await judged(call, filled, zero_shot, body.top, Cutting())
    else:
        answers = await _usual_answers(call, served, body, filled)
    if answers and all(ERROR in each for each in answers):  # The model then does not suit the input.
        raise Refusal(422, answers[0][ERROR])
    rows, answers = AnswerRows(), with_empty_answers(requests, answers, (zero_shot or model.processor).fields)
    return [line for pair in zip(requests, answers, strict=True) for line in rows.printed(*pair)]


ROUTES = (Route("/answer", answer),)
