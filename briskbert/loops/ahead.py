"""The examples of coming updates, made before they are asked for.

A GPU trains on an example in about the time that Python takes to make one, so spare cores make them: each worker takes
every so many updates, and waits at its pipe until the last one is read. Workers are forked, to share the mapped data.
"""

import gc
import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

import numpy as np
import safetensors.numpy

from briskbert.data.examples import Array, Example
from briskbert.parallel.helpers import STOP_SIGNALS, end_with_parent

Examples = list[Example]
Makers = Iterator[Callable[[], Examples]]


class Ahead:
    def __init__(self, updates: Iterator[Examples]) -> None:
        self._updates = updates
        self._ready: list[Examples] = []

    def peek(self) -> Examples | None:
        self._ready = self._ready or list(itertools.islice(self._updates, 1))
        return self._ready[0] if self._ready else None

    def take(self) -> Examples:
        self.peek()
        return self._ready.pop()


@contextmanager
def made_ahead(makers: Makers, workers: int) -> Iterator[Ahead]:
    pipes: list[Connection] = []
    with ExitStack() as stack:
        for index in range(workers):
            receiving, sending = multiprocessing.Pipe(duplex=False)
            arguments = itertools.islice(makers, index, None, workers), sending, os.getpid()
            process = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            with sending:
                process.start()
            pipes.append(stack.enter_context(receiving))
            stack.callback(process.join)
            stack.callback(process.kill)
        yield Ahead(_received(makers, pipes) if pipes else (make() for make in makers))


def _received(makers: Makers, pipes: Sequence[Connection]) -> Iterator[Examples]:
    for make, pipe in zip(makers, itertools.cycle(pipes)):
        try:
            content = pipe.recv_bytes()
        except (EOFError, OSError):  # the worker has ended; if an error ended it, that now arises here
            content = None
        yield make() if content is None else _unpacked(content)


def _work(makers: Makers, pipe: Connection, parent: int) -> None:
    gc.freeze()  # collecting the parent's garbage could call CUDA, which does not work after a fork
    end_with_parent(parent)
    for number in STOP_SIGNALS:  # sent to the whole job, they ask it to finish its step
        signal.signal(number, signal.SIG_IGN)
    with suppress(Exception):
        for make in makers:
            pipe.send_bytes(_packed(make()))


def _packed(examples: Examples) -> bytes:
    """Each field's arrays end to end, and where each ends."""
    fields: dict[str, list[Array]] = {}
    for example in examples:
        for name, array in {"ids": example.ids, "segments": example.segments, "masked": example.masked}.items():
            fields.setdefault(name, []).append(array)
        for name, array in example.labels.items():
            fields.setdefault(f"label {name}", []).append(array)
    arrays = {name: np.concatenate(parts) for name, parts in fields.items()}
    ends = {f"ends {name}": np.cumsum([0, *map(len, parts)]) for name, parts in fields.items()}
    return safetensors.numpy.save(arrays | ends | {"keys": np.array([each.key for each in examples], np.uint64)})


def _unpacked(content: bytes) -> Examples:
    arrays = safetensors.numpy.load(content)
    fields = {
        name: [array[begin:end] for begin, end in itertools.pairwise(arrays[f"ends {name}"].tolist())]
        for name, array in arrays.items()
        if f"ends {name}" in arrays
    }
    labels = {name.removeprefix("label "): field for name, field in fields.items() if name.startswith("label ")}
    return [
        Example(
            fields["ids"][at],
            fields["segments"][at],
            {name: field[at] for name, field in labels.items()},
            fields["masked"][at],
            key,
        )
        for at, key in enumerate(arrays["keys"].tolist())
    ]
