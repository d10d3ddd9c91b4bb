"""The errors that end a command with one message and no traceback. A missing library is one of them."""

import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# The modules of pyproject.toml's dependencies that light/pyproject.toml leaves out.
_BEYOND_LIGHT = {"matplotlib", "onnx", "scipy", "sentencex", "sklearn", "tensorboard", "torch"}


class InputError(Exception):
    """Bad options or input. The message names the file, the place and the remedy. Exit status 2."""


class SharedRefusal(InputError):
    """Every process of the job knows of it, and stops at the same place."""


class RunError(Exception):
    """A run that cannot go on although its input is sound. Exit status 1."""


class ReportedElsewhere(Exception):
    """Another process of the job prints the message. This one only ends, with this status."""

    def __init__(self, status: int) -> None:
        self.status = status


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.75)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def some_of(items: Sequence[object], most: int = 5) -> str:
    """The first few items, and a count of the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(str(item) for item in items[:most]) + rest


def first_line(error: BaseException) -> str:
    """A library's complaint, cut to what fits inside one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def whole_reason(error: BaseException) -> str:
    """The first and the last line of a long complaint. NCCL, for one, gives its reason last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ... ".join(line[:400].rstrip(".") for line in dict.fromkeys([lines[0], lines[-1]]))


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch says so in a RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.split(".")[0].replace("_", "-")
        raise InputError(f"{purpose} needs briskbert's `{extra}` extra. Run `pip install {package}`.") from None


@contextmanager
def needing_full_install(purpose: str) -> Iterator[None]:
    """Turns a failed import of what the light install lacks into a message that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _BEYOND_LIGHT:
            raise
        raise InputError(f"{purpose} needs the full install. Run `pip install .` in briskbert's checkout.") from None
