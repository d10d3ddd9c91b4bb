"""Each contender runs in a process of its own, so that none inherits another's threads or memory."""

import json
import multiprocessing
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[1]
BASE = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DEBERTA = "cross-encoder/nli-deberta-v3-small"
RANDOM_HEAD = "--head-start", "random", "--calibrate", "false"  # which is how transformers fine-tunes


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    with worker() as process:
        return process.submit(function, *arguments).result()


def command(*flags: object) -> list[str]:
    return [sys.executable, str(ROOT / "bert.py"), "--device", "cpu", *map(str, flags), "--run-dir", "run"]


def run_in(folder: Path, *flags: object) -> dict[str, Any]:
    """The summary of a run through the command line, with the `tokens` of all its steps. It is left in folder/run."""
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(command(*flags, "--log-level", "error"), cwd=folder, check=True)
    steps = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return json.loads((folder / "run/summary.json").read_text()) | {"tokens": sum(s["tokens"] for s in steps)}


def briskbert(*flags: object) -> dict[str, Any]:
    """The same, of a run that leaves nothing."""
    with tempfile.TemporaryDirectory() as folder:
        return run_in(Path(folder), *flags, "--no-model-save")


def ratio_with_range(ours: Iterable[float], theirs: Iterable[float]) -> str:
    """Of two rates that were measured in turns: the median ratio, then the lowest and the highest."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
    named = re.search(r"^Model name: *(.+)", subprocess.getoutput("LC_ALL=C lscpu"), re.MULTILINE)
    return named[1] if named else platform.machine()
