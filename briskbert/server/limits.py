"""How much one request may ask, and how much the server takes on at once. Together they bound its memory."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from briskbert.serve.requests import Request
from briskbert.server import metrics
from briskbert.server.refusal import Refusal

CHARACTERS_PER_PLACE = 1000  # A longer text takes several places in the queue.
SMALL_PLACES = 8  # A request of so few places is taken even if large ones have filled the queue.
SMALL_BODY_BYTES = 2**16  # The same goes for a body of this size, while large ones arrive.
BODIES_AT_ONCE = 4  # of the largest size
_LONGEST_RETRY_SECONDS = 30


@dataclass(frozen=True)
class Limits:
    """Each has the name of its flag. OpenAI's protocol allows 2,048 texts, and LangChain sends 1,000."""

    max_body_bytes: int = 2**24
    max_texts: int = 4096
    max_text_characters: int = 2**18
    max_requests: int = 1024
    max_queue: int = 16384

    def check_body(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise Refusal(
                413,
                f"The body is over the limit of {self.max_body_bytes:,} bytes (--max-body-bytes). Send fewer texts.",
            )

    def check_count(self, count: int, what: str = "texts") -> None:
        if count > self.max_texts:
            raise Refusal(
                422, f"There are {count:,} {what}, over the limit of {self.max_texts:,} (--max-texts). Send fewer."
            )

    def check_answer(self, size: int, remedy: str) -> None:
        if size > self.max_body_bytes:
            raise Refusal(422, f"The answer would be larger than a body may be. {remedy}.")

    def places_of(self, requests: Sequence[Request]) -> int:
        """In the queue. It refuses texts that are too long."""
        places = characters = 0
        for request in requests:
            lengths = [len(text) for text in request.texts]
            if max(lengths) > self.max_text_characters:
                raise Refusal(
                    422,
                    f"{request.name} has {max(lengths):,} characters, over the limit of {self.max_text_characters:,} "
                    "(--max-text-characters). Split it.",
                )
            places += 1 + sum(lengths) // CHARACTERS_PER_PLACE
            characters += sum(lengths)
        if characters > self.max_body_bytes:  # The body has a query once, but the model reads it with each passage.
            raise Refusal(
                422,
                f"The pairs come to {characters:,} characters, over the limit of {self.max_body_bytes:,} "
                "(--max-body-bytes). Send fewer passages or a shorter query.",
            )
        return places


class Load:
    """What the open requests hold. Only the event loop's thread touches it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.opened: dict[Ticket, float] = {}  # when each request was taken on, the oldest first
        self.body_bytes = self.places = 0
        metrics.QUEUE_SIZE.set_function(lambda: self.places)

    def overloaded(self, full: str) -> Refusal:
        """The longer the oldest request has taken, the longer it will be until there is room."""
        age = time.monotonic() - next(iter(self.opened.values()), math.inf)
        seconds = math.ceil(min(max(age / 2, 1), _LONGEST_RETRY_SECONDS))
        return Refusal(429, f"The server is busy: {full}. Try again soon.", {"retry-after": str(seconds)})


class Ticket:
    """One request's share of the load, from its first byte until the client has taken its answer."""

    def __init__(self, load: Load) -> None:
        self._load, self._limits = load, load.limits
        self._bytes = self._places = 0

    def check_room(self, declared_bytes: int) -> None:
        """Before the body is read, so that a refusal costs little."""
        self._limits.check_body(declared_bytes)
        self._check_bodies(declared_bytes, declared_bytes)
        self._check_requests()

    def add_bytes(self, count: int) -> None:
        """They count as they arrive, so a client that only promises a large body holds nothing."""
        self._limits.check_body(self._bytes + count)
        self._check_bodies(self._bytes + count, count)
        self._bytes += count
        self._load.body_bytes += count

    def open(self) -> None:
        """Once the body is whole."""
        self._check_requests()
        self._load.opened[self] = time.monotonic()

    def add_places(self, count: int) -> None:
        """A request that is larger than the whole queue is taken while the queue has no other large one."""
        load, most = self._load, self._limits.max_queue
        if count > SMALL_PLACES and load.places + count > most and any(each._is_large for each in load.opened):
            raise load.overloaded(f"its queue of {most:,} texts is full (--max-queue)")
        self._places += count
        load.places += count

    def close(self) -> None:
        self._load.opened.pop(self, None)
        self._load.body_bytes -= self._bytes
        self._load.places -= self._places

    @property
    def _is_large(self) -> bool:
        return self._places > SMALL_PLACES

    def _check_bodies(self, size: int, further: int) -> None:
        if size > SMALL_BODY_BYTES and self._load.body_bytes + further > BODIES_AT_ONCE * self._limits.max_body_bytes:
            raise self._load.overloaded("it holds too many large requests")

    def _check_requests(self) -> None:
        if len(self._load.opened) >= self._limits.max_requests:
            raise self._load.overloaded(f"it has {self._limits.max_requests:,} open requests (--max-requests)")
