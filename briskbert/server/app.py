"""The ASGI application: it checks who asks, finds the route, reads the body, and writes the answer or the refusal."""

import asyncio
import logging
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from briskbert.base.errors import InputError, RunError, did_you_mean
from briskbert.server import metrics
from briskbert.server.access import Access
from briskbert.server.call import Call
from briskbert.server.limits import Limits, Load, Ticket
from briskbert.server.models import Models
from briskbert.server.refusal import Refusal
from briskbert.server.routes import ROUTES
from briskbert.server.routes.route import Content, Route, usual_error
from briskbert.server.scheduler import Scheduler

log = logging.getLogger(__name__)

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_CHUNK_BYTES = 2**16
_PLAIN_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)  # Only such a field's name is repeated in a header.
_MOST_IGNORED = 20
_JSON = {"content-type": "application/json"}
_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


class _Gone(Exception):
    """The client has closed its connection."""


class App:
    def __init__(self, models: Models, scheduler: Scheduler, limits: Limits, access: Access) -> None:
        self._models, self._scheduler, self._access, self._load = models, scheduler, access, Load(limits)
        self._routes: dict[str, dict[str, Route]] = {}
        for route in ROUTES:
            self._routes.setdefault(route.path, {})[route.method] = route

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        ticket = Ticket(self._load)
        try:
            status, answer = await self._respond(scope, receive, ticket)
            await _send(send, status, answer)
        except _Gone:
            metrics.FAILURES.labels("Gone").inc()
        finally:
            ticket.close()

    async def _respond(self, scope: Message, receive: Receive, ticket: Ticket) -> tuple[int, Content]:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        path, name = self._split(scope["path"])
        route, cors = self._routes.get(path, {}).get(method), dict[str, str]()
        if route and route.body_type:
            metrics.REQUESTS.inc()
        try:
            self._access.check_host(headers)
            cors = self._access.cors_headers(headers)
            if method == "OPTIONS" and cors:
                return 200, Content(b"", cors)
            if route is None or route.needs_key or name is not None:
                self._access.check_key(headers)
            of_path = None if name is None else self._models.named(name)
            if route is None:
                raise self._no_route(path)
            call = Call(self._models, self._scheduler, self._load.limits, ticket, of_path)
            status, answer = 200, await self._answer(route, call, headers, receive)
        except _Gone:
            raise
        except Exception as error:
            refusal = _as_refusal(error)
            metrics.FAILURES.labels(refusal.kind).inc()
            body = _encode((route.error if route else usual_error)(refusal))
            status, answer = refusal.status, Content(body, _JSON | refusal.headers)
        log.debug(f"{route.method if route else 'No route'} {route.path if route else ''} {status}")
        return status, Content(answer.body, answer.headers | cors)

    def _split(self, path: str) -> tuple[str, str | None]:
        """Gives the route's path, and the name of any model that stands before it. A name may have slashes."""
        path = path.rstrip("/") or "/"
        if path.startswith("/v1/models/"):
            return "/v1/models/{name}", path.removeprefix("/v1/models/")
        if not path.startswith("/models/"):
            return path, None
        rest = path.removeprefix("/models/")
        if self._models.find(rest):
            return "/", rest
        endings = [known for known in self._routes if rest.endswith(known)]
        ending = max(
            endings, key=lambda known: (bool(self._models.find(rest.removesuffix(known))), len(known)), default=""
        )
        return ending or "/", rest.removesuffix(ending)

    def _no_route(self, path: str) -> Refusal:
        if methods := ", ".join(self._routes.get(path, ())):
            return Refusal(405, f"This route takes {methods}.", {"allow": methods})
        return Refusal(
            404, f"There is no such route.{did_you_mean(path[:100], self._routes)} /openapi.json lists them."
        )

    async def _answer(self, route: Route, call: Call, headers: dict[str, str], receive: Receive) -> Content:
        if not route.body_type:
            answer = await route.handler(call)
            return answer if isinstance(answer, Content) else Content(_encode(answer), _JSON)
        call.ticket.check_room(int(headers.get("content-length", 0)))
        body, unknown = route.read(await _read_body(receive, call.ticket))
        call.ticket.open()
        call.ignored += [name if _PLAIN_NAME.fullmatch(name) else "?" for name in unknown[:_MOST_IGNORED]]
        started = time.perf_counter()
        written = _encode(await _unless_gone(route.handler(call, body), receive))
        assert call.served
        call.served.metrics.count_request(time.perf_counter() - started, call.tokens)
        notes = {"x-compute-tokens": call.tokens, "x-truncated": call.truncated, "x-ignored": ", ".join(call.ignored)}
        return Content(written, _JSON | {name: str(value) for name, value in notes.items() if value})


async def _read_body(receive: Receive, ticket: Ticket) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _Gone
        ticket.add_bytes(len(message["body"]))
        body += message["body"]
        if not message["more_body"]:
            return bytes(body)


async def _unless_gone(work: Awaitable[Any], receive: Receive) -> Any:
    """After the body, the only message that can come is that the client has left. The work is then cancelled."""
    task = asyncio.current_task()
    assert task

    async def watch() -> None:
        await receive()
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if not watcher.done():
            raise
        task.uncancel()
        raise _Gone from None
    finally:
        watcher.cancel()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(422, str(error))
    if isinstance(error, RunError):
        log.error(str(error))
    else:  # Its message is left out, as it might quote a client's text.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error(f"A request failed with {type(error).__name__}. Please report this.\n{frames}")
    return Refusal(500, "The model could not answer. The server's log says why.")


async def _send(send: Send, status: int, answer: Content) -> None:
    """In chunks, each of which waits for a slow client. The request so counts as open while we hold its answer."""
    fields = answer.headers | {"content-length": str(len(answer.body)), "x-content-type-options": "nosniff"}
    headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for start in range(0, len(answer.body) or 1, _CHUNK_BYTES):
        end = start + _CHUNK_BYTES
        await send({"type": "http.response.body", "body": answer.body[start:end], "more_body": end < len(answer.body)})
