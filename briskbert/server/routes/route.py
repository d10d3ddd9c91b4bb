"""What a route is, and how its body is read."""

import codecs
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from briskbert.server.refusal import Refusal

Count = Annotated[int, Meta(ge=1)]
Pair = Annotated[list[str], Meta(min_length=1, max_length=2, description="A text and perhaps a second one.")]
ModelName = Annotated[str | None, Meta(description="One of /v1/models. It may be left out if only one model fits.")]
# It stays an array until it is written, as a list of floats takes eight times the memory.
Vector = Annotated[Any, Meta(extra_json_schema={"type": "array", "items": {"type": "number"}})]

# A client that cuts a string in the middle of an emoji escapes half of it. As in a file, that half becomes U+FFFD.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Content(NamedTuple):
    """An answer that is no JSON."""

    body: bytes
    headers: dict[str, str]


class Error(Struct):
    """Clients look for the message under different names."""

    error: str
    error_type: str
    message: str
    detail: str


def usual_error(refusal: Refusal) -> Error:
    return Error(refusal.message, refusal.kind, refusal.message, refusal.message)


@dataclass(frozen=True)
class Route:
    """A handler takes a `Call`, and for POST the body too. Its docstring describes the route."""

    path: str
    handler: Callable[..., Awaitable[Any]]
    error: Callable[[Refusal], Any] = usual_error
    advice: Mapping[str, str] = field(default_factory=dict)  # for a body whose fault has these words
    needs_key: bool = True

    @cached_property
    def body_type(self) -> type[Struct] | None:
        return inspect.get_annotations(self.handler).get("body")

    @cached_property
    def method(self) -> str:
        return "POST" if self.body_type else "GET"

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(self.body_type)

    def read(self, body: bytes) -> tuple[Struct, list[str]]:
        """Also gives the names of the fields that this route does not know."""
        body = body.removeprefix(codecs.BOM_UTF8)
        if b"\\ud" in body or b"\\uD" in body:
            body = _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
        try:
            read, fields = self._decoder.decode(body), _FIELDS.decode(body)
        except msgspec.ValidationError as error:
            if advice := next((advice for words, advice in self.advice.items() if words in str(error)), None):
                raise Refusal(400, f"{str(error)[:300]}. {advice}") from None
            raise Refusal(422, f"{str(error)[:300]}. /openapi.json describes this route.") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refusal(
                400, f"The body is not JSON in UTF-8 ({error}). Send an object as /openapi.json shows."
            ) from None
        return read, [name for name in fields if name not in read.__struct_fields__ and fields[name] != _NULL]


_NULL = msgspec.Raw(b"null")


def listed(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]
