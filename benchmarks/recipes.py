"""pretrain_tiny against pretrain_modern_tiny at equal time, and each one's model fine-tuned on Banking77.

The two run at the same time, with one thread each, so a drift in the machine's speed touches both alike. They have the
same vocabulary, length and batch, and are scored with 15% masked. The time is that of the updates. It needs
text/wiki.train.txt, text/wiki.valid.txt and intents/banking77 in the folder BENCH_DATA.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import RANDOM_HEAD, ROOT, briskbert, print_table, run_in
from briskbert.data.examples import Array
from briskbert.report.history import read_history
from briskbert.report.plots import save_figure

CLASSIC, MODERN = "pretrain_tiny", "pretrain_modern_tiny"
UPDATES, SEEDS = 5000, (1, 2, 3)


def _pretrain(data: Path, folder: Path, updates: dict[str, int]) -> None:
    files = "--input-files", data / "text/wiki.train.txt", "--validation-files", data / "text/wiki.valid.txt"

    def run(preset: str) -> None:
        length = "--training-steps", updates[preset], "--steps-per-validation", 200
        run_in(folder / preset, "--config", preset, *files, *length, "--threads", 1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, updates))


def _seconds(folder: Path) -> Array:
    """Of each update."""
    return read_history(folder / "run").metrics["seconds"][1]


def _curve(folder: Path) -> tuple[Array, Array]:
    """Seconds, and the validation loss after them."""
    steps, losses = read_history(folder / "run").validation["mlm_loss"]
    return _seconds(folder).cumsum()[steps.astype(int) - 1], losses


def _accuracy(data: Path, folder: Path) -> float:
    banking = data / "intents/banking77"
    files = "--input-files", banking / "train.csv", "--validation-files", banking / "test.csv"
    flags = "--task", "classification", "--init-from", folder / "run", *files, "--threads", 1, *RANDOM_HEAD
    return statistics.mean(briskbert(*flags, "--seed", seed)["scores"]["accuracy"] for seed in SEEDS)


def _draw(curves: dict[str, tuple[Array, Array]]) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (preset, curve), colour in zip(curves.items(), ("0.45", "C0"), strict=True):
        axes.plot(*curve, color=colour, label=preset)
    axes.set(xlabel="Seconds of training on one core", ylabel="Validation MLM loss", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, ROOT / "build" / "recipes.svg")


def _rows(data: Path, folder: Path) -> Iterator[list[str]]:
    _pretrain(data, folder / "trial", {CLASSIC: 200, MODERN: 200})
    classic, modern = (np.median(_seconds(folder / "trial" / preset)) for preset in (CLASSIC, MODERN))
    updates = {CLASSIC: UPDATES, MODERN: int(UPDATES * classic / modern)}
    _pretrain(data, folder, updates)
    curves = {preset: _curve(folder / preset) for preset in updates}
    _draw(curves)
    with ThreadPoolExecutor(2) as pool:
        accuracies = list(pool.map(lambda preset: _accuracy(data, folder / preset), updates))
    for (preset, (seconds, losses)), accuracy in zip(curves.items(), accuracies, strict=True):
        reached = seconds[losses <= curves[CLASSIC][1][-1]]
        when = f"{reached[0]:.0f}" if len(reached) else "never"
        yield [preset, f"{updates[preset]:,}", f"{seconds[-1]:.0f}", f"{losses[-1]:.3f}", when, f"{accuracy:.2%}"]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print("\nThe recipes' table needs BENCH_DATA.")
        return
    header = "Preset", "Updates", "Seconds", "MLM loss", "Seconds to the classic's last loss", "Banking77"
    with tempfile.TemporaryDirectory() as folder:
        rows = _rows(Path(os.environ["BENCH_DATA"]).resolve(), Path(folder))
        print_table("Two recipes at equal time; the curves are in build/recipes.svg", header, rows)
