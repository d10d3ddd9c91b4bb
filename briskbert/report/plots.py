"""Pictures, as PNG or SVG."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from briskbert.base.errors import InputError
from briskbert.base.files import atomic
from briskbert.base.ownership import in_the_way
from briskbert.base.printing import printable
from briskbert.base.rounding import divide_up
from briskbert.base.text import read_head
from briskbert.config.declare import Schedule
from briskbert.data.examples import Array
from briskbert.report.history import History, doubt_about_rows

_MARK = "A plot by briskbert"  # in the picture's metadata, so that the next plot may replace it
_POINTS = 200  # of a curve, each the mean over a run of steps
_SCORES = (
    "mlm_accuracy",
    "nsp_accuracy",
    "exact_match",
    "accuracy",
    "f1",
    "micro_f1",
    "matthews",
    "pearson",
    "spearman",
    "recall_at_1",
)
_MOST_BARS = 12


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"{path}: a plot is a PNG or an SVG. End its name in .png or .svg.")
    if os.path.lexists(path) and not (path.is_file() and _MARK.encode() in read_head(path)):
        raise in_the_way(path, "name for the plot")
    kind = path.suffix[1:].lower()
    with atomic(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # of a run's name, in a script that the font lacks
        figure.savefig(scratch, format=kind, dpi=130, metadata={"Software" if kind == "png" else "Creator": _MARK})


def plot_schedule(schedule: Schedule, path: Path, logarithmic: bool) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.step(list(schedule), list(schedule.values()), where="post")
    axes.set(xlabel="Step", ylabel="Learning rate", yscale="log" if logarithmic else "linear")
    axes.grid(alpha=0.3)
    save_figure(figure, path)


def runs_figure(runs: Sequence[History]) -> Figure:
    """A panel for each thing that any of the runs has, and a colour for each run."""
    panels: list[Callable[[Axes, Sequence[History]], None]] = []
    if any("learning_rate" in run.metrics for run in runs):
        panels += [_loss, _learning_rate]
    if any("seconds" in run.metrics for run in runs):
        panels.append(_throughput)
    panels += [partial(_score, name) for name in _SCORES if any(_scores_of(run, name).size for run in runs)]
    if any(_final(run, "reliability", list) for run in runs):
        panels.append(_reliability)
    if any(_final(run, "coverage", list) for run in runs):
        panels.append(_coverage)
    if classes := _final(runs[0], "per_class", dict):
        panels.append(partial(_worst_classes, classes))
    if _final(runs[0], "confused", list):
        panels.append(_confusions)
    if any("latencies_ms" in run.metrics for run in runs):
        panels.append(_latency)
    if not panels:
        raise InputError(f"{runs[0].folder}: the run has not finished a step yet. Plot it once it has.")
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = divide_up(len(panels), columns)
    figure = Figure(figsize=(4.6 * columns, 3.1 * rows + 0.4), layout="constrained")
    for number, draw in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
        draw(axes, runs)
    marks = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
    legend = figure.legend(marks, ["run"] * len(runs), loc="outside upper center", ncols=4, frameon=False)
    names = [run.folder.resolve().name for run in runs]
    for text, run, name in zip(legend.get_texts(), runs, names, strict=True):
        text.set(text=printable(name if names.count(name) == 1 else str(run.folder)), parse_math=False)
    if doubt := doubt_about_rows(runs):
        figure.supxlabel(doubt, color="firebrick", fontsize=10)
    return figure


def _curve(axes: Axes, index: int, points: Array | None, title: str) -> None:
    axes.set(title=title, xlabel="Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if points is not None:
        means = np.array([part.mean(1) for part in np.array_split(points, min(_POINTS, points.shape[1]), axis=1)])
        axes.plot(*means.T, color=f"C{index}", linewidth=1.2, marker="." if len(means) == 1 else "")


def _loss(axes: Axes, runs: Sequence[History]) -> None:
    for index, run in enumerate(runs):
        _curve(
            axes, index, run.metrics.get("loss") if "learning_rate" in run.metrics else None, "Loss (dots: validation)"
        )
        if parts := [run.validation[name] for name in ("loss", "mlm_loss", "nsp_loss") if name in run.validation]:
            axes.plot(parts[0][0], sum(part[1] for part in parts), "o", color=f"C{index}", markeredgecolor="black")


def _learning_rate(axes: Axes, runs: Sequence[History]) -> None:
    for index, run in enumerate(runs):
        _curve(axes, index, run.metrics.get("learning_rate"), "Learning rate")
    axes.ticklabel_format(axis="y", scilimits=(0, 0))
    axes.set_ylim(bottom=0)


def _throughput(axes: Axes, runs: Sequence[History]) -> None:
    for index, run in enumerate(runs):
        if "seconds" in run.metrics:
            steps, seconds = run.metrics["seconds"]
            _curve(axes, index, np.stack([steps, run.metrics["tokens"][1] / seconds]), "Tokens per second")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def _scores_of(run: History, name: str) -> Array:
    """By step, or just the final one."""
    final = run.summary.get("scores", {}).get(name)
    return run.validation.get(name, np.empty((2, 0)) if final is None else np.array([[0], [final]]))


def _score(name: str, axes: Axes, runs: Sequence[History]) -> None:
    scores = {index: curve for index, run in enumerate(runs) if (curve := _scores_of(run, name)).size}
    if any(curve.shape[1] > 1 for curve in scores.values()):
        for index, curve in scores.items():
            axes.plot(*curve, "o-", color=f"C{index}", markersize=4)
        _curve(axes, 0, None, name)
    else:
        values, colours = [curve[1, 0] for curve in scores.values()], [f"C{index}" for index in scores]
        axes.bar_label(axes.bar(range(len(values)), values, 0.6, color=colours), fmt="%.3g")
        axes.set(title=name, xticks=[], xlim=(-1, len(values)), ymargin=0.12)


def _final(run: History, name: str, kind: type) -> Any:
    value = run.summary.get("scores", {}).get(name)
    return value if isinstance(value, kind) else kind()


def _reliability(axes: Axes, runs: Sequence[History]) -> None:
    """A dot's area follows its number of answers."""
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8, linestyle="--")
    for index, run in enumerate(runs):
        if curve := _final(run, "reliability", list):
            expected, right, counts = np.array(curve).T
            axes.plot(expected, right, color=f"C{index}", linewidth=1, label=f"ece {_final(run, 'ece', float):.3f}")
            axes.scatter(expected, right, 6 + 150 * counts / counts.sum(), f"C{index}", clip_on=False)
    axes.set(title="Reliability", xlabel="Probability", ylabel="Share that is right", xlim=(0, 1), ylim=(0, 1))
    axes.legend(fontsize=7, frameon=False, loc="upper left")


