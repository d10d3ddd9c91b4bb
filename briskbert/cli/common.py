"""What the commands share."""

import os

from briskbert.config.options import Options


def start(options: Options) -> None:
    """Set up the log and the libraries' threads, before any of them is imported."""
    from briskbert.base.progress import enable_progress_bars
    from briskbert.report.log import setup_logging

    setup_logging(options.report.log_level)
    enable_progress_bars(not options.report.disable_progress_bar)
    if options.hardware.threads:
        os.environ["RAYON_NUM_THREADS"] = str(options.hardware.threads)  # the tokenizer's
