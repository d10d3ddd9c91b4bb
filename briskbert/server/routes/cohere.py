"""Reranking in Cohere's protocol, whose first version is also Jina's."""

import uuid
from typing import Any

from msgspec import Struct

from briskbert.serve.processors.base import TRUNCATED
from briskbert.server.call import Call
from briskbert.server.models import Ability
from briskbert.server.refusal import Refusal
from briskbert.server.routes.route import Count, ModelName, Route
from briskbert.server.routes.shared import Cutting, ranked


class RerankRequest(Struct):
    """A document that is an object is read by its `rank_fields`, or else by its `text`."""

    query: str
    documents: list[str | dict[str, Any]]
    model: ModelName = None
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None


class Result(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None
    truncated: bool = False


class Notes(Struct):
    warnings: list[str]


class TokenCount(Struct):
    total_tokens: int


class Reranked(Struct):
    id: str
    results: list[Result]
    model: str
    usage: TokenCount
    meta: Notes


def _text_of(row: int, document: str | dict[str, Any], fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    if missing := [name for name in fields if not isinstance(document.get(name), str)]:
        raise Refusal(422, f"Document {row} has no text under {missing[0][:100]!r}. Name its fields in `rank_fields`.")
    return "\n".join(document[name] for name in fields)


async def rerank(call: Call, body: RerankRequest) -> Reranked:
    """The documents in order of relevance, as Cohere and Jina give them."""
    served, fields = call.choose(Ability.RANK, body.model), list(dict.fromkeys(body.rank_fields or ["text"]))
    call.limits.check_count(len(body.documents))
    texts = [_text_of(row, document, fields) for row, document in enumerate(body.documents)]
    results = []
    for each in (await ranked(call, body.query, texts, "sigmoid", Cutting()))[: body.top_n]:
        document = body.documents[each["index"]]
        shown = {"text": document} if isinstance(document, str) else document
        results.append(
            Result(each["index"], each["score"], shown if body.return_documents else None, TRUNCATED in each)
        )
    warnings = [f"`{name}` has no effect here." for name in call.ignored]
    warnings += [f"{call.truncated:,} texts were not read to their end."] * bool(call.truncated)
    return Reranked(str(uuid.uuid4()), results, served.name, TokenCount(call.tokens), Notes(warnings))


ROUTES = Route("/v1/rerank", rerank), Route("/v2/rerank", rerank)
