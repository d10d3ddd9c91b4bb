"""BERT-base pretraining with dropout, clipping and AdamW: the median update after the first, in 3 turns."""

import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.common import BASE, ROOT, briskbert, command, cpu_name, isolated, print_table, ratio_with_range
from briskbert.base.cores import usable_cores
from briskbert.base.machine import peak_memory_gb
from briskbert.base.process import keep_freed_pages
from briskbert.families.bert import BERT
from briskbert.report.plots import save_figure
from briskbert.report.profile import model_flops
from briskbert.spec.model import ModelSpec

SHAPES, UPDATES, TURNS = ((32, 128), (8, 512)), 3, 3
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()
RECIPE = ("--config", "pretrain_base", "--training-steps", UPDATES, "--no-validation")


def best_product_rate() -> float:
    """The FLOP/s of PyTorch's single quickest product, on a layer's shapes with 4,096 rows, in the quickest type."""
    dtype, rates = torch.bfloat16 if HAS_BF16 else torch.float32, []
    for shape in (2304, 768), (3072, 768), (768, 3072):
        weight, rows = torch.randn(shape).to(dtype), torch.randn(4096, shape[1]).to(dtype)
        for _ in range(20):
            started = time.perf_counter()
            rows @ weight.T
            rates.append(2 * len(rows) * weight.numel() / (time.perf_counter() - started))
    return max(rates)


