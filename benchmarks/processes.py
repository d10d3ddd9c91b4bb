"""Two processes with a thread each, against one, on the same updates of BERT-base; and the memory of BERT-large."""

from collections.abc import Iterator

from benchmarks.common import briskbert, print_table

_BASE = "--config pretrain_base --generated-data --training-steps 3 --threads 1"
_CASES = {
    "1 process": "--batch-size 32",
    "2 replicas": "--batch-size 16 --replication-factor 2",
    "2 replicas, sharded state": "--batch-size 16 --replication-factor 2 --shard-optimizer",
    "2 pipeline stages": "--batch-size 32 --pipeline-stages 2 --micro-batch-tokens 512",
}


def _rows() -> Iterator[list[str]]:
    alone = 0.0
    for name, flags in _CASES.items():
        summary = briskbert(*f"{_BASE} {flags}".split())
        rate, alone = summary["samples_per_s"], alone or summary["samples_per_s"]
        yield [name, f"{rate:.2f}", f"{rate / alone:.2f}x", f"{summary['peak_memory_gb']:.1f}"]


def _large_rows() -> Iterator[list[str]]:
    for recompute in "false", "true":
        flags = "--config pretrain_large --generated-data --sequence-length 512 --batch-size 2 --training-steps 2"
        summary = briskbert(*flags.split(), "--recompute", recompute)
        yield [recompute, f"{summary['samples_per_s']:.3f}", f"{summary['peak_memory_gb']:.1f}"]


def main() -> None:
    header = "", "Sequences/s", "Ratio", "Peak GB of a process"
    print_table("BERT-base, 32 x 128, a thread for each process", header, _rows())
    print_table("BERT-large at length 512", ("--recompute", "Sequences/s", "Peak GB"), _large_rows())
