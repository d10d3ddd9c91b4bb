"""The command line. A command's heavy imports wait until its arguments are parsed, so that --help is quick."""

import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from briskbert.base import errors
from briskbert.base.printing import printable

# Each is a module here, with `main(arguments)`. With no command, `train` runs.
COMMANDS = {
    "prepare": "tokenise data ahead of training",
    "predict": "label, tag or embed texts, answer questions or fill masks",
    "serve": "answer over HTTP, to OpenAI's, Cohere's and Hugging Face's clients",
    "convert": "write a checkpoint in another format",
    "inspect": "show what a data file, checkpoint or run folder holds",
    "compare": "say whether one classifier is better than another, and where they differ",
    "plot": "draw the loss, speed and scores of runs",
    "schedule": "write or plot a learning-rate schedule",
    "sweep": "repeat a run over learning rates, checkpoints or batch sizes",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 bad options or input, 1 anything else."""
    if arguments is not None:
        return _run(arguments)
    status = 1
    try:
        status = _run(sys.argv[1:])
    except Exception:
        traceback.print_exc()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # A job that this process left in error. NCCL's clean-up at exit would wait for the other processes.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Python's last collection, as it exits, would take a tenth as long as a whole `predict`.
    return status


def _run(arguments: Sequence[str]) -> int:
    if sys.platform == "win32":
        return _fail("it runs on Linux and macOS. On Windows, use WSL.", 1)
    arguments = list(arguments)
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "train"
    for stream in sys.stdin, sys.stdout:  # whatever the locale, as the files are
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with errors.needing_full_install(
            "Training, scoring or timing a model" if command == "train" else f"This use of `{command}`"
        ):
            import_module(f"briskbert.cli.{command}").main(arguments)
    except errors.InputError as error:
        return _fail(str(error), 2)
    except errors.RunError as error:
        return _fail(str(error), 1)
    except errors.ReportedElsewhere as error:
        return error.status
    except BrokenPipeError:  # a reader such as `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error}. Check the disk's free space and permissions; finished checkpoints are whole.", 1)
    except (MemoryError, RuntimeError) as error:
        if not errors.is_out_of_memory(error):
            raise
        advice = "Lower --micro-batch-tokens, add --recompute, or use less data at once."
        return _fail(f"out of memory ({errors.first_line(error)}). {advice}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted.", 1)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"briskbert: error: {printable(message)}", file=sys.stderr)
    return status
