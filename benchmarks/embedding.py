"""Embedding real sentences with a MiniLM and with MPNet, tokenising included: the median of 3 turns.

BENCH_DATA names a folder with intents/banking77/train.csv.
"""

import csv
import json
import os
import statistics
import subprocess
import sysconfig
import time
import venv
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import briskbert
from benchmarks.common import MINILM, MPNET, ROOT, print_table, ratio_with_range, worker
from benchmarks.embedding_peer import BACK_ENDS
from briskbert.base.files import atomic
from briskbert.base.native import has_bf16_kernels

FOLDER, TURNS = ROOT / "build" / "embedding", 3
TEXTS, ENVIRONMENT = FOLDER / "texts.json", FOLDER / "environment"
COUNTS = {MINILM: 10_000, MPNET: 1000}  # of the sentences
PEER = [ENVIRONMENT / "bin/python", Path(__file__).with_name("embedding_peer.py")]


def _prepare_peer(name: str, models: Path) -> None:
    """Its environment sees this one's packages too, so that PyTorch is not installed twice."""
    if models.exists():
        return
    venv.create(ENVIRONMENT, with_pip=True)
    next(ENVIRONMENT.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(sysconfig.get_path("purelib"))
    install = ["-m", "pip", "install", "--quiet", "--no-warn-conflicts", "sentence-transformers[onnx,openvino]"]
    subprocess.run([PEER[0], *install], check=True)
    with atomic(models) as scratch:
        subprocess.run([*PEER, "export", scratch, name, TEXTS], check=True, stdout=subprocess.DEVNULL)


@cache
def _model(name: str, dtype: str) -> Any:
    model = briskbert.load(name, dtype=dtype, device="cpu")
    model.embed(json.loads(TEXTS.read_text())[:256])
    return model


def _ours(name: str, dtype: str) -> float:
    model, texts, started = _model(name, dtype), json.loads(TEXTS.read_text()), time.perf_counter()
    model.embed(texts)
    return time.perf_counter() - started


def _theirs(server: Any) -> float:
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline())


def _contenders(stack: ExitStack, model: str, models: Path) -> dict[str, Callable[[], float]]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    found: dict[str, Callable[[], float]] = {}
    for name in BACK_ENDS:
        server = stack.enter_context(subprocess.Popen([*PEER, "serve", models, name, TEXTS], text=True, **pipes))
        found[name] = partial(_theirs, server)
    process = stack.enter_context(worker())
    types = {"fp32": "FLOAT", **({"bf16": "BFLOAT16"} if has_bf16_kernels() else {}), "int8": "INT8"}
    for name, dtype in types.items():
        found[f"briskbert {name}"] = partial(lambda chosen: process.submit(_ours, model, chosen).result(), dtype)
    return found


def compare(model: str) -> None:
    models = FOLDER / model.rpartition("/")[2]
    with open(Path(os.environ["BENCH_DATA"], "intents/banking77/train.csv"), newline="") as stream:
        texts = [row["text"] for row in csv.DictReader(stream)][: COUNTS[model]]
    FOLDER.mkdir(parents=True, exist_ok=True)
    TEXTS.write_text(json.dumps(texts))
    _prepare_peer(model, models)
    with ExitStack() as stack:
        contenders = _contenders(stack, model, models)
        turns = [{name: run() for name, run in contenders.items()} for _ in range(TURNS)]
    rates = {name: [len(texts) / turn[name] for turn in turns] for name in contenders}
    medians = {name: statistics.median(measured) for name, measured in rates.items()}
    best = max((name for name in BACK_ENDS if name != "PyTorch"), key=medians.__getitem__)
    rows = (
        [name, f"{medians[name]:,.0f}", *(ratio_with_range(rates[name], rates[peer]) for peer in ("PyTorch", best))]
        for name in contenders
    )
    header = "", "Sentences/s", "Against PyTorch", "Against the best other back end"
    print_table(f"Embedding with {model}, beside sentence-transformers", header, rows)


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nEmbedding is left out. {__doc__.strip().splitlines()[-1]}")
        return
    for model in COUNTS:
        compare(model)
