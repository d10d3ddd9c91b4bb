"""`briskbert serve` beside Infinity and llama.cpp's server, with a MiniLM on Banking77's texts and a load from wrk.

Every peer gets a short trial, and the best of each type another at other batch sizes. The winners and ours then take
turns. It needs Linux and `wrk`, and BENCH_DATA names a folder with intents/banking77/train.csv.
"""

import csv
import os
import random
import resource
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

import briskbert
from benchmarks.common import MINILM, print_table, ratio_with_range, worker
from benchmarks.overload import Overload
from benchmarks.servers import FOLDER, PATH, Contender, Measured, Running, body_of, install_peers, ours, peers, started

TRIAL_SECONDS, OVERLOAD_SECONDS, STARTS = 4, 60, 9
DTYPES = "INT8", "AUTO"


class Load(NamedTuple):
    clients: int
    texts: int
    turns: int
    seconds: int  # wrk counts only finished requests, so a turn must be far longer than one of them.

    @property
    def bodies(self) -> Path:
        return FOLDER / f"bodies-{self.texts}.jsonl"

    def __str__(self) -> str:
        return f"{self.clients} × {self.texts}"


SINGLES, BATCHES, ALONE = Load(32, 1, 3, 5), Load(8, 32, 3, 15), Load(1, 1, 15, 1)
LOADS = SINGLES, BATCHES


@cache
def _texts() -> list[str]:
    """Shuffled, as the file is sorted by class, and a class's texts have like lengths."""
    with open(Path(os.environ["BENCH_DATA"], "intents/banking77/train.csv"), newline="") as stream:
        texts = [row["text"] for row in csv.DictReader(stream)]
    return random.Random(0).sample(texts, 9984)


def _bodies(size: int) -> list[str]:
    return [body_of(_texts()[start : start + size]) for start in range(0, len(_texts()), size)]


@cache
def _model(dtype: str) -> Any:
    return briskbert.load(MINILM, dtype=dtype, device="cpu")


def _embed_seconds(dtype: str, count: int, at_once: int) -> float:
    """For each text, of `embed` in a process that does nothing else."""
    model, texts = _model(dtype), _texts()[:count]
    began = time.perf_counter()
    for start in range(0, count, at_once):
        model.embed(texts[start : start + at_once])
    return (time.perf_counter() - began) / count


def _trial(peer: Contender, expected: Any) -> dict[Load, float]:
    with started(peer) as running:
        with running.awake():
            least_cosine = (running.embed(_texts()[: len(expected)]) * expected).sum(1).min()
        assert least_cosine > 0.9, f"{peer} gives other vectors"
        return {load: running.load(load.bodies, load.clients, TRIAL_SECONDS).rate for load in LOADS}


def _best_peers() -> dict[tuple[Load, str], Contender]:
    """For each load: the best of all for our int8, and the best in float for our float."""
    with started(ours("FLOAT")) as running, running.awake():
        expected = running.embed(_texts()[:64])
    rates: dict[Contender, dict[Load, float]] = {}

    def best() -> dict[tuple[Load, str], Contender]:
        allowed = {"INT8": list(rates), "AUTO": [peer for peer in rates if not peer.is_int8]}
        return {
            (load, dtype): max(allowed[dtype], key=lambda peer: rates[peer][load]) for load in LOADS for dtype in DTYPES
        }

    def rows(contenders: Sequence[Contender]) -> Iterator[list[str]]:
        for peer in contenders:
            rates[peer] = _trial(peer, expected)
            yield [str(peer), *(f"{rates[peer][load] * load.texts:,.0f}" for load in LOADS)]

    header = "Texts/s, with clients × texts", *map(str, LOADS)
    print_table("The peers' trials", header, rows(peers()))
    others = [replace(peer, batch=batch) for peer in dict.fromkeys(best().values()) for batch in (4, 8, 16, 64)]
    print_table("The best of them at other batch sizes", header, rows(others))
    return best()


def _median(turns: Sequence[Measured], figure: str) -> float:
    return float(statistics.median(getattr(turn, figure) for turn in turns))


