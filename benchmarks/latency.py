"""The median time of a request, from host memory to host memory.

The engines take turns in short bursts, so that a drift in the machine's speed touches all of them alike. A ratio is the
median over the turns, with the quartiles beside it.
"""

import json
import mmap
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from ctypes import byref
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from benchmarks.common import BASE, MINILM, ROOT, isolated, print_table, worker
from benchmarks.latency_engines import DTYPES, ENGINES, Request, feed_of, write_models
from briskbert.backends.engine.model import dense_kernel
from briskbert.base.cores import usable_cores
from briskbert.base.files import atomic
from briskbert.base.native import ENGINE, Kernels, Operands, Product, has_bf16_kernels, instruction_sets

TURNS, BURST_SECONDS = 9, 0.25
CASES = {  # each with a SQuAD head, and its batches and lengths
    "BERT-base": (BASE, [(1, 32), (1, 128), (1, 384), (8, 128)]),
    "MiniLM": (MINILM, [(1, 32), (1, 128)]),
}
FLOATS = "fp32", "bf16", "fp16"
Contender = tuple[str, str]  # an engine and a type
Shape = tuple[int, int]


@lru_cache(maxsize=1)
def _ready(models: Path, contender: Contender, shape: Shape) -> Request:
    request = ENGINES[contender[0]][0](models, contender[1], feed_of(*shape))
    for _ in range(3):
        request()
    return request


def _burst(models: Path, contender: Contender, shape: Shape) -> float:
    """The median of its seconds."""
    request = _ready(models, contender, shape)
    seconds: list[float] = []
    while sum(seconds) < BURST_SECONDS:
        started = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - started)
    time.sleep(0.1)  # until this engine's threads stop spinning
    return statistics.median(seconds)


def _tile_rate(kind: str) -> float:
    """The GOP/s of the engine's micro-kernel on one core, on operands in the nearest caches, at its best."""
    kernels, rows, depth, times = Kernels(ENGINE, [Product], instruction_sets()[0]), 96, 192, 200
    kernel = dense_kernel(DTYPES[kind], kernels)
    sizes = rows * depth, depth * kernels.panel, rows * kernels.panel
    a, b, c = (np.frombuffer(mmap.mmap(-1, 4 * size), np.float32) for size in sizes)  # aligned, as in the engine
    a[:] = b[:] = 1
    panel = b.ctypes.data, kernels.panel, c.ctypes.data, kernels.panel
    product = Product(rows, kernels.panel, depth, a.ctypes.data, depth, 1, *panel)
    multiply = partial(kernels.function("multiply", "pppi"), byref(kernel), byref(product), b.ctypes.data, times)
    operations = 2 * times * rows * kernels.panel * depth * Operands(kernel.operands).per_word
    return operations / min(timeit.repeat(multiply, number=1, repeat=50)) / 1e9


def _giga_operations(models: Path, batch: int, length: int) -> float:
    """Of the layers' dense products, which are all that runs in the type that is named."""
    config = json.loads((models / "config.json").read_text())
    hidden, products = config["hidden_size"], 3 if config["model_type"] == "modernbert" else 2
    return (
        2
        * batch
        * length
        * config["num_hidden_layers"]
        * hidden
        * (4 * hidden + products * config["intermediate_size"])
        / 1e9
    )


def _rows(models: Path, shapes: Sequence[Shape], workers: dict[Contender, Executor]) -> Iterator[list[str]]:
    for shape in shapes:
        turns = [
            {
                contender: process.submit(_burst, models, contender, shape).result()
                for contender, process in workers.items()
            }
            for _ in range(TURNS if shape[0] * shape[1] <= 1024 else 3)
        ]
        medians = {contender: statistics.median(turn[contender] for turn in turns) for contender in workers}
        ranked, figures, shares = sorted(workers, key=medians.__getitem__), [], []
        for kinds, peers_kinds in (FLOATS, FLOATS), (("int8",), (*FLOATS, "int8")):
            ours = next(each for each in ranked if each[0] == "briskbert" and each[1] in kinds)
            peer = next(each for each in ranked if each[0] != "briskbert" and each[1] in peers_kinds)
            low, middle, high = statistics.quantiles([turn[peer] / turn[ours] for turn in turns], method="inclusive")
            figures.append(f"{middle:.2f}x ({low:.2f} to {high:.2f})")
            rate = _giga_operations(models, *shape) / medians[ours]
            shares.append(f"{rate / (usable_cores() * _tile_rate(ours[1])):.0%}")
        times = [f"{1e3 * median:.3g}" if median < 1 else f"{1e3 * median:.0f}" for median in medians.values()]
        yield [f"{shape[0]} x {shape[1]}", *times, *figures, ", ".join(shares)]


def compare(title: str, models: Path, shapes: Sequence[Shape], engines: Sequence[str] = tuple(ENGINES)) -> None:
    contenders = [
        (engine, kind) for engine in engines for kind in ENGINES[engine][1] if kind != "bf16" or has_bf16_kernels()
    ]
    ratios = "Float against float peers", "int8 against all peers", "Share of the tile's rate"
    with ExitStack() as stack:
        workers: dict[Contender, Executor] = {contender: stack.enter_context(worker()) for contender in contenders}
        header = ["Batch x length", *map(" ".join, contenders), *ratios]
        print_table(f"{title} latency, median ms", header, _rows(models, shapes, workers))


def main() -> None:
    for title, (name, shapes) in CASES.items():
        models = ROOT / "build" / f"latency-{title.lower()}"
        if not models.exists():
            with atomic(models) as scratch:
                isolated(write_models, name, scratch)
        compare(title, models, shapes)
