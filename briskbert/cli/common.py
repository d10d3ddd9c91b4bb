"""What the commands share."""

import os
import sys

from briskbert.base.cores import wait_briefly
from briskbert.base.log import enable_progress_bars, setup_logging
from briskbert.config.options import Options

# The options of a command that opens a model without training it.
MODEL_KEYS = (
    *("init_from", "remove_prefix", "remap_prefix", "vocab_file", "do_lower_case", "strip_accents", "vocab_length"),
    *("attention_heads", "activation_type", "relu_leak", "layer_norm_eps", "max_positional_length"),
    *("sequence_length", "log_level"),
)
# Those of a command that answers, with their lines for its short help.
DEVICE_KEYS = "backend", "device", "dtype", "kernels", "threads"
DEVICE_HELP = {
    "--dtype TYPE": "FLOAT, BFLOAT16, FLOAT16, or on a CPU INT8. [AUTO]",
    "--device DEVICE": "cpu or cuda. [auto]",
    "--threads N": "CPU threads. [the usable cores]",
}


def start(options: Options) -> None:
    """Set up the log and the libraries' threads, before any of them is imported."""
    setup_logging(options.report.log_level)
    enable_progress_bars(not options.report.disable_progress_bar)
    if options.report.disable_progress_bar or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not options.run.low_latency_inference:  # where waking a thread would show in each request
        wait_briefly()
    if options.hardware.threads:
        os.environ["RAYON_NUM_THREADS"] = str(options.hardware.threads)  # the tokenizer's
