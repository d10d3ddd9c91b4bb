"""ModernBERT-base: pretraining against transformers, the memory of one long sequence, and latency against ONNX Runtime.

Both trainers mask 30%, project only the masked tokens, clip and use AdamW. The first update is not timed.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import latency
from benchmarks.common import ROOT, briskbert, isolated, print_table
from benchmarks.latency_engines import feed_of, write_onnx_runtime_models
from briskbert.base.files import atomic
from briskbert.base.machine import peak_memory_gb

MODEL = "answerdotai/ModernBERT-base"
SHAPES, UPDATES = ((32, 128), (2, 2048)), 3
RECIPE = ("--config", "pretrain_modern_base", "--vocab-length", 50368, "--generated-data", "--no-validation")
MODELS = ROOT / "build" / "latency-modernbert"


def hugging_face(batch: int, length: int, autocast: bool) -> tuple[float, float]:
    import transformers

    model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(sparse_prediction=True)).train()
    ids = torch.randint(50_000, (batch, length))
    labels = ids.masked_fill(torch.rand(batch, length).argsort(1) >= 0.3 * length, -100)
    optimizer, marks = torch.optim.AdamW(model.parameters(), fused=True, lr=1e-4), []
    for _ in range(UPDATES):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        model.zero_grad()
        marks.append(time.perf_counter())
    return batch * length / statistics.median(b - a for a, b in itertools.pairwise(marks)), peak_memory_gb()


def _ours(batch: int, length: int, *flags: object, updates: int = UPDATES) -> tuple[float, str]:
    summary = briskbert(
        *RECIPE, "--batch-size", batch, "--sequence-length", length, "--training-steps", updates, *flags
    )
    return summary["tokens_per_s"], f"{summary['tokens_per_s']:,.0f} ({summary['peak_memory_gb']:.1f} GB)"


def _training_rows() -> Iterator[list[str]]:
    for batch, length in SHAPES:
        casts = {False, torch.cpu._is_avx512_bf16_supported()}
        peer, memory = max(isolated(hugging_face, batch, length, cast) for cast in casts)
        row = [f"{batch} x {length}", f"{peer:,.0f} ({memory:.1f} GB)"]
        for dtype in "auto", "int8":
            rate, shown = _ours(batch, length, "--dtype", dtype)
            row += [shown, f"{rate / peer:.2f}x"]
        yield row
    yield ["1 x 8192", "", _ours(1, 8192, updates=1)[1], "", "", ""]


def write_models(folder: Path) -> None:
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    feed = feed_of(2, 200)
    del feed["token_type_ids"]
    write_onnx_runtime_models(model, feed, folder)


def main() -> None:
    header = "Batch x length", "transformers", "briskbert", "Ratio", "In int8", "Ratio"
    print_table("ModernBERT-base pretraining, tokens/s", header, _training_rows())
    if not MODELS.exists():
        with atomic(MODELS) as scratch:
            isolated(write_models, scratch)
    latency.compare("ModernBERT-base", MODELS, [(1, 32), (1, 128), (1, 1024)], ["ONNX Runtime", "briskbert"])
