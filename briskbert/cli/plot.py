"""Draw the loss, learning rate, throughput and scores of one or several runs, and the latencies of inference.

  briskbert plot RUN
  briskbert plot RUN OTHER-RUN --output compared.svg

An earlier plot is replaced, and no other file.
"""

from collections.abc import Sequence
from pathlib import Path

from briskbert.base.files import user_path
from briskbert.config.flags import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plot", __doc__, usage="%(prog)s RUN ... [--output FILE]")
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="A run folder, which may still be in use."
    )
    parser.add_argument(
        "-o", "--output", type=user_path, default=Path("plot.png"), metavar="FILE", help="A PNG or SVG. [plot.png]"
    )
    parsed = parser.parse(arguments)

    from briskbert.report.history import doubt_about_rows, read_history
    from briskbert.report.plots import runs_figure, save_figure

    runs = [read_history(path) for path in parsed.runs]
    save_figure(runs_figure(runs), parsed.output)
    if doubt := doubt_about_rows(runs):
        print(f"{doubt} `compare` scores classifiers on the same ones.")
    print(f"The plot is in {parsed.output}.")