def hugging_face_updates(
    config: ModelSpec, batch: int, length: int, device: str, updates: int, autocast: bool, compiled: bool = False
) -> Iterator[None]:
    """Yields after each update."""
    import transformers

    sizes = {"hidden_size": config.hidden_size, "intermediate_size": config.ff_size}
    sizes |= {"num_hidden_layers": config.num_layers, "num_attention_heads": config.attention_heads}
    with torch.device(device):
        model = transformers.BertForPreTraining(transformers.BertConfig(**sizes)).train()
        ids = torch.randint(model.config.vocab_size, (batch, length))
        inputs = {
            "input_ids": ids,
            "labels": ids.masked_fill(torch.rand(batch, length).argsort(1) >= 20 * length // 128, -100),
            "next_sentence_label": torch.arange(batch) % 2,
        }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, lr=1e-4)
    forward = torch.compile(model) if compiled else model
    for _ in range(updates):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = forward(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        model.zero_grad()
        yield


def hugging_face(batch: int, length: int, autocast: bool) -> tuple[float, float]:
    marks = [
        time.perf_counter() for _ in hugging_face_updates(ModelSpec(BERT), batch, length, "cpu", UPDATES, autocast)
    ]
    return batch / statistics.median(b - a for a, b in itertools.pairwise(marks)), peak_memory_gb()


def _turns(batch: int, length: int) -> dict[str, list[tuple[float, float]]]:
    """Each contender's sequences/s and peak GB in each turn. The first turn finds the peer's quicker type."""
    flags = *RECIPE, "--generated-data", "--batch-size", batch, "--sequence-length", length
    first, autocast = max((isolated(hugging_face, batch, length, cast), cast) for cast in {False, HAS_BF16})
    turns: dict[str, list[tuple[float, float]]] = {"peer": [], "auto": [], "int8": []}
    for turn in range(TURNS):
        turns["peer"].append(isolated(hugging_face, batch, length, autocast) if turn else first)
        for dtype in "auto", "int8":
            summary = briskbert(*flags, "--dtype", dtype)
            turns[dtype].append((summary["samples_per_s"], summary["peak_memory_gb"]))
    return turns


def _shape_rows(chart: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    for batch, length in SHAPES:
        turns, row = _turns(batch, length), [f"{batch} x {length}"]
        rates = {name: [rate for rate, _ in measured] for name, measured in turns.items()}
        medians = {name: statistics.median(measured) for name, measured in rates.items()}
        for name, measured in turns.items():
            row.append(f"{medians[name]:.3g} ({max(memory for _, memory in measured):.1f} GB)")
            if name != "peer":
                row.append(ratio_with_range(rates[name], rates["peer"]))
        limit = isolated(best_product_rate) / model_flops(ModelSpec(BERT), 1, length, 20 * length // 128)
        chart[row[0]] = {"transformers": medians["peer"] / limit, "briskbert": medians["auto"] / limit}
        yield [*row, f"{limit:.3g}", f"{medians['auto'] / limit:.0%}"]


def _seconds_to_first_update(*flags: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with subprocess.Popen(command(*flags), cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr or () if "Training for" in line)
            process.kill()
        return time.perf_counter() - started


def rates_in_turns(corpus: str) -> dict[str, float]:
    """Tokens/s, with the making of the examples. The cases take turns, against a drift in the machine's speed."""
    from briskbert.backends.training import Step, compile_session
    from briskbert.config.resolve import make_options
    from briskbert.training.run import run_spec_of
    from briskbert.training.setup import set_up

    keep_freed_pages()
    old = {"defaults": "2020", "num_layers": 12, "batches_per_step": 1, "gradient_accumulation_factor": 128}
    cases: dict[str, dict[str, Any]] = {
        "generated": {"config": "pretrain_base", "batch_size": 32, "generated_data": True},
        "text": {"config": "pretrain_base", "batch_size": 32, "input_files": corpus, "vocab_file": BASE},
        "2020": old | {"generated_data": True, "dtype": "AUTO"},
    }
    plans = {name: run_spec_of(set_up(make_options(device="cpu", **values), None)) for name, values in cases.items()}
    sessions: dict[str, Any] = {name: compile_session(run_spec) for name, run_spec in plans.items()}
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for step, name in enumerate(["generated", *["generated", "text"] * 2, "2020", *["generated", "text"] * 2]):
        plan, dataset, started = plans[name].plan, plans[name].dataset, time.perf_counter()
        assert plan and dataset
        (examples,) = plan.updates(dataset, step)
        sessions[name].run(Step([examples], 1e-6))
        rates[name] += [sum(map(len, examples)) / (time.perf_counter() - started)] * (step > 0)
    return {name: statistics.harmonic_mean(measured) for name, measured in rates.items()}


def other_rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.txt")
        corpus.write_bytes(((ROOT / "sample_data/corpus/train.txt").read_bytes() + b"\n") * 20)
        rates = isolated(rates_in_turns, str(corpus))
        for name, case in ("text", "Real text"), ("2020", "2020's batch 1 with accumulation 128"):
            yield [case, f"{rates[name] / rates['generated']:.0%} of the tokens/s of generated rows at 32 x 128"]
        seconds = _seconds_to_first_update(*RECIPE, "--input-files", corpus, "--vocab-file", BASE)
        yield ["From the command to the first update, with a warm cache", f"{seconds:.1f} s"]


def draw_chart(chart: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate({"transformers": "0.45", "briskbert": "C0"}.items()):
        rows, shares = (
            [row + 0.36 * (place - 0.5) for row in range(len(chart))],
            [100 * case[name] for case in chart.values()],
        )
        labels = [f"{name}, {share:.0f}%" for share in shares]
        axes.bar_label(axes.barh(rows, shares, 0.34, color=colour), labels, label_type="center", color="white")
    axes.set_yticks(range(len(chart)), list(chart))
    axes.set(xlim=(0, 100), xlabel="Share of the matrix-multiply limit, %")
    axes.set_title(f"BERT-base pretraining: {cpu_name()}, {usable_cores()} cores", fontsize=10)
    axes.invert_yaxis()
    save_figure(figure, path)


def main() -> None:
    chart: dict[str, dict[str, float]] = {}
    header = "Batch x length", "transformers", "briskbert", "Ratio", "In int8", "Ratio", "Limit", "Share of the limit"
    print_table("BERT-base pretraining, sequences/s", header, _shape_rows(chart))
    draw_chart(chart, ROOT / "build" / "training.svg")
    print_table("The same model; the chart is in build/training.svg", ("Case", "Result"), other_rows())
