"""Two processes with a thread each, against one, on BERT-base; and the memory of BERT-large.

The cases take turns, against a drift in the machine's speed. Two unrelated runs side by side show what a second core
gives on this machine when nothing is exchanged.
"""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import briskbert, print_table

ROUNDS = 2
_BASE = "--config pretrain_base --generated-data --training-steps 3 --threads 1 --micro-batch-tokens 1536"
_CASES = {  # the flags of each run
    "1 process": ["--batch-size 32"],
    "2 replicas": ["--batch-size 16 --replication-factor 2"],
    "2 unrelated runs": ["--batch-size 16"] * 2,
    "2 replicas, sharded state": ["--batch-size 16 --replication-factor 2 --shard-optimizer"],
    "2 pipeline stages": ["--batch-size 32 --pipeline-stages 2 --micro-batch-tokens 512"],
}


def _rows() -> Iterator[list[str]]:
    rates: dict[str, list[float]] = {name: [] for name in _CASES}
    memory = {}
    for turn in range(ROUNDS):
        for name in list(_CASES)[:: -1 if turn % 2 == 0 else 1]:
            with ThreadPoolExecutor(2) as runs:
                summaries = list(runs.map(lambda flags: briskbert(*f"{_BASE} {flags}".split()), _CASES[name]))
            rates[name].append(sum(summary["samples_per_s"] for summary in summaries))
            memory[name] = summaries[0]["peak_memory_gb"]
    for name, measured in rates.items():
        ratio = statistics.mean(measured) / statistics.mean(rates["1 process"])
        yield [name, " and ".join(f"{rate:.2f}" for rate in measured), f"{ratio:.2f}x", f"{memory[name]:.1f}"]


def _large_rows() -> Iterator[list[str]]:
    for recompute in "false", "true":
        flags = "--config pretrain_large --generated-data --sequence-length 512 --batch-size 2 --training-steps 2"
        summary = briskbert(*flags.split(), "--recompute", recompute)
        yield [recompute, f"{summary['samples_per_s']:.3f}", f"{summary['peak_memory_gb']:.1f}"]


def main() -> None:
    header = "", "Sequences/s", "Ratio", "Peak GB of a process"
    print_table("BERT-base, 32 x 128, a thread for each process", header, _rows())
    print_table("BERT-large at length 512", ("--recompute", "Sequences/s", "Peak GB"), _large_rows())