def _coverage(axes: Axes, runs: Sequence[History]) -> None:
    for index, run in enumerate(runs):
        points = [
            (row["answered"], row["answered_accuracy"]) for row in _final(run, "coverage", list) if row["answered"]
        ]
        axes.plot(*zip(*points, strict=True), marker="o", color=f"C{index}", markersize=4, clip_on=False)
    axes.set(title="Answering only the surest", xlabel="Share answered", ylabel="Accuracy", xlim=(0, 1))


def _name_bars(axes: Axes, names: Sequence[str], title: str) -> None:
    axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=7)
    axes.set(title=title, ylim=(len(names) - 0.5, -0.5))


def _whose(runs: Sequence[History]) -> str:
    return " (first run)" if len(runs) > 1 else ""


def _short(name: str) -> str:
    return printable(name if len(name) <= 26 else f"{name[:25]}…")


def _worst_classes(classes: dict[str, dict[str, float]], axes: Axes, runs: Sequence[History]) -> None:
    """Those of the first run."""
    names = sorted(classes, key=lambda name: classes[name]["f1"])[:_MOST_BARS]
    axes.barh(range(len(names)), [classes[name]["f1"] for name in names], 0.7, color="C0", alpha=0.5, label="F1")
    for score, marker in ("precision", "o"), ("recall", "x"):
        axes.plot([classes[name][score] for name in names], range(len(names)), marker, color="C0", ms=4, label=score)
    axes.set_xlim(-0.02, 1.02)
    axes.legend(fontsize=7, ncols=3, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.1))
    _name_bars(
        axes, list(map(_short, names)), ("Lowest F1" if len(classes) > len(names) else "By class") + _whose(runs)
    )


def _confusions(axes: Axes, runs: Sequence[History]) -> None:
    labels, confused = _final(runs[0], "labels", list), _final(runs[0], "confused", list)[: _MOST_BARS * 2 // 3]
    axes.bar_label(axes.barh(range(len(confused)), [count for *_, count in confused], 0.7, color="C0"), fontsize=7)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.margins(x=0.12)
    names = [f"{_short(labels[truth])}\nas {_short(labels[taken_for])}" for truth, taken_for, _ in confused]
    _name_bars(axes, names, "Commonest confusions" + _whose(runs))


def _latency(axes: Axes, runs: Sequence[History]) -> None:
    latencies = {
        index: run.metrics["latencies_ms"][1] for index, run in enumerate(runs) if "latencies_ms" in run.metrics
    }
    edges = np.histogram_bin_edges(np.concatenate(list(latencies.values())), 60).tolist()
    for index, values in latencies.items():
        axes.hist(values, edges, color=f"C{index}", alpha=0.7)
        for share, style in (50, "--"), (99, ":"):
            axes.axvline(float(np.percentile(values, share)), color=f"C{index}", linestyle=style)
    axes.set(title="Latency (lines: p50 and p99)", xlabel="Milliseconds", ylabel="Requests")
