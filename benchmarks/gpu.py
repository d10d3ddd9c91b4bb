"""One GPU in bf16: the median update of pretraining, with dropout, clipping and AdamW, and the median request.

In training, transformers has autocast, its default attention, fused AdamW and a batch that stays on the GPU, with and
without torch.compile. briskbert runs from the command line, so its time includes making and sending the examples.
A request goes from host memory to host memory, and transformers has bf16 weights, with and without the CUDA graphs of
torch.compile.
"""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence

import torch

from benchmarks.common import briskbert, isolated, print_table
from benchmarks.training import hugging_face_updates
from briskbert.families.bert import BERT
from briskbert.report.profile import model_flops
from briskbert.spec.model import ModelSpec

DEVICE, UPDATES, REQUESTS = "cuda", 60, 300
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bf16, by data sheet
MODELS = {
    "base": ModelSpec(BERT),
    "large": ModelSpec(BERT, hidden_size=1024, ff_size=4096, num_layers=24, attention_heads=16),
}
CASES = ("base", 256, 128), ("base", 64, 512), ("large", 256, 128)
HEADER = "", "transformers", "With torch.compile", "briskbert", "Against the better", "Share of the peak"


def hugging_face_rate(model: str, batch: int, length: int, compiled: bool) -> float:
    marks = []
    for _ in hugging_face_updates(MODELS[model], batch, length, DEVICE, UPDATES // 2, True, compiled):
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    torch.cuda.synchronize()
    return 1e3 * batch / statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


@torch.inference_mode()
def hugging_face_milliseconds(length: int, compiled: bool) -> float:
    import transformers

    model = transformers.BertForQuestionAnswering(transformers.BertConfig()).to(DEVICE, torch.bfloat16).eval()
    forward = torch.compile(model, mode="reduce-overhead") if compiled else model
    ids, marks = torch.randint(model.config.vocab_size, (1, length)), []
    for _ in range(20 + REQUESTS):
        output = forward(input_ids=ids.to(DEVICE))
        torch.stack([output.start_logits, output.end_logits]).float().cpu()
        marks.append(time.perf_counter())
    return 1e3 * statistics.median(later - earlier for earlier, later in itertools.pairwise(marks[20:]))


def _share_of_peak(flops: float) -> str:
    peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None)
    return f"{flops / 1e12:.0f} TFLOP/s" + (f", {flops / 1e12 / peak:.0%}" if peak else "")


def rows(cases: Sequence[tuple[str, int, int]] = CASES, lengths: Sequence[int] = (128, 384)) -> Iterator[list[str]]:
    ours = "--device", DEVICE, "--dtype", "bfloat16", "--generated-data"
    for model, batch, length in cases:
        peers = [isolated(hugging_face_rate, model, batch, length, compiled) for compiled in (False, True)]
        flags = f"--config pretrain_{model} --batch-size {batch} --sequence-length {length} --training-steps {UPDATES}"
        rate = briskbert(*flags.split(), *ours, "--no-validation")["samples_per_s"]
        peak = _share_of_peak(rate * model_flops(MODELS[model], 1, length, 20 * length // 128))
        rates = (f"{each:,.0f}" for each in (*peers, rate))
        yield [f"Training {model}, {batch} x {length}, sequences/s", *rates, f"{rate / max(peers):.2f}x", peak]
    for length in lengths:
        peers = [isolated(hugging_face_milliseconds, length, compiled) for compiled in (False, True)]
        flags = f"--config squad_base_inference --low-latency-inference --sequence-length {length}"
        median = briskbert(*flags.split(), *ours, "--max-examples", REQUESTS)["latency_ms"]["p50"]
        times = (f"{each:.2f}" for each in (*peers, median))
        yield [f"A request to base, 1 x {length}, ms", *times, f"{min(peers) / median:.2f}x", ""]


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThe GPU table is left out, as PyTorch finds no GPU.")
        return
    print_table(f"On one {torch.cuda.get_device_name()}", HEADER, rows())
