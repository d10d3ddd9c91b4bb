"""Pretrain, fine-tune or benchmark BERT and its family.

  briskbert --config pretrain_tiny
  briskbert --config pretrain_base --input-files corpus/

Flags beat the preset, which beats the defaults in [brackets].
"""

from collections.abc import Sequence

from briskbert.base.version import __version__
from briskbert.cli import COMMANDS
from briskbert.cli.common import start
from briskbert.config.flags import Parser, options_from


def main(arguments: Sequence[str]) -> None:
    commands = "".join(f"\n  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        "", f"{__doc__}\nCommands, each with its own --help:{commands}", usage="%(prog)s [command] [options]"
    )
    parser.add_argument("--version", action="version", version=f"briskbert {__version__}")
    parser.add_options()
    options = options_from(parser.parse(arguments, COMMANDS))
    start(options)

    from briskbert.job.run import run

    run(options)
