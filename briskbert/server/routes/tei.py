"""The protocol of Hugging Face's text-embeddings-inference."""

import asyncio
from typing import Annotated, Any

from msgspec import Meta, Struct

from briskbert.base.version import __version__
from briskbert.serve.processors.base import TRUNCATED
from briskbert.server.call import Call
from briskbert.server.models import Ability, Served
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import Count, ModelName, Pair, Route, Vector, listed
from briskbert.server.routes.shared import (
    TOKEN_IDS,
    Cutting,
    LabelScore,
    label_scores,
    prompt_of,
    ranked,
    similarities_to,
    vectors_of,
)
from briskbert.spec.heads import EMBEDDER

_CHARACTERS_PER_PLACE = 50  # The tokens of so many take about as much memory as a vector.


class EmbedRequest(Cutting):
    inputs: str | list[str]
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Count | None = None


async def embed(call: Call, body: EmbedRequest) -> list[Vector]:
    """A vector for each text. It has unit length, unless `normalize` is false and the model's own has not."""
    served = call.choose(Ability.EMBED, body.model)
    if body.normalize is False and served.model.spec.embedding.unit_length:
        call.ignore(body, "normalize")
    texts, normalize = listed(body.inputs), body.normalize is not False
    return [
        each["embedding"] for each in await vectors_of(call, texts, body.dimensions, normalize, body.prompt_name, body)
    ]


class Sentences(Struct):
    source_sentence: str
    sentences: list[str]


class SimilarityRequest(Cutting):
    inputs: Sentences
    prompt_name: str | None = None


async def similarity(call: Call, body: SimilarityRequest) -> list[float]:
    """How like the source each sentence is, by the model's own measure."""
    call.choose(Ability.EMBED, body.model)
    return await similarities_to(call, body.inputs.source_sentence, body.inputs.sentences, body.prompt_name, body)


class RankRequest(Cutting):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None


class Rank(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None
    truncated: bool = False


async def rank(call: Call, body: RankRequest) -> list[Rank]:
    """The texts in order of relevance. A cross-encoder's score is a probability, or with `raw_scores` its logit."""
    call.choose(Ability.RANK, body.model)
    return [
        Rank(each["index"], each["score"], body.texts[each["index"]] if body.return_text else None, TRUNCATED in each)
        for each in await ranked(call, body.query, body.texts, "identity" if body.raw_scores else "sigmoid", body)
    ]


class PredictRequest(Cutting):
    inputs: Annotated[
        str | list[str | Pair], Meta(description='`["a", "b"]` is one pair, and `[["a"], ["b"]]` two texts.')
    ]
    raw_scores: bool | None = None


async def predict(call: Call, body: PredictRequest) -> list[LabelScore | list[LabelScore]]:
    """Every label's score, the best first. A batch gets a list of those."""
    served, inputs = call.choose(Ability.CLASSIFY, body.model), listed(body.inputs)
    is_one = bool(inputs) and all(isinstance(each, str) for each in inputs)
    if is_one and len(inputs) > min(2, served.model.processor.texts_per_request or 2):
        raise Refusal(422, 'Here a list of texts is one pair. Send several texts as [["a"], ["b"]].')
    scores = await label_scores(call, [inputs] if is_one else inputs, "none" if body.raw_scores else None, None, body)
    return [*scores[0]] if is_one else [*scores]


class TokenizeRequest(Struct):
    inputs: str | list[str]
    model: ModelName = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None


class Token(Struct):
    """The offsets count characters of the text, after any prompt."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


def _tokens(served: Served, texts: list[str], framed: bool) -> list[list[Token]]:
    lowers = served.head == EMBEDDER and served.model.spec.embedding.lower_case
    backend = (served.tokenizer.in_lower_case if lowers else served.tokenizer).backend
    return [
        [
            Token(token, piece, True, None, None) if special else Token(token, text[start:stop], False, start, stop)
            for token, piece, special, (start, stop) in zip(
                each.ids, each.tokens, each.special_tokens_mask, each.offsets, strict=True
            )
        ]
        for text, each in zip(texts, backend.encode_batch(texts, add_special_tokens=framed), strict=True)
    ]


async def tokenize(call: Call, body: TokenizeRequest) -> list[list[Token]]:
    """Each text's tokens, none of them cut."""
    served = call.choose(Ability.ANSWER if body.prompt_name is None else Ability.EMBED, body.model)
    prompt = prompt_of(served, None, body.prompt_name) if served.head == EMBEDDER else ""
    texts = [prompt + request.texts[0] for request in call.requests(listed(body.inputs))]
    characters, most = sum(map(len, texts)), call.limits.max_text_characters
    if characters > most:
        raise Refusal(422, f"The texts have over {most:,} characters in all (--max-text-characters). Send fewer.")
    call.ticket.add_places(1 + characters // _CHARACTERS_PER_PLACE)
    return await asyncio.to_thread(_tokens, served, texts, body.add_special_tokens is not False)


def _model_type(served: Served) -> dict[str, Any]:
    spec = served.model.spec
    if served.head == EMBEDDER:
        return {"embedding": {"pooling": "+".join(spec.embedding.pooling)}}
    labels = {"id2label": dict(enumerate(spec.labels)), "label2id": {name: at for at, name in enumerate(spec.labels)}}
    if Ability.CLASSIFY in served.abilities:
        return {"reranker" if served.main_ability is Ability.RANK else "classifier": labels}
    return {served.head.pipeline_tag: labels if spec.labels else {}}


async def info(call: Call) -> dict[str, Any]:
    """The settings of the model that the path names, or else of the first, and the server's limits."""
    served, limits = call.of_path or call.models.all[0], call.limits
    device = served.model.session.description
    return {
        "model_id": served.name,
        "model_sha": served.model.digest,
        "model_dtype": {"FLOAT": "float32"}.get(device["dtype"], device["dtype"].lower()),
        "served_model_name": served.name,
        "model_type": _model_type(served),
        "max_concurrent_requests": limits.max_requests,
        "max_input_length": served.model.options.data.sequence_length,
        "max_batch_tokens": call.scheduler.most_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": limits.max_texts,
        "auto_truncate": True,
        "tokenization_workers": call.scheduler.workers,
        "version": __version__,
        "sha": None,
        "docker_label": None,
        "models": [each.name for each in call.models.all],
        "runs_with": device,
        "limits": vars(limits),
    }


_IDS = {"got `int` - at `$.inputs[": TOKEN_IDS, "got `array` - at `$.inputs[": TOKEN_IDS}
ROUTES = (
    Route("/embed", embed, advice=_IDS),
    Route("/similarity", similarity),
    Route("/rerank", rank, advice={"required field `texts`": "A body with `documents` goes to /v1/rerank."}),
    Route("/predict", predict),
    Route("/tokenize", tokenize),
    Route("/info", info),
)
