"""Search on SciFact: published scores, tuning beside sentence-transformers, a tuned reranker, and a large corpus.

The peer is the loop of tasks.py around sentence-transformers' model and its MultipleNegativesRankingLoss. It gets the
negatives that briskbert mined, and briskbert's epochs, batch size and rate. Both models are scored by briskbert.
Page faults can take half of the peer's time, so it also runs with tcmalloc, where that is installed.
BENCH_DATA names a folder with retrieval/scifact/.
"""

import json
import os
import random
import tempfile
from collections.abc import Iterator
from ctypes.util import find_library
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import tasks
from benchmarks.common import MINILM, briskbert, isolated, print_table, run_in

E5, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
E5_PROMPTS = "--query-prompt", "query: ", "--document-prompt", "passage: "
MANY_DOCUMENTS = 100_000
NAMES = "ndcg_at_10", "mrr_at_10", "recall_at_100"


def _cells(scores: dict[str, Any]) -> list[str]:
    return [f"{100 * scores[name]:.1f}" for name in NAMES]


def _gain(summary: dict[str, Any]) -> str:
    low, high = summary["ndcg_gain"]["interval"]
    return f"{100 * summary['ndcg_gain']['mean']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def _texts(path: Path) -> dict[str, str]:
    records = map(json.loads, path.read_text().splitlines())
    return {record["_id"]: f"{record.get('title', '')} {record['text']}".strip() for record in records}


def scored(model: str | Path, data: Path, *flags: object) -> dict[str, Any]:
    return briskbert("--init-from", model, "--no-training", "--validation-files", data, *flags)


def sentence_transformers(data: Path, run: Path, folder: Path) -> float:
    """The seconds of its training. The model is left in `folder`."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    queries, documents = _texts(data / "queries.jsonl"), _texts(data / "corpus.jsonl")
    mined, config = (json.loads((run / name).read_text()) for name in ("negatives.json", "config.json"))
    judged = zip(tasks.rows_of(data / "qrels/train.tsv")[1:], mined["negatives"], strict=True)
    rows = [[queries[query], *map(documents.get, (positive, *others))] for (query, positive, _), others in judged]
    model = SentenceTransformer(MINILM, device="cpu")
    loss = MultipleNegativesRankingLoss(model)

    def loss_of(batch: list[Any]) -> Any:
        return loss([model.preprocess(list(column)) for column in zip(*batch, strict=True)], None)

    seconds = tasks.train_peer(model, rows, loss_of, (config["epochs"], config["learning_rate"]), trial=2)
    model.save(str(folder))
    return seconds


def tuned(data: Path, folder: Path) -> dict[str, Any]:
    files = "--input-files", data, "--validation-files", data
    return run_in(folder, "--task", "embedding", "--init-from", MINILM, *files, "--mine-negatives", 4)


def tuning(data: Path, folder: Path, ours: dict[str, Any]) -> Iterator[list[str]]:
    yield ["BM25", *_cells(ours["scores"]["bm25"]), "", ""]
    yield ["Before", *_cells(ours["scores_before"]), "", ""]
    yield ["briskbert", *_cells(ours["scores"]), _gain(ours), f"{ours['train_seconds']:.0f}"]
    environments: dict[str, dict[str, str]] = {"sentence-transformers": {}}
    if tcmalloc := find_library("tcmalloc_minimal"):
        environments["The same, with tcmalloc"] = {"LD_PRELOAD": tcmalloc, "TCMALLOC_RELEASE_RATE": "0"}
    for name, environment in environments.items():
        with patch.dict(os.environ, environment):
            seconds = isolated(sentence_transformers, data, folder / "run", folder / "peer")
        theirs = scored(folder / "peer", data)["scores"]
        gain = 100 * (theirs[NAMES[0]] - ours["scores_before"][NAMES[0]])
        yield [name, *_cells(theirs), f"{gain:+.1f}", f"{seconds:.0f} ({seconds / ours['train_seconds']:.2f}x)"]


def reranking(data: Path) -> Iterator[list[str]]:
    summary = briskbert("--init-from", RERANKER, "--input-files", data, "--validation-files", data)
    yield ["Before", *_cells(summary["scores_before"]), "", ""]
    yield ["After", *_cells(summary["scores"]), _gain(summary), f"{summary['train_seconds']:.0f}"]


def memory(data: Path, folder: Path) -> Iterator[list[str]]:
    """The documents are runs of SciFact's words, each as long as an abstract."""
    words, chooser = " ".join(_texts(data / "corpus.jsonl").values()).split(), random.Random(0)
    (folder / "qrels").mkdir(parents=True)
    (folder / "queries.jsonl").write_bytes((data / "queries.jsonl").read_bytes())
    (folder / "qrels/test.tsv").write_bytes((data / "qrels/test.tsv").read_bytes())
    ids = list(_texts(data / "corpus.jsonl"))
    for count in len(ids), MANY_DOCUMENTS:
        with open(folder / "corpus.jsonl", "w") as stream:
            for number in range(count):
                start, identity = chooser.randrange(len(words)), ids[number] if number < len(ids) else f"x{number}"
                print(json.dumps({"_id": identity, "text": " ".join(words[start : start + 215])}), file=stream)
        peak = scored(MINILM, folder, "--cache-dir", folder / "cache")["peak_memory_gb"] * 2**30
        yield [f"{count:,}", f"{count * 384 * 4 / 1e6:.0f}", f"{peak / 1e6:.0f}"]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nSearch is left out. {__doc__.strip().splitlines()[-1]}")
        return
    data, header = Path(os.environ["BENCH_DATA"], "retrieval/scifact").resolve(), ("", *NAMES, "Gain", "Seconds")
    print_table("e5-small-v2 with its prompts", NAMES, [_cells(scored(E5, data, *E5_PROMPTS)["scores"])])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print_table("Tuning all-MiniLM-L6-v2", header, tuning(data, folder, tuned(data, folder)))
        print_table("Tuning ms-marco-MiniLM-L6-v2, after BM25", header, reranking(data))
        print_table("Scoring a corpus", ("Documents", "Vectors, MB", "Peak, MB"), memory(data, folder / "many"))
