"""Tokenise data into the cache, as training with the same options would, and stop there."""

import logging
from collections.abc import Sequence

from briskbert.cli.common import start
from briskbert.config.flags import Parser, options_from

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__)
    parser.add_options()
    options = options_from(parser.parse(arguments))
    start(options)

    from briskbert.job.setup import set_up, starting_checkpoint

    job = set_up(options, starting_checkpoint(options))
    log.info(
        "Random data needs no preparing." if options.random_data else f"The data is ready, in {job.task.cache.root}."
    )
