"""OpenAI's protocol for embeddings."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from briskbert.serve.processors.base import TRUNCATED
from briskbert.server.call import Call
from briskbert.server.models import Ability, Served
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import Count, ModelName, Route, listed
from briskbert.server.routes.shared import TOKEN_IDS, vectors_of


class EmbeddingsRequest(Struct):
    input: str | list[str]
    model: ModelName = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    user: str | None = None


class Embedding(Struct, omit_defaults=True):
    object: Literal["embedding"]
    index: int
    embedding: Annotated[Any, Meta(description="Numbers, or little-endian float32 in base64.")]
    truncated: bool = False


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Struct):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class ModelEntry(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    task: str
    abilities: list[str]
    texts: Annotated[int | None, Meta(description="How many texts an input has, if the model says.")]
    mask_token: str | None


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelEntry]


class Fault(Struct):
    message: str
    type: str
    param: None = None
    code: str | None = None


class OpenAiError(Struct):
    error: Fault


def error(refusal: Refusal) -> OpenAiError:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(refusal.status, "invalid_request_error")
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}.get(refusal.status)
    return OpenAiError(Fault(refusal.message, kind, code=code))


async def embeddings(call: Call, body: EmbeddingsRequest) -> Embeddings:
    """A vector for each text, as OpenAI gives them."""
    served = call.choose(Ability.EMBED, body.model)
    call.ignore(body, "user")
    data = []
    for index, answer in enumerate(await vectors_of(call, listed(body.input), body.dimensions)):
        vector = answer["embedding"]
        written = base64.b64encode(vector.astype("<f4")).decode() if body.encoding_format == "base64" else vector
        data.append(Embedding("embedding", index, written, TRUNCATED in answer))
    return Embeddings("list", data, served.name, Usage(call.tokens, call.tokens))


def _entry(served: Served) -> ModelEntry:
    model, abilities = served.model, sorted(ability.name.lower() for ability in served.abilities)
    mask = served.tokenizer.mask_token if model.spec.predicts_words else None
    task, texts = served.task.lower(), model.processor.texts_per_request
    return ModelEntry(served.name, "model", served.created, "briskbert", task, abilities, texts, mask)


async def models(call: Call) -> ModelList:
    """The models that are served."""
    return ModelList("list", [_entry(each) for each in ([call.of_path] if call.of_path else call.models.all)])


async def model(call: Call) -> ModelEntry:
    """One of the models."""
    return _entry(call.choose(Ability.ANSWER, None))


_ADVICE = {"at `$.input[": TOKEN_IDS}
ROUTES = (
    Route("/v1/embeddings", embeddings, error, _ADVICE),
    Route("/embeddings", embeddings, error, _ADVICE),
    Route("/v1/models", models, error),
    Route("/v1/models/{name}", model, error),
)
