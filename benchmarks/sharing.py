"""Training on a quiet machine and beside one busy process, with briskbert's way of waiting and with OpenMP's own.

The two take turns update by update, so that a drift in the machine's speed touches both alike.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from benchmarks.common import print_table, worker
from briskbert.base.cores import wait_briefly
from briskbert.base.process import keep_freed_pages

OPENMP_SPINS = "300000"  # libgomp's default
# Each has its options, the updates of a turn, and the turns.
MODELS: dict[str, tuple[dict[str, Any], int, int]] = {
    "2 layers of 128, 32 x 32": ({"num_layers": 2, "hidden_size": 128, "batch_size": 32, "sequence_length": 32}, 5, 20),
    "BERT-base, 8 x 128": ({"num_layers": 12, "hidden_size": 768, "batch_size": 8, "sequence_length": 128}, 1, 20),
}


@lru_cache(maxsize=1)
def _ready(model: str, ours: bool) -> tuple[Any, Any]:
    if not ours:
        os.environ["GOMP_SPINCOUNT"] = OPENMP_SPINS
    wait_briefly()
    keep_freed_pages()

    from briskbert.backends.training import Step, compile_session
    from briskbert.config.resolve import make_options
    from briskbert.training.run import run_spec_of
    from briskbert.training.setup import set_up

    shape = MODELS[model][0] | {"attention_heads": MODELS[model][0]["hidden_size"] // 64}
    run_spec = run_spec_of(
        set_up(make_options(task="CLASSIFICATION", device="cpu", generated_data=True, **shape), None)
    )
    assert run_spec.plan and run_spec.dataset
    session: Any = compile_session(run_spec)
    step = Step(list(run_spec.plan.updates(run_spec.dataset, 0)), 1e-6)
    session.run(step)
    return session, step


def _turn(model: str, ours: bool) -> float:
    """Seconds for each update."""
    session, step = _ready(model, ours)
    started = time.perf_counter()
    for _ in range(MODELS[model][1]):
        session.run(step)
    seconds = (time.perf_counter() - started) / MODELS[model][1]
    time.sleep(0.05)  # until this process's threads stop spinning
    return seconds


def _rows() -> Iterator[list[str]]:
    with worker() as ours, worker() as theirs:
        for model, (_, _, turns) in MODELS.items():
            medians = []
            for busy in False, True:
                with ExitStack() as stack:
                    if busy:
                        neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                        stack.callback(neighbour.kill)
                    seconds = [
                        (ours.submit(_turn, model, True).result(), theirs.submit(_turn, model, False).result())
                        for _ in range(turns // 4 if busy else turns)
                    ]
                medians += [statistics.median(times) for times in zip(*seconds, strict=True)]
            quiet, openmp_quiet, shared, openmp_shared = medians
            ratios = quiet / openmp_quiet, shared / quiet, openmp_shared / openmp_quiet
            yield [model, f"{1e3 * quiet:,.0f}", *(f"{ratio:.2f}x" for ratio in ratios)]


def main() -> None:
    header = (
        "Model and batch",
        "Quiet, ms",
        "Against OpenMP's",
        "Beside a busy process",
        "The same with OpenMP's",
    )
    print_table("The time of an update", header, _rows())
