"""What several protocols ask under different names: vectors, a score for each label, and a ranking."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from msgspec import Struct

from briskbert.base.errors import some_of
from briskbert.data.examples import Array
from briskbert.data.retrieval.exact_search import unit
from briskbert.serve.encoded import Overrides
from briskbert.serve.processors.base import TRUNCATED, Answer, sigmoid, softmax
from briskbert.serve.processors.labels import ClassProcessor
from briskbert.serve.processors.vectors import VectorProcessor
from briskbert.serve.ranking import ByVectors
from briskbert.serve.requests import Request
from briskbert.serve.zero_shot import ZeroShot
from briskbert.server.call import Call
from briskbert.server.models import Served
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import ModelName
from briskbert.spec.heads import CLASSIFIER, REGRESSOR

_BYTES_PER_SCORE = 24
TOKEN_IDS = (
    "Send texts, and no token ids, as those of another tokenizer would give meaningless answers. In LangChain's "
    "OpenAIEmbeddings, set check_embedding_ctx_length=False."
)


class Cutting(Struct, kw_only=True):
    """With `truncate` false, a text that would be cut is refused."""

    model: ModelName = None
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def overrides(self, others: Overrides) -> Overrides:
        if self.truncation_direction is None:
            return others
        cuts_left = self.truncation_direction.lower() == "left"
        return replace(others, cuts_left=cuts_left).reading("cut")


class LabelScore(Struct, omit_defaults=True):
    label: str
    score: float
    truncated: bool = False
    unsure: bool = False


def prompt_of(served: Served, text: str | None, name: str | None) -> str:
    processor = served.model.processor
    assert isinstance(processor, VectorProcessor)
    if name is not None and name not in (names := list(dict(processor.embedding.prompts))):
        advice = f"Choose one of {some_of(names)}" if names else "It has none, so put the prompt before each text"
        raise Refusal(422, f"{served.name} has no prompt called {name[:100]!r}. {advice}.")
    return processor.prompt(text, name)


def for_vectors(served: Served, prompt_name: str | None = None, prompt: str | None = None) -> Overrides:
    if prompt_name is None and prompt is None:
        return Overrides(raw=True)
    return Overrides.for_vectors(prompt_of(served, prompt, prompt_name))


async def vectors_of(
    call: Call,
    texts: Sequence[str],
    dimensions: int | None,
    normalize: bool = False,
    prompt_name: str | None = None,
    cutting: Cutting = Cutting(),  # noqa: B008 (nothing changes it)
) -> list[Answer]:
    """The model's own vectors, unless they are shortened or lack the unit length that is asked for."""
    assert call.served
    model = call.served.model
    width, is_unit = model.embedding_width(), model.spec.embedding.unit_length
    if (dimensions or width) > width:
        raise Refusal(422, f"`dimensions` is over the {width} of {call.served.name}. Ask for fewer, or leave it out.")
    overrides = cutting.overrides(for_vectors(call.served, prompt_name).reading("cut"))
    answers = await call.answers(call.requests(texts), overrides, cutting.truncate)
    if (dimensions or width) < width or (normalize and not is_unit):
        for answer in answers:
            shortened = answer["embedding"][:dimensions]
            answer["embedding"] = unit(shortened) if normalize or is_unit else shortened
    return answers


async def similarities_to(
    call: Call, source: str, others: Sequence[str], prompt_name: str | None, cutting: Cutting
) -> list[float]:
    """Both sides have the same prompt, unlike a query and its passages."""
    assert call.served
    overrides = cutting.overrides(for_vectors(call.served, prompt_name).reading("cut"))
    questions = (call.requests([source]), overrides), (call.requests(others), overrides)
    ranking = ByVectors(*questions, call.served.model.spec.embedding.similarity)
    return [each["score"] for each in ranking.scored(await call.answers_to(ranking.questions, cutting.truncate))]


async def label_scores(
    call: Call, inputs: Sequence[str | Sequence[str]], function: str | None, top: int | None, cutting: Cutting
) -> list[list[LabelScore]]:
    """The best first. Without a `function`, the scores are the probabilities or the values that `predict` gives."""
    assert call.served
    served, labels, processor = call.served, call.served.model.spec.labels, call.served.model.processor
    answers = await call.answers(call.requests(inputs), cutting.overrides(Overrides(raw=True)), cutting.truncate)
    is_plain = served.head == REGRESSOR and served.model.options.fine_tuning.value_activation == "identity"
    function = function or ("softmax" if served.head == CLASSIFIER else "none" if is_plain else "sigmoid")

    def scores(logits: Array) -> Array:
        logits = logits.astype(np.float64) if served.head == REGRESSOR else logits
        return softmax(logits) if function == "softmax" else sigmoid(logits) if function == "sigmoid" else logits

    def best(answer: Answer) -> list[LabelScore]:
        row = scores(answer["logits"])
        order = np.argsort(-row, kind="stable")[:top]
        named = zip(order.tolist(), row[order].tolist(), strict=True)
        is_unsure = isinstance(processor, ClassProcessor) and processor.is_unsure(answer["logits"])
        return [LabelScore(labels[index], score, TRUNCATED in answer, is_unsure) for index, score in named]

    return [best(answer) for answer in answers]


async def ranked(call: Call, query: str, passages: Sequence[str], scale: str, cutting: Cutting) -> list[Answer]:
    """The best first."""
    assert call.served
    call.check_count(passages)
    if not query.strip():
        raise Refusal(400, "The query is empty. Give a text.")
    ranking = call.served.model.ranking(query, passages)
    questions = [(requests, cutting.overrides(overrides)) for requests, overrides in ranking.questions]
    return ranking.ranked(await call.answers_to(questions, cutting.truncate), scale)


async def judged(
    call: Call, requests: Sequence[Request], zero_shot: ZeroShot, top: int | None, cutting: Cutting
) -> list[Answer]:
    """Each text among the candidate labels."""
    assert call.served
    if call.served.head == CLASSIFIER:
        call.limits.check_count(len(requests) * len(zero_shot.candidates.labels), "pairs of a text and a label")
    size = len(requests) * sum(len(label) + _BYTES_PER_SCORE for label in zero_shot.candidates.labels)
    call.limits.check_answer(size, "Send fewer texts or labels")
    questions = [(asked, cutting.overrides(overrides)) for asked, overrides in zero_shot.questions(requests)]
    return zero_shot.answers(requests, await call.answers_to(questions, cutting.truncate), top)
