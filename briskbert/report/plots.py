"""Pictures, as PNG or SVG."""

from pathlib import Path

from matplotlib.figure import Figure

from briskbert.base.errors import InputError
from briskbert.base.files import atomic
from briskbert.config.declare import Schedule


def plot_schedule(schedule: Schedule, path: Path, logarithmic: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"{path}: a plot is a PNG or an SVG. End its name in .png or .svg.")
    figure = Figure(figsize=(7, 3.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.step(list(schedule), list(schedule.values()), where="post")
    axes.set(xlabel="Step", ylabel="Learning rate", yscale="log" if logarithmic else "linear")
    axes.grid(alpha=0.3)
    with atomic(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())
