"""What `huggingface_hub.InferenceClient` posts to a model's URL. It names no task, so the model's head decides."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from briskbert.base.errors import some_of
from briskbert.serve.encoded import Overrides
from briskbert.serve.processors.base import ERROR, TRUNCATED, Answer, marked
from briskbert.serve.zero_shot import Candidates
from briskbert.server.call import MOST_CANDIDATES, Call
from briskbert.server.models import Ability, Served
from briskbert.server.refusal import Refusal
from briskbert.server.routes import tei
from briskbert.server.routes.route import Count, Pair, Route, listed
from briskbert.server.routes.shared import Cutting, LabelScore, judged, label_scores, similarities_to

_SHORTEST_WINDOW = 32
_ZERO_SHOT = "zero-shot-classification"


class Named(Struct, forbid_unknown_fields=True):
    """A question and its context, a text and its pair, or a sentence and those to compare it with."""

    question: str | None = None
    context: str | None = None
    text: str | None = None
    text_pair: str | None = None
    source_sentence: str | None = None
    sentences: list[str] | None = None


class Parameters(Struct, forbid_unknown_fields=True):
    top_k: Count | None = None
    truncation: bool | None = None
    padding: bool | None = None
    candidate_labels: str | list[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    ignore_labels: list[str] | None = None
    stride: int | None = None
    targets: Annotated[list[str], Meta(max_length=MOST_CANDIDATES)] | None = None
    align_to_words: bool | None = None
    doc_stride: int | None = None
    handle_impossible_answer: bool | None = None
    max_answer_len: Count | None = None
    max_question_len: Count | None = None
    max_seq_len: Annotated[int, Meta(ge=_SHORTEST_WINDOW)] | None = None


class HubRequest(Cutting):
    inputs: str | Named | list[str | Pair | Named]
    parameters: Parameters | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Count | None = None


def _texts(each: str | list[str] | Named) -> list[str]:
    if not isinstance(each, Named):
        return listed(each)
    given = [name for name in each.__struct_fields__ if getattr(each, name) is not None]
    if given not in (["question", "context"], ["text", "text_pair"], ["text"]):
        raise Refusal(422, "An object in `inputs` needs `question` and `context`, or `text` and perhaps `text_pair`.")
    return [getattr(each, name) for name in given]


def _inputs(body: HubRequest) -> list[list[str]]:
    return [_texts(each) for each in listed(body.inputs)]


def _one_or_all(body: HubRequest, answers: list[Any]) -> Any:
    return answers if isinstance(body.inputs, list) else answers[0]


async def _vectors(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    inputs = body.inputs
    if isinstance(inputs, Named) and inputs.source_sentence is not None and inputs.sentences is not None:
        call.ignore(body, "normalize", "dimensions")
        return await similarities_to(call, inputs.source_sentence, inputs.sentences, body.prompt_name, body)
    if not all(isinstance(each, str) for each in listed(inputs)):
        raise Refusal(
            422, f"{served.name} embeds texts. Send a text, a list of them, or `source_sentence` and `sentences`."
        )
    return await tei.embed(call, msgspec.convert(body, tei.EmbedRequest, from_attributes=True))


async def _classes(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    """A list for each input even if there is one, as the client takes the first."""
    return await label_scores(call, _inputs(body), asked.function_to_apply, asked.top_k, body)


async def _candidates(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    candidates = Candidates.of(asked.candidate_labels or (), asked.hypothesis_template, asked.multi_label)
    found = []
    for answer in await judged(
        call, call.requests(_inputs(body)), served.model.zero_shot(candidates), asked.top_k, body
    ):
        if ERROR in answer:
            raise Refusal(422, answer[ERROR])
        scores = answer["probabilities" if candidates.multi_label else "labels"]
        found.append([LabelScore(label, score, TRUNCATED in answer) for label, score in scores.items()])
    return _one_or_all(body, found)


async def _entities(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    left_out, names = set(asked.ignore_labels or ()), {"label": "entity_group", "text": "word", "probability": "score"}
    types = {re.sub("^[BIESLU][-_]", "", label) for label in served.model.spec.labels} | {"O"}
    if unknown := sorted(left_out - types):
        raise Refusal(422, f"`ignore_labels` has {unknown[0][:100]!r}, but the types are {some_of(sorted(types), 20)}.")
    found = [
        [
            {names.get(key, key): value for key, value in each.items()}
            for each in answer["entities"]
            if each["label"] not in left_out
        ]
        for answer in await call.answers(call.requests(_inputs(body)), Overrides())
    ]
    return _one_or_all(body, found)


async def _spans(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    longest = served.model.spec.max_positional_length
    if (asked.max_seq_len or 0) > longest:
        raise Refusal(422, f"`max_seq_len` is over the {longest} positions of {served.name}. Leave it out.")
    lengths = {"max_answer_length": asked.max_answer_len, "max_query_length": asked.max_question_len}
    options: dict[str, Any] = {key: min(length, longest) for key, length in lengths.items() if length}
    if asked.handle_impossible_answer is not None:
        threshold = served.model.options.fine_tuning.null_threshold or 0.0
        options["null_threshold"] = threshold if asked.handle_impossible_answer else None
    overrides = Overrides(asked.top_k, sequence_length=asked.max_seq_len, options=tuple(options.items()))

    def span(text: str, found: Answer, answer: Answer) -> Answer:
        start = found["start"] or 0  # The client's way to give no answer is an empty one at the start.
        shown = {"answer": text, "score": found["probability"], "start": start, "end": start + len(text)}
        return marked(shown, TRUNCATED in answer)

    found = [
        [span(each["text"], each, answer) for each in answer["n_best"]]
        if "n_best" in answer
        else span(answer["answer"], answer, answer)
        for answer in await call.answers(call.requests(_inputs(body)), overrides, body.truncate)
    ]
    return _one_or_all(body, found)


def _target(served: Served, word: str, follows_space: bool) -> int:
    """RoBERTa has two tokens for a word: one with the space before it, and one without."""
    tokenizer = served.tokenizer
    ids = tokenizer.encode([" " * follows_space + word[:1000].strip()])[0]
    ids = [tokenizer.ids[word]] if len(ids) != 1 and word in tokenizer.ids else ids
    if len(ids) != 1 or ids[0] == tokenizer.unk or ids[0] >= served.model.spec.vocab_length:
        raise Refusal(422, f"The target {word[:100]!r} is not one token of {served.name}, so it cannot fill a mask.")
    return ids[0]


async def _masks(call: Call, served: Served, body: HubRequest, asked: Parameters) -> Any:
    """A text with several masks gets a list for each, in which the others are left as they are."""
    tokenizer, requests = served.tokenizer, call.requests(_inputs(body))
    follows_space = f" {tokenizer.mask_token}" in requests[0].texts[0]
    targets = tuple(dict.fromkeys(_target(served, word, follows_space) for word in asked.targets or ()))
    mask, top = tokenizer.mask_token, asked.top_k or served.model.processor.usual_top
    # Each candidate repeats its whole text.
    size = top * sum(len(text) * text.count(mask) for each in requests for text in each.texts)
    call.limits.check_answer(size, "Send fewer masks, or ask /answer")
    found = []
    for request, answer in zip(requests, await call.answers(requests, Overrides(top, True, targets)), strict=True):
        between, lists = "\t".join(request.texts).split(mask), []
        for place, candidates in enumerate(answer["masks"], 1):
            before, after = mask.join(between[:place]), mask.join(between[place:])
            words = ((token, tokenizer.text_of(token), score) for token, score in candidates.items())
            lists.append(
                [
                    {"sequence": before + word.strip() + after, "score": score, "token": token, "token_str": word}
                    for token, word, score in words
                ]
            )
        found.append(lists if len(lists) > 1 else lists[0])
    return _one_or_all(body, found)


_CUTTING = "truncate", "truncation", "truncation_direction"
_OF_SPANS = "top_k", "handle_impossible_answer", "max_answer_len", "max_question_len", "max_seq_len", *_CUTTING[:2]
# For each of the hub's tasks: its handler, and the fields and parameters that have an effect.
_TASKS: dict[str, tuple[Callable[[Call, Served, HubRequest, Parameters], Awaitable[Any]], tuple[str, ...]]] = {
    "sentence-similarity": (_vectors, ("normalize", "prompt_name", "dimensions", *_CUTTING)),
    "text-classification": (_classes, ("top_k", "function_to_apply", *_CUTTING)),
    "token-classification": (_entities, ("ignore_labels",)),
    "question-answering": (_spans, _OF_SPANS),
    "fill-mask": (_masks, ("top_k", "targets")),
    _ZERO_SHOT: (_candidates, ("candidate_labels", "hypothesis_template", "multi_label", "top_k", *_CUTTING)),
}


async def infer(call: Call, body: HubRequest) -> Any:
    """Vectors, classes, entities, answers or masked words, in the shapes of Hugging Face's inference API."""
    asked = body.parameters or Parameters()
    has_candidates = asked.candidate_labels is not None
    served = call.choose(Ability.ZERO_SHOT if has_candidates else Ability.ANSWER, body.model)
    call.limits.check_count(len(listed(body.inputs)))
    handler, used = _TASKS[_ZERO_SHOT if has_candidates else served.head.pipeline_tag]
    for part in body, asked:
        call.ignore(
            part, *(name for name in part.__struct_fields__ if name not in (*used, "model", "inputs", "parameters"))
        )
    body.truncate = asked.truncation if body.truncate is None else body.truncate
    return await handler(call, served, body, asked)


_ADVICE = {"aggregation_strategy": "Entities come whole here. Leave it out, or choose `simple`."}
ROUTES = (Route("/", infer, advice=_ADVICE),)
