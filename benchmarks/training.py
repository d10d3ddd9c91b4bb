"""BERT-base pretraining on full rows with dropout, clipping and AdamW: the median update after the first."""

import itertools
import statistics
import tempfile
import time

import torch

from benchmarks.common import isolated, print_table
from briskbert.base.machine import peak_memory_gb

BATCH, LENGTH, MASKED, UPDATES = 32, 128, 20, 4


def ours() -> tuple[float, float]:
    from briskbert.config.resolve import make_options
    from briskbert.job.run import run

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch_size": BATCH, "sequence_length": LENGTH, "mask_tokens": MASKED, "training_steps": UPDATES}
        summary = run(
            make_options("pretrain_base", generated_data=True, device="cpu", run_dir=folder, log_dir=folder, **sizes)
        )
    return summary["samples_per_s"], summary["peak_memory_gb"]


def hugging_face(autocast: bool) -> tuple[float, float]:
    import transformers

    model = transformers.BertForPreTraining(transformers.BertConfig()).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, lr=1e-4)
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(torch.rand(BATCH, LENGTH).argsort(1) >= MASKED, -100),
        "next_sentence_label": torch.arange(BATCH) % 2,
    }
    marks = []
    for _ in range(UPDATES):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        model.zero_grad()
        marks.append(time.perf_counter())
    return BATCH / statistics.median(b - a for a, b in itertools.pairwise(marks)), peak_memory_gb()


def main() -> None:
    peers = {"transformers, fp32": isolated(hugging_face, False)}
    emulated = not torch.cpu._is_avx512_bf16_supported()
    if not emulated:
        peers["transformers, bf16 autocast"] = isolated(hugging_face, True)
    best = max(rate for rate, _ in peers.values())
    results = peers | {"briskbert": isolated(ours)}
    rows = [(name, f"{rate:.2f}", f"{rate / best:.2f}x", f"{memory:.1f}") for name, (rate, memory) in results.items()]
    print_table(
        f"BERT-base pretraining, {BATCH} x {LENGTH}", ("", "Sequences/s", "Against the best peer", "Peak GB"), rows
    )
    if emulated:
        print("\nAutocast is left out: this CPU only emulates bf16, which is several times slower than fp32.")
