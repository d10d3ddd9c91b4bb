"""Repeat a run over learning rates, a folder of checkpoints or batch sizes, and tabulate the results.

  briskbert sweep --learning-rate 5e-5 1e-4 2e-4 --task classification --init-from MODEL --input-files tickets.csv
  briskbert sweep finetune --checkpoints ckpts/pretrain --config squad_base --input-files train.json
  briskbert sweep validate --checkpoints ckpts/squad --task squad --input-files dev.json
  briskbert sweep latency --batch-sizes 1 2 4 8 --config squad_base_inference

Each run gets a folder in --output-dir. The table is printed, and stored there as results.json.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError, RunError
from briskbert.base.files import natural_order, user_path
from briskbert.base.ownership import refuse_foreign, write_owned_json
from briskbert.base.printing import aligned
from briskbert.cli.common import start
from briskbert.config.catalog import OPTIONS
from briskbert.config.flags import Parser, options_from
from briskbert.config.options import Options

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("sweep", __doc__, usage="%(prog)s [finetune|validate|latency] [options]")
    parser.add_argument("mode", nargs="?", default="finetune", choices=("finetune", "validate", "latency"))
    parser.add_argument(
        "--learning-rate",
        dest="rates",
        nargs="+",
        default=[],
        metavar="X",
        help="One, or several to pick the best from.",
    )
    parser.add_argument(
        "--checkpoints", type=user_path, metavar="FOLDER", help="Searched at any depth. [--checkpoint-dir]"
    )
    parser.add_argument("--model-search-string", metavar="GLOB", help="Default: step-* folders, else .onnx files.")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], metavar="N", help="To time. [1 2 4 8]"
    )
    parser.add_argument(
        "--output-dir", type=user_path, default=Path("sweep"), metavar="FOLDER", help="For the runs. [sweep]"
    )
    parser.add_options(OPTIONS.keys() - {"learning_rate"})
    parser.shorten_help({"--config PRESET": "The options of each run. Training's flags are accepted too."})
    parsed = parser.parse(arguments)
    rates = list(dict.fromkeys(OPTIONS["learning_rate"].convert(rate, "--learning-rate") for rate in parsed.rates))
    if rates:
        parsed.learning_rate = rates[0]
    options = options_from(parsed)
    start(options)
    if len(rates) > 1:
        _sweep_rates(parsed, options, rates)
        return
    if parsed.mode == "latency":
        if min(parsed.batch_sizes) < 1:
            raise InputError("--batch-sizes must be at least 1.")
        runs = {f"batch-{size}": {"batch_size": size, "low_latency_inference": True} for size in parsed.batch_sizes}
    else:
        folder = parsed.checkpoints or user_path(options.checkpoint.checkpoint_dir)
        only_scores = {"no_training": True} if parsed.mode == "validate" else {}
        found = _checkpoints(folder, parsed.model_search_string, parsed.output_dir)
        runs = {str(path.relative_to(folder)): {"init_from": str(path), **only_scores} for path in found}

    refuse_foreign(parsed.output_dir, ["results.json"], "--output-dir")

    from briskbert.training.run import run

    table: dict[str, dict[str, Any]] = {}
    for name, changes in runs.items():
        log.info(f"Run {len(table) + 1} of {len(runs)}: {name}")
        run_folder = str(parsed.output_dir / name.replace("/", "_"))
        try:
            summary = run(options_from(parsed, run_dir=run_folder, squad_results_dir=None, **changes))
        except (InputError, RunError) as error:  # one damaged checkpoint should not cost the others' results
            log.error(f"{name}: {error}")
            table[name] = {"error": str(error)}
        else:
            table[name] = {key: score for key, score in summary["scores"].items() if isinstance(score, float)}
            if parsed.mode == "latency":
                table[name]["samples_per_s"] = summary["samples_per_s"]
                table[name] |= {f"{key}_ms": value for key, value in summary["latency_ms"].items()}
    failed = [name for name, row in table.items() if "error" in row]
    if len(failed) == len(table):
        raise InputError(table[failed[0]]["error"])
    write_owned_json(parsed.output_dir, "results.json", table, "--output-dir")
    _print(table, "run")
    if failed:
        raise RunError(f"{len(failed)} of {len(table)} runs failed. Their messages are above, and in results.json.")


def _sweep_rates(parsed: argparse.Namespace, options: Options, rates: list[float]) -> None:
    """One run makes the trials, and then trains at the best rate."""
    if parsed.mode != "finetune" or parsed.checkpoints or parsed.model_search_string or not options.trains:
        raise InputError("Several values of --learning-rate are for training one model. Give it in --init-from.")
    if options.optim.lr_schedule_by_step or options.optim.lr_schedule_by_epoch or options.model.quantization_aware:
        raise InputError("A schedule by step or epoch, or --quantization-aware, takes one --learning-rate. Keep one.")
    refuse_foreign(parsed.output_dir, ["results.json"], "--output-dir")

    from briskbert.training.run import run

    del parsed.learning_rate  # A resumed run then keeps the one that was picked.
    summary = run(
        options_from(parsed, run_dir=options.checkpoint.run_dir or str(parsed.output_dir / "best")), rates=rates
    )
    if table := summary.get("learning_rates"):
        write_owned_json(parsed.output_dir, "results.json", table, "--output-dir")
        _print(table, "learning rate")
        print(f"The best is {summary['learning_rate']:g}, and its run is {summary['run_dir']}.")


def _checkpoints(folder: Path, pattern: str | None, output: Path) -> list[Path]:
    for glob in [pattern] if pattern else ["step-*", "*.onnx"]:
        if found := [path for path in folder.rglob(glob) if not path.resolve().is_relative_to(output.resolve())]:
            return sorted(found, key=natural_order)
    raise InputError(
        f"{folder}: no checkpoints were found. Name their folder in --checkpoints, and see --model-search-string."
    )


def _print(table: dict[str, dict[str, Any]], title: str) -> None:
    columns = list(dict.fromkeys(key for row in table.values() for key in row if key not in ("error", "intervals")))
    lines = [[title, *columns]]
    lines += [[name, *(f"{row[key]:.4f}" if key in row else "-" for key in columns)] for name, row in table.items()]
    print(*aligned(lines, indent=""), sep="\n")
