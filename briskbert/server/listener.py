"""The socket and its connections, on uvicorn."""

import asyncio
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from briskbert.base.errors import InputError
from briskbert.base.process import handling_signals
from briskbert.server.app import App

# This is longer than the 60 seconds for which common proxies keep a connection, so they never reuse one as it closes.
PATIENCE_SECONDS = 75
HEAD_BYTES = 2**16
_FILES, _BACKLOG = 2**14, 2048


class _Connection(HttpToolsProtocol):
    """uvicorn would wait for ever for a request's end or for a client to read, and takes headers of any size.

    Here a client has `PATIENCE_SECONDS` to send a whole request, and as long to take a whole answer.
    """

    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # None while a body arrives

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait_for_client()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._stop_waiting()
        self._wait_for_client()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_started:
            self._stop_waiting()
        super().on_message_complete()

    def pause_writing(self) -> None:
        if self._deadline is None:
            self._wait_for_client()
        super().pause_writing()

    def on_response_complete(self) -> None:
        self._stop_waiting()
        if not self.pipeline:
            self._wait_for_client()
        super().on_response_complete()

    def _wait_for_client(self) -> None:
        self._deadline = self.loop.call_later(PATIENCE_SECONDS, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None


def bound_socket(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client or a probe is turned away until the models are ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {host}, port {port} ({reason}). Choose another --port or --host.") from None
    return bound


def listen(bound: socket.socket) -> str:
    """Gives the server's URL."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most_files[0] < _FILES:  # The usual 1,024 are fewer than the requests that may be open.
        with suppress(ValueError, OSError):
            allowed = _FILES if most_files[1] < 0 else min(_FILES, most_files[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, most_files[1]))
    host, port = bound.getsockname()[:2]
    try:
        bound.listen(_BACKLOG)
    except OSError as error:  # Another process has taken the port while the models were opened.
        raise InputError(f"Cannot listen on {host}, port {port} ({error.strerror}). Choose another --port.") from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: App, listening: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, after which the open requests are finished."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        loop="uvloop",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,  # A path or a query may hold a client's text.
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=PATIENCE_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, which would make a clean end look like a kill.
    with handling_signals([signal.SIGTERM, signal.SIGINT], lambda _: setattr(server, "should_exit", True)):
        on_ready()
        server.run([listening])
