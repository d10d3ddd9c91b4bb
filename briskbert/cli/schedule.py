"""Write a learning-rate schedule by step as a preset, or plot one. For the step s and --parameters a b c d:

exp            a * exp(-b * s)
discrete-exp   a * (1 - b) ** ((s - start) // interval)
linear         from a at the start to b at the end
cyclic-decay   a * |d + (1 - d) * sin(2 * pi * s / b)| * exp(-c * s)

briskbert schedule exp --parameters 4e-4 1e-4 --output-path rates.json --plot rates.png
briskbert schedule --config pretrain_base --plot rates.png
"""

import argparse
import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from briskbert.base.errors import InputError
from briskbert.base.files import to_json, user_path, write_json
from briskbert.base.ownership import in_the_way, json_object
from briskbert.config.declare import Schedule
from briskbert.config.flags import Parser
from briskbert.config.resolve import make_options
from briskbert.optim.schedules import Schedules

_MARK = "_briskbert"  # a key with the digest of the others, by which a file that we wrote may be replaced
# Each takes the step, the parsed arguments and its own parameters.
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "exp": lambda s, _, a, b: a * math.exp(-b * s),
    "discrete-exp": lambda s, at, a, b: a * (1 - b) ** ((s - at.start) // at.interval),
    "linear": lambda s, at, a, b: a + (b - a) * (s - at.start) / (at.end - at.start),
    "cyclic-decay": lambda s, _, a, b, c, d: a * abs(d + (1 - d) * math.sin(2 * math.pi * s / b)) * math.exp(-c * s),
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("schedule", __doc__, usage="%(prog)s FUNCTION --parameters X ... [options]")
    parser.add_argument("function", nargs="?", choices=_FUNCTIONS)
    parser.add_argument("--function", dest="named", choices=_FUNCTIONS, help="The same, as a flag.")
    parser.add_argument("--parameters", type=float, nargs="+", default=[], metavar="X")
    parser.add_argument("--config", metavar="PRESET", help="Take this preset's schedule instead.")
    for name, default in ("start", 0), ("end", 21000), ("interval", 512):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"In steps. [{default}]")
    parser.add_argument("--output-path", type=user_path, metavar="FILE", help="Default: standard output.")
    parser.add_argument("--add-argument-comment", action="store_true", help="Record these arguments in the file.")
    parser.add_argument(
        "--plot", type=user_path, nargs="?", const=Path("schedule.png"), metavar="FILE", help="A PNG or SVG."
    )
    parser.add_argument("--logscale", action="store_true", help="Plot the rate on a log scale.")
    parsed = parser.parse(arguments)
    if not 0 <= parsed.start < parsed.end or parsed.interval < 1:
        raise InputError("The steps need 0 <= --start < --end, and an --interval of at least 1.")
    schedule = _of_preset(parsed) if parsed.config else _of_function(parsed.function or parsed.named, parsed)
    content = {"lr_schedule_by_step": schedule} | (
        {"_comment": " ".join(arguments)} if parsed.add_argument_comment else {}
    )
    if parsed.output_path and os.path.lexists(parsed.output_path):
        present = json_object(parsed.output_path)
        if present != json.loads(to_json(content)) and present.pop(_MARK, None) != _digest(present):
            raise in_the_way(parsed.output_path, "--output-path")
    if parsed.plot:
        from briskbert.report.plots import plot_schedule

        plot_schedule(schedule, parsed.plot, parsed.logscale)
    if parsed.output_path:
        write_json(parsed.output_path, content | {_MARK: _digest(content)})
    elif not parsed.plot:
        print(to_json(content, indent=2))


def _digest(content: object) -> str:
    return f"{zlib.crc32(to_json(content).encode()):08x}"


def _of_function(name: str | None, parsed: argparse.Namespace) -> Schedule:
    if name is None:
        raise InputError(f"Name a function ({', '.join(_FUNCTIONS)}), or a preset in --config.")
    needed = _FUNCTIONS[name].__code__.co_argcount - 2
    if len(parsed.parameters) != needed:
        raise InputError(
            f"{name} takes {needed} --parameters, not {len(parsed.parameters)}. See briskbert schedule --help."
        )
    try:
        schedule = {
            s: _FUNCTIONS[name](s, parsed, *parsed.parameters)
            for s in range(parsed.start, parsed.end + 1, parsed.interval)
        }
    except (ArithmeticError, ValueError):
        schedule = {0: math.nan}
    if not all(0 <= rate < math.inf for rate in schedule.values()):
        raise InputError(f"With these --parameters, {name} is negative or undefined at some step. Change them.")
    return schedule


def _of_preset(parsed: argparse.Namespace) -> Schedule:
    options = make_options(parsed.config, input_files="any")  # so that it is not shortened for the sample data
    if options.optim.lr_schedule_by_epoch:
        raise InputError(
            f"{parsed.config}: its schedule is by epoch, whose steps depend on the data. Choose one by step."
        )
    steps = options.run.training_steps or parsed.end
    schedules = Schedules(options.optim, steps, steps)
    return options.optim.lr_schedule_by_step or {
        s: schedules.learning_rate(s) for s in range(0, steps, max(1, steps // 1000))
    }
