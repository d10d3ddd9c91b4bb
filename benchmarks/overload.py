"""More requests than a server can answer, sent at a fixed rate whatever it does, with slow and vanishing clients."""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

# How many clients in a hundred dawdle over their body or their answer, leave with it half sent, or leave unanswered.
_MANNERS = {"slow to send": 2, "slow to read": 2, "leaves early": 2, "leaves": 4, "usual": 90}
_DAWDLE_SECONDS, _PATIENCE_SECONDS = 2, 120
_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass
class Overload:
    port: int
    path: str
    statuses: Counter[object] = field(default_factory=Counter)  # of the clients that stayed. A fault goes by its name.
    health_seconds: list[float] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)  # once a second
    _idle: list[Stream] = field(default_factory=list)

    async def run(self, bodies: Sequence[bytes], rate: float, seconds: float, memory: Callable[[], float]) -> None:
        chooser, began, sent = random.Random(0), time.perf_counter(), 0
        async with asyncio.TaskGroup() as clients:
            clients.create_task(self._watch(seconds, memory))
            while (elapsed := time.perf_counter() - began) < seconds:
                for manner in chooser.choices(list(_MANNERS), list(_MANNERS.values()), k=int(rate * elapsed) - sent):
                    clients.create_task(self._client(chooser.choice(bodies), manner))
                    sent += 1
                await asyncio.sleep(0.005)
        for _, writer in self._idle:
            writer.close()

    async def _watch(self, seconds: float, memory: Callable[[], float]) -> None:
        for _ in range(int(seconds)):
            await asyncio.sleep(1)
            began = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
            assert await _status(reader) == 200
            writer.close()
            self.health_seconds.append(time.perf_counter() - began)
            self.megabytes.append(memory())

    async def _client(self, body: bytes, manner: str) -> None:
        head = f"POST {self.path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n".encode()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reader, writer = (
                    self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
                )
                first = len(body) // 2 if manner in ("slow to send", "leaves early") else len(body)
                writer.write(head + body[:first])
                if manner.startswith("leaves"):
                    await asyncio.sleep(0.05)
                    writer.transport.abort()
                    return
                if manner != "usual":
                    writer.transport.pause_reading()  # type: ignore[attr-defined]
                    await asyncio.sleep(_DAWDLE_SECONDS)
                    writer.transport.resume_reading()  # type: ignore[attr-defined]
                    writer.write(body[first:])
                self.statuses[await _status(reader)] += 1
                self._idle.append((reader, writer))
        except (OSError, asyncio.IncompleteReadError) as error:
            self.statuses[type(error).__name__] += 1


async def _status(reader: asyncio.StreamReader) -> int:
    head = await reader.readuntil(b"\r\n\r\n")
    length = _LENGTH.search(head)
    assert length and (b" 429 " not in head[:15] or b"retry-after: " in head)
    await reader.readexactly(int(length[1]))
    return int(head.split()[1])
