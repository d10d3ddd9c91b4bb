"""Tokenise data into the cache, as training with the same options would, and stop there.

With --output-file it also writes the 2020 application's .bin rows, masked --duplication-factor times.
"""

import logging
from collections.abc import Sequence

from briskbert.base.errors import InputError
from briskbert.base.files import user_path
from briskbert.cli.common import start
from briskbert.config.flags import Parser, options_from

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__)
    parser.add_argument("--output-file", metavar="FILE[,FILE]", help="Write .bin rows to these files.")
    parser.add_argument(
        "--pad-position-value", type=int, default=384, metavar="N", help="The position of their padding. [384]"
    )
    parser.add_options()
    parsed = parser.parse(arguments)
    options = options_from(parsed, **{"no_validation": True} if parsed.output_file else {})
    if parsed.pad_position_value < 0:
        raise InputError("--pad-position-value must be at least 0.")
    start(options)

    from briskbert.commands.write_rows import write_rows
    from briskbert.job.settle import starting_checkpoint
    from briskbert.job.setup import set_up

    job = set_up(options, starting_checkpoint(options))
    if parsed.output_file:
        write_rows(job, [user_path(name) for name in parsed.output_file.split(",")], parsed.pad_position_value)
    else:
        log.info(
            "Random data needs no preparing."
            if options.random_data
            else f"The data is ready, in {job.task.settings.cache.root}."
        )
