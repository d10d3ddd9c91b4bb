"""Score classifiers or regressors on the same rows, and say whether their differences are more than noise.

  briskbert compare last-week this-week
  briskbert compare last-week this-week --input-files test.csv --output changed.csv

Without files, it uses the rows that all of the runs validated or cross-validated. Each run is compared with the first.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError
from briskbert.base.files import atomic, user_path
from briskbert.base.ownership import in_the_way
from briskbert.base.printing import aligned, printable
from briskbert.cli.common import DEVICE_KEYS, start
from briskbert.config.checks import note_idle
from briskbert.config.flags import Parser, options_from

_OF_READING = "text_columns", "label_column", "label_columns", "label_names", "label_separator", "missing_labels"
_KEYS = {"input_files", *_OF_READING, "empty_labels", "encoding", "delimiter", "sheet", "header", *DEVICE_KEYS}
_MOST_SHOWN, _WIDEST_CELL = 20, 50


def main(arguments: Sequence[str]) -> None:
    parser = Parser("compare", __doc__, usage="%(prog)s RUN RUN ... [--input-files FILE ...] [--output FILE]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run folder or, with --input-files, any model.")
    parser.add_argument("-o", "--output", type=user_path, metavar="FILE", help="A new CSV of all changed rows.")
    parser.add_options(_KEYS | {"log_level"})
    parser.shorten_help({"--input-files FILE ...": "A labelled table on which every model is scored."})
    parsed = parser.parse(arguments)
    options, names = options_from(parsed, inference=True), parsed.runs
    start(options)
    if len(set(names)) < max(2, len(names)):
        raise InputError("`compare` needs two or more different runs. Name them before any --input-files.")
    if parsed.output and os.path.lexists(parsed.output):
        raise in_the_way(parsed.output, "--output")
    if parsed.output and parsed.output.suffix.lower() != ".csv":
        raise InputError(f"{parsed.output}: the changed rows are written as CSV. End the name in .csv.")

    from briskbert.report import comparison
    from briskbert.report.history import run_folder
    from briskbert.training.rescoring import rescored

    if options.data.input_files:
        scored = rescored(options, names)
    else:
        note_idle(sorted(options.flagged & _KEYS))
        scored = [comparison.stored_rows(run_folder(user_path(name)) or user_path(name)) for name in names]
    runs = comparison.common_rows(scored)
    if not runs[0] or len({type(rows[0]["truth"]) for rows in runs}) > 1:
        raise InputError("These runs scored no row in common. Give a table that none has learned in --input-files.")
    own = ", ".join(f"{len(rows):,}" for rows in scored)
    others = "" if all(len(rows) == len(runs[0]) for rows in scored) else f", of the {own} that the runs scored"
    measures = comparison.measures(runs)
    table = [[name, *(f"{measure.score(at):.4f}" for measure in measures)] for at, name in enumerate(names)]
    lines = [
        f"On the same {len(runs[0]):,} rows{others}:",
        *aligned([["run", *(each.name for each in measures)], *table]),
    ]
    lines += ["", *(comparison.verdict(measures[0], at, names) for at in range(1, len(names))), ""]
    changed = [_record(rows, names) for rows in comparison.changed_rows(runs)]
    print(*map(printable, lines + _listing(changed, parsed.output)), sep="\n")
    if parsed.output:
        _write(parsed.output, changed, names)


def _record(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    shared = {key: rows[0][key] for key in ("id", "text", "text_pair", "truth") if key in rows[0]}
    return shared | {
        f"{name}/" if name in shared else name: row["prediction"] for name, row in zip(names, rows, strict=True)
    }


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "; ".join(value) or "-" if isinstance(value, list) else value
    text = printable(" ".join(text.split()))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 1]}…"


def _listing(changed: list[dict[str, Any]], output: Path | None) -> list[str]:
    if not changed:
        return ["No answer changed."]
    lines = [f"The answer changed for {len(changed):,} {'rows' if len(changed) > 1 else 'row'}:"]
    lines += aligned([list(changed[0]), *(list(map(_cell, row.values())) for row in changed[:_MOST_SHOWN])])
    if output:
        return [*lines, f"All of them are in {output}."]
    return lines + [f"--output changed.csv lists the other {len(changed) - _MOST_SHOWN:,} too."] * (
        len(changed) > _MOST_SHOWN
    )


def _write(path: Path, changed: list[dict[str, Any]], names: Sequence[str]) -> None:
    from briskbert.serve.output.delimited import write_csv

    with atomic(path) as scratch:
        write_csv(scratch, changed, ["id", "text", "truth", *names], path.name)
