"""The OpenAPI description, made from the routes' own types, so that it cannot differ from what they check."""

import inspect
from functools import cache
from typing import Any

import msgspec

from briskbert.base.version import __version__
from briskbert.server.models import Models
from briskbert.server.routes import ROUTES
from briskbert.server.routes.route import Content, Route

_ABOUT = (
    "Encoders behind the protocols of OpenAI, text-embeddings-inference, Cohere, Jina and Hugging Face. Each route "
    "also stands under /models/{name}, which chooses the model."
)
_HEADERS = {
    "x-compute-tokens": "How many tokens the model read.",
    "x-truncated": "How many texts were not read to their end, if any.",
    "x-ignored": "The fields of the request that had no effect, if any.",
}
_ERRORS = {
    "400": "The body is no JSON, has an empty text or token ids, or leaves open which model is meant.",
    "401": "The key is missing or wrong.",
    "403": "The Host or the Origin is not allowed.",
    "404": "There is no such model.",
    "413": "The body is too large.",
    "422": "The request does not fit its schema, a limit or the model.",
    "429": "The server is busy. Retry-After says for how many seconds to wait.",
}


def _returned(function: Any) -> Any:
    return inspect.get_annotations(function)["return"]


@cache
def describe(models: Models) -> dict[str, Any]:
    types = [kind for route in ROUTES for kind in (route.body_type, _returned(route.handler), _returned(route.error))]
    types = [None if kind is Content else kind for kind in types]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    name = {"name": "name", "in": "path", "required": True}
    name |= {"schema": {"type": "string", "enum": [served.name for served in models.all]}}
    paths: dict[str, dict[str, Any]] = {}
    for at, route in enumerate(ROUTES):
        operation = _operation(
            route, *({"application/json": {"schema": each}} for each in schemas[3 * at : 3 * at + 3])
        )
        named = operation | {"parameters": [name]}
        paths.setdefault(route.path, {})[route.method.lower()] = named if "{name}" in route.path else operation
        if route.body_type:
            paths[f"/models/{{name}}{route.path}".rstrip("/")] = {"post": named}
    return {
        "openapi": "3.1.0",
        "info": {"title": "briskbert", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, body: dict[str, Any], answer: dict[str, Any], error: dict[str, Any]) -> dict[str, Any]:
    success: dict[str, Any] = {"description": "The answer."}
    success["content"] = {"text/*": {}} if _returned(route.handler) is Content else answer
    errors = {status: {"description": meaning, "content": error} for status, meaning in _ERRORS.items()}
    operation: dict[str, Any] = {"summary": inspect.getdoc(route.handler), "responses": {"200": success} | errors}
    operation["security"] = [{"key": []}, {}] if route.needs_key else []  # A server may run without a key.
    if route.body_type:
        operation["requestBody"] = {"required": True, "content": body}
        success["headers"] = {
            name: {"description": text, "schema": {"type": "string"}} for name, text in _HEADERS.items()
        }
    return operation
