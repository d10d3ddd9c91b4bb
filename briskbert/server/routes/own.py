"""briskbert's own route, which every model has."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from briskbert.serve.encoded import Overrides
from briskbert.serve.output.answer_rows import AnswerRows
from briskbert.serve.processors.base import ERROR
from briskbert.serve.python_inputs import requests_of
from briskbert.server.call import Call
from briskbert.server.models import Ability
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import Count, ModelName, Pair, Route, listed
from briskbert.server.routes.shared import for_vectors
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


async def answer(call: Call, body: AnswerRequest) -> list[dict[str, Any]]:
    """For each input, the object that `briskbert predict` prints. One that cannot be answered gets an `error`."""
    served, inputs = call.choose(Ability.ANSWER, body.model), listed(body.inputs)
    model, is_embedder = served.model, served.head == EMBEDDER
    call.ignore(
        body, *["top"] * (served.head in (TAGGER, EMBEDDER, REGRESSOR)), *["prompt", "prompt_name"] * (not is_embedder)
    )
    overrides = for_vectors(served, body.prompt_name, body.prompt) if is_embedder else Overrides(body.top)
    call.limits.check_count(len(inputs))
    if fields := {frozenset(each.keys() - {"id"}) for each in inputs if isinstance(each, dict)}:
        if len(fields) > 1:  # They are read as one table, where one record's fields would change another's answer.
            raise Refusal(422, "The records have different fields. Give each the same ones, such as `id` and `text`.")
        requests = await asyncio.to_thread(requests_of, inputs, model.processor)
        call.limits.check_count(len(requests))
        requests = [replace(request, row={}, table=None) for request in requests]
    else:
        requests = call.requests(inputs, may_be_empty=True) if inputs else []
    filled = [request for request in requests if not request.is_empty]
    (answers,) = await call.run([(filled, overrides)])
    if answers and all(ERROR in each for each in answers):  # The model then does not suit the input.
        served.check_texts(filled[0])
        raise Refusal(422, answers[0][ERROR])
    rows, answered = AnswerRows(), zip(requests, model.with_empty_answers(requests, answers), strict=True)
    return [line for pair in answered for line in rows.printed(*pair)]


ROUTES = (Route("/answer", answer),)
