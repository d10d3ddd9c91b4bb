"""Training in fp32, bf16 and int8, with dropout, clipping and AdamW: the median update after the first.

Each type has a process of its own. They take turns, one update each, against a drift in the machine's speed. The AVX2
rows also hold PyTorch's own products to AVX2. On a CPU with AMX, the `avx512` row leaves bf16 to PyTorch's own AMX
products. The fine-tuning rows need glue/SST-2/train.tsv in the folder BENCH_DATA.
"""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.common import BASE, MINILM, print_table, worker
from briskbert.base.cores import wait_briefly
from briskbert.base.machine import peak_memory_gb
from briskbert.base.native import has_bf16_kernels

PRETRAINING = {"config": "pretrain_base", "generated_data": True}
FINE_TUNED = {  # the model, and how many updates
    "BERT-base": (BASE, 20),
    "MiniLM": (MINILM, 60),
    "2 layers of 128": ("google/bert_uncased_L-2_H-128_A-2", 200),
}
_held: dict[str, Any] = {}  # in a worker


def start(values: dict[str, Any]) -> None:
    from briskbert.backends.training import compile_session
    from briskbert.base.process import keep_freed_pages
    from briskbert.config.resolve import make_options
    from briskbert.serve.load import starting_checkpoint
    from briskbert.training.run import run_spec_of
    from briskbert.training.setup import set_up

    keep_freed_pages()
    options = make_options(device="cpu", batch_size=32, **values)
    run_spec = run_spec_of(set_up(options, starting_checkpoint(options)))
    _held.update(run_spec=run_spec, session=compile_session(run_spec))


def update(step: int) -> float:
    """Its seconds, with the making of the examples."""
    from briskbert.backends.training import Step

    run_spec, started = _held["run_spec"], time.perf_counter()
    _held["session"].run(Step(run_spec.plan.updates(run_spec.dataset, step), 1e-6))
    return time.perf_counter() - started


def _row(name: str, kernels: str, values: dict[str, Any], updates: int) -> list[str]:
    types = ["FLOAT", *["BFLOAT16"] * has_bf16_kernels(kernels), "INT8"]
    os.environ["MKL_ENABLE_INSTRUCTIONS"] = {"amx": "AVX512_E4", "avx512": "AVX512"}.get(kernels, "AVX2")
    with ExitStack() as stack:
        workers = {dtype: stack.enter_context(worker()) for dtype in types}
        for dtype, process in workers.items():
            process.submit(start, values | {"dtype": dtype, "kernels": kernels}).result()
        turns = [
            {t: process.submit(update, step).result() for t, process in workers.items()} for step in range(updates + 1)
        ]
        memory = {dtype: process.submit(peak_memory_gb).result() for dtype, process in workers.items()}

    def rate(dtype: str) -> str:
        if dtype not in types:
            return ""
        return f"{32 / statistics.median(turn[dtype] for turn in turns[1:]):,.1f} ({memory[dtype]:.2f} GB)"

    def ratio(quicker: str, slower: str) -> str:
        if not {quicker, slower} <= set(types):
            return ""
        return f"{statistics.median(turn[slower] / turn[quicker] for turn in turns[1:]):.2f}x"

    ratios = ratio("BFLOAT16", "FLOAT"), ratio("INT8", "FLOAT"), ratio("INT8", "BFLOAT16")
    return [name, kernels, rate("FLOAT"), rate("BFLOAT16"), rate("INT8"), *ratios]


def _rows() -> Iterator[list[str]]:
    from briskbert.base.native import instruction_sets

    sets = instruction_sets()[:-1] or ["portable"]
    for kernels in sets:
        yield _row("Pretraining BERT-base, 32 x 128", kernels, PRETRAINING, 4)
    if "BENCH_DATA" not in os.environ:
        return
    sst2 = {"config": "glue_sst2", "input_files": str(Path(os.environ["BENCH_DATA"], "glue/SST-2/train.tsv").resolve())}
    for name, (model, updates) in FINE_TUNED.items():
        for kernels in dict.fromkeys([sets[0], sets[-1]] if model == BASE else sets[:1]):
            yield _row(f"SST-2, {name}", kernels, sst2 | {"init_from": model}, updates)


def main() -> None:
    wait_briefly()
    header = "Work", "Kernels", "fp32", "bf16", "int8", "bf16 to fp32", "int8 to fp32", "int8 to bf16"
    print_table("Training in each type, sequences/s", header, _rows())
