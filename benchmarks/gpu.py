"""Pretraining on one GPU in bf16, with dropout, clipping and AdamW: the median update after the first.

transformers has autocast, its default attention, fused AdamW and a batch that stays on the GPU, with and without
torch.compile. briskbert runs from the command line, so its time includes making and sending the examples.
"""

import statistics
from collections.abc import Iterator

import torch

from benchmarks.common import briskbert, isolated, print_table
from benchmarks.training import hugging_face_updates
from briskbert.config.bert_config import BertConfig
from briskbert.report.profile import model_flops

UPDATES = 60
MODELS = {"base": BertConfig(), "large": BertConfig(hidden_size=1024, ff_size=4096, num_layers=24, attention_heads=16)}
CASES = ("base", 256, 128), ("base", 64, 512), ("large", 256, 128)


def hugging_face(model: str, batch: int, length: int, compiled: bool) -> float:
    marks = []
    for _ in hugging_face_updates(MODELS[model], batch, length, "cuda", UPDATES // 2, True, compiled):
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    torch.cuda.synchronize()
    return 1e3 * batch / statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def _rows() -> Iterator[list[str]]:
    for model, batch, length in CASES:
        peers = [isolated(hugging_face, model, batch, length, compiled) for compiled in (False, True)]
        flags = f"--config pretrain_{model} --batch-size {batch} --sequence-length {length} --training-steps {UPDATES}"
        rate = briskbert(*flags.split(), "--device", "cuda", "--generated-data", "--no-validation")["samples_per_s"]
        flops = rate * model_flops(MODELS[model], 1, length, 20 * length // 128)
        rates = (f"{own:,.0f}" for own in (*peers, rate))
        yield [f"{model}, {batch} x {length}", *rates, f"{rate / max(peers):.2f}x", f"{flops / 1e12:.0f}"]


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThe GPU table is left out, as PyTorch finds no GPU.")
        return
    header = "", "transformers", "With torch.compile", "briskbert", "Ratio to the better", "TFLOP/s"
    print_table(f"Pretraining on an {torch.cuda.get_device_name()}, sequences/s", header, _rows())
