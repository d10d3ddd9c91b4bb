"""The median time of a request, from host memory to host memory.

The engines take turns in short bursts, so that a drift in the machine's speed touches all of them alike.
"""

import os
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

from benchmarks.common import ROOT, isolated, print_table, worker
from benchmarks.latency_engines import ENGINES, Request, feed_of, write_models
from briskbert.base.files import atomic

SHAPES = [(batch, length) for batch in (1, 8) for length in (32, 128, 384)]
TURNS, BURST_SECONDS = 5, 0.6
MODELS = ROOT / "build" / "latency-models"
Contender = tuple[str, str]  # an engine and a type


@lru_cache(maxsize=1)
def _ready(contender: Contender, batch: int, length: int) -> Request:
    request = ENGINES[contender[0]][0](MODELS, contender[1], feed_of(batch, length))
    for _ in range(5 if batch == 1 else 1):
        request()
    return request


def _burst(contender: Contender, batch: int, length: int) -> list[float]:
    request = _ready(contender, batch, length)
    seconds: list[float] = []
    while sum(seconds) < BURST_SECONDS:
        started = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - started)
    time.sleep(0.1)  # until this engine's threads stop spinning
    return seconds


def _peaks() -> dict[str, float]:
    """GOP/s by type; only x86 has the probe."""
    if platform.machine() != "x86_64":
        return {}
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), Path(folder, "peak")
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-DISA=native"]
        subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", program], check=True)
        return dict(zip(("fp32", "bf16", "int8"), map(float, subprocess.check_output([program]).split()), strict=True))


def _rows(workers: dict[Contender, Executor]) -> Iterator[list[str]]:
    for batch, length in SHAPES:
        seconds: dict[Contender, list[float]] = {contender: [] for contender in workers}
        for _ in range(TURNS if batch == 1 else 2):
            for contender, process in workers.items():
                seconds[contender] += process.submit(_burst, contender, batch, length).result()
        medians = {contender: statistics.median(values) for contender, values in seconds.items()}
        peers = {contender: median for contender, median in medians.items() if contender[0] != "briskbert"}
        ours = {kind: median for (engine, kind), median in medians.items() if engine == "briskbert"}
        best_float = min(("fp32", "bf16"), key=lambda kind: ours.get(kind, float("inf")))
        ratios = (
            min(median for (_, kind), median in peers.items() if kind != "int8") / ours[best_float],
            min(peers.values()) / ours["int8"],
        )
        giga_operations, peaks = batch * 12 * length * (24 * 768**2 + 4 * length * 768) / 1e9, _peaks()
        shares = [f"{giga_operations / ours[kind] / peaks[kind]:.0%}" for kind in (best_float, "int8") if peaks]
        figures = [f"{1e3 * median:.1f}" for median in medians.values()] + [f"{ratio:.2f}x" for ratio in ratios]
        yield [f"{batch} x {length}", *figures, ", ".join(shares)]


def main() -> None:
    from briskbert.ops.library import cpu_features

    if not MODELS.exists():
        with atomic(MODELS) as scratch:
            isolated(write_models, scratch)
    contenders = [
        (engine, kind)
        for engine, (_, kinds) in ENGINES.items()
        for kind in kinds
        if kind != "bf16" or "bf16" in cpu_features()
    ]
    header = [
        "Batch x length",
        *map(" ".join, contenders),
        "Float against float peers",
        "int8 against all peers",
        "Share of peak",
    ]
    with ExitStack() as stack:
        print_table(
            "BERT-base latency, median ms",
            header,
            _rows({contender: stack.enter_context(worker()) for contender in contenders}),
        )