def _compare(best: dict[tuple[Load, str], Contender]) -> None:
    measured: dict[tuple[Load, str, Contender], list[Measured]] = {}
    in_process: dict[tuple[Load, str], list[float]] = {}
    with ExitStack() as stack:
        running = {
            each: stack.enter_context(started(each)) for each in dict.fromkeys([*map(ours, DTYPES), *best.values()])
        }
        process = stack.enter_context(worker())
        for load in *LOADS, ALONE:
            for _ in range(load.turns):
                for dtype in DTYPES:
                    for each in filter(None, [best.get((load, dtype)), ours(dtype)]):
                        turn = running[each].load(load.bodies, load.clients, load.seconds)
                        measured.setdefault((load, dtype, each), []).append(turn)
                    if load != SINGLES:  # the same texts that the server has just answered
                        count = min(len(_texts()), round(turn.rate * load.seconds) * load.texts)
                        seconds = process.submit(_embed_seconds, dtype, count, 1 if load == ALONE else count).result()
                        in_process.setdefault((load, dtype), []).append(seconds)
        _print_rates(best, measured, in_process)
        _print_footprints(running)


def _print_rates(
    best: dict[tuple[Load, str], Contender],
    measured: dict[tuple[Load, str, Contender], list[Measured]],
    in_process: dict[tuple[Load, str], list[float]],
) -> None:
    rows = []
    for (load, dtype), peer in best.items():
        our, their = measured[load, dtype, ours(dtype)], measured[load, dtype, peer]
        rates = [[turn.rate * load.texts for turn in turns] for turns in (our, their)]
        figures = (f"{statistics.median(its):,.0f}" for its in rates)
        p99 = " and ".join(f"{_median(turns, 'p99_ms'):,.0f}" for turns in (our, their))
        own = ratio_with_range(rates[0], [1 / each for each in in_process[load, dtype]]) if load == BATCHES else ""
        rows.append([str(load), str(ours(dtype)), str(peer), *figures, ratio_with_range(*rates), p99, own])
    header = (
        "Clients × texts",
        "Ours",
        "Peer",
        "Our texts/s",
        "Its texts/s",
        "Ratio",
        "p99 ms of each",
        "Against `embed`",
    )
    print_table("Under load", header, rows)
    rows = []
    for dtype in DTYPES:
        served = [1000 / turn.rate for turn in measured[ALONE, dtype, ours(dtype)]]
        called = [1000 * each for each in in_process[ALONE, dtype]]
        more = sorted(one - other for one, other in zip(served, called, strict=True))
        medians = (f"{statistics.median(each):.2f}" for each in (served, called))
        rows.append([str(ours(dtype)), *medians, f"{statistics.median(more):.2f} ({more[0]:.2f} to {more[-1]:.2f})"])
    print_table("One client, with one text at a time", ("", "Over HTTP, ms", "`embed`, ms", "More, ms"), rows)


def _print_footprints(running: dict[Contender, Running]) -> None:
    def start_seconds(contender: Contender) -> float:
        with started(contender) as again:
            return again.start_seconds

    rows = []
    for contender, server in running.items():
        starts = [start_seconds(contender) for _ in range(1 if contender.name.startswith("Infinity") else STARTS)]
        rows.append(
            [
                str(contender),
                f"{statistics.median(starts):.2f}",
                *(f"{server.megabytes(kind):,.0f}" for kind in ("VmRSS", "VmHWM")),
            ]
        )
    print_table("Starting, and memory", ("", "Seconds to the first answer", "MB after the loads", "Peak MB"), rows)


def _overload() -> None:
    """Half of the texts come alone, and half 32 at a time."""
    bodies = [body.encode() for body in _bodies(1) + _bodies(32)]
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with started(ours("INT8")) as running:
        capacity = running.load(BATCHES.bodies, BATCHES.clients, BATCHES.seconds).rate * BATCHES.texts
        rate, load = 5 * capacity * len(bodies) / (2 * len(_texts())), Overload(running.port, PATH)
        with running.awake():
            uvloop.run(load.run(bodies, rate, OVERLOAD_SECONDS, lambda: running.megabytes("VmRSS")))
    outcomes = ", ".join(f"{count:,} × {status}" for status, count in load.statuses.most_common())
    memory = ", ".join(f"{megabytes:.0f}" for megabytes in load.megabytes[9::10])
    header = "Requests/s", "Outcomes", "Slowest /health, ms", "MB at every tenth second"
    row = [f"{rate:,.0f}", outcomes, f"{1000 * max(load.health_seconds):.0f}", memory]
    print_table("At five times its capacity for a minute, with slow and vanishing clients", header, [row])


def main() -> None:
    if "BENCH_DATA" not in os.environ or not shutil.which("wrk"):
        print(f"\nServing is left out. {__doc__.strip().partition('turns. ')[2]}")
        return
    install_peers()
    for load in LOADS:
        load.bodies.write_text("\n".join(_bodies(load.texts)) + "\n")
    _compare(_best_peers())
    _overload()
