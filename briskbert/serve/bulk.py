"""`predict` over any number of requests: in blocks, with progress, and so that a stopped job can go on."""

import contextlib
import itertools
import logging
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError, RunError, first_line, import_extra, is_out_of_memory
from briskbert.base.files import to_json
from briskbert.base.log import Progress
from briskbert.base.process import handling_signals
from briskbert.base.text import open_bytes, plain_suffix
from briskbert.data.examples import digest_of
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.serve.model import Model
from briskbert.serve.output.answer_rows import AnswerRows
from briskbert.serve.output.partial import PartialOutput
from briskbert.serve.processors.base import Answer
from briskbert.serve.requests import Request
from briskbert.serve.row_counts import RowCounts
from briskbert.serve.zero_shot import ZeroShot

log = logging.getLogger(__name__)

BLOCK_REQUESTS, _BLOCK_CHARACTERS = 256, 2**18
Block = Sequence[Request]
Answered = list[tuple[Request, Answer]]
Share = Callable[[Request, int], float | None]  # how much of the input is done with a request, and so many in all


@dataclass
class Answering:
    """Gives each block with its answers, and counts the rows that need a word at the end."""

    model: Model
    top: int | None
    zero_shot: ZeroShot | None = None
    counts: RowCounts = field(default_factory=RowCounts)

    def __call__(self, blocks: "Blocks") -> Iterator[Answered]:
        for block in blocks:
            answered = list(zip(block, self.model.answer(block, self.top, self.zero_shot), strict=True))
            for request, answer in answered:
                self.counts.add(request, answer)
            if self.counts.total == len(block) and not blocks.is_full:  # This is all of the input.
                self.counts.refuse_if_all_failed()
            yield answered
        self.counts.warn(self.model.length_option)


@dataclass(frozen=True)
class Settings:
    """What shaped the answers, by the name that a message gives it."""

    fixed: dict[str, Any]  # which a resumed job must keep
    rounding: dict[str, Any]  # which changes only the last digits


class Blocks:
    """Where a block ends follows from the requests alone, so a resumed job has the batches of an unbroken one.

    Bad input ends them early, so that the rows above it are answered, and waits in `error`.
    """

    def __init__(self, requests: Iterable[Request], size: int = BLOCK_REQUESTS) -> None:
        self._requests, self._size = iter(requests), size
        self.count = 0  # of the requests so far
        self.is_full = True  # whether the latest block would be the same with more input after it
        self.error: InputError | None = None

    def __iter__(self) -> "Blocks":
        return self

    def __next__(self) -> Block:
        block, characters = [], 0
        try:
            for request in self._requests if self.is_full else ():
                block.append(request)
                characters += sum(map(len, request.texts))
                if len(block) == self._size or characters >= _BLOCK_CHARACTERS:
                    break
            else:
                self.is_full = False
        except InputError as error:
            self.is_full, self.error = False, error
        if not block:
            raise StopIteration
        self.count += len(block)
        return block

    def raise_any_error(self) -> None:
        if self.error:
            raise self.error


def print_answers(blocks: Blocks, answering: Answering, rows: AnswerRows, share: Share | None) -> None:
    """Progress is shown if a `share` is given."""
    for answered in _with_progress(answering(blocks), blocks, share, None) if share else answering(blocks):
        lines = (to_json(line) + "\n" for pair in answered for line in rows.printed(*pair))
        try:
            print("".join(lines), end="", flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunError(f"standard output: cannot be written ({error.strerror}). Free some space.") from None
    blocks.raise_any_error()


class OutputJob:
    """Answers into a file. Whatever ends it early, its message says what is kept and how to go on."""

    def __init__(self, output: PartialOutput, blocks: Blocks, settings: Settings) -> None:
        self._output, self._blocks, self._settings = output, blocks, settings
        self._digest, self._kept = "", 0

    def run(self, answering: Answering, rows: AnswerRows, share: Share) -> None:
        output, blocks = self._output, self._blocks
        with _stopped_by_signals(), self._explained():
            last = self._pass_over_the_answered()
            output.start()
            answering.counts = RowCounts.restored(output.account["tally"]) if output.account else RowCounts()
            for answered in _with_progress(answering(blocks), blocks, share, last):
                self._digest = _digest(self._digest, [request for request, _ in answered])
                account = {"requests": blocks.count, "digest": self._digest, "tally": asdict(answering.counts)}
                account |= vars(self._settings)
                written = [row for pair in answered for row in rows.written(*pair, output.writer.lists_ids)]
                output.append(written, account if blocks.is_full else None)
                self._kept = blocks.count
            blocks.raise_any_error()
            output.finish()
        log.info(f"Wrote {output.layout.rows:,} rows to {output.writer.path}.")

    def _pass_over_the_answered(self) -> Request | None:
        """The input is read again, and must be the same as far as it was answered. Gives the last of those requests."""
        account, path = self._output.account, self._output.path
        if not account:
            return None
        again = f"Or remove {path} to start again."
        if changes := _changes(account["fixed"], self._settings.fixed):
            raise _Refusal(f"{path}: its answers were made with {changes}. Resume as it was started. {again}")
        block, self._kept = None, account["requests"]
        while self._blocks.count < account["requests"] and (block := next(self._blocks, None)):
            self._digest = _digest(self._digest, block)
        if self._digest != account["digest"]:
            self._blocks.raise_any_error()
            raise _Refusal(
                f"{path}: it answers {self._kept:,} rows, but the input no longer begins with those. "
                f"Give the same input, and the same flags for reading it. {again}"
            )
        if changes := _changes(account["rounding"], self._settings.rounding):
            log.warning(f"The answers so far were made with {changes}, so the rest may differ in the last digits.")
        log.info(f"Going on after the {self._kept:,} rows that are answered in {path}.")
        return block[-1] if block else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _Refusal:
            raise
        except (InputError, RunError) as error:
            raise type(error)(f"{error}{self._how_to_go_on()}") from None
        except OSError as error:
            trouble = f"{self._output.writer.path}: cannot be written ({error.strerror or error})."
            raise RunError(f"{trouble} Check the disk's free space.{self._how_to_go_on()}") from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"out of memory ({first_line(error)}). Lower --batch-size.{self._how_to_go_on()}") from None
        except KeyboardInterrupt:
            raise RunError(f"interrupted.{self._how_to_go_on()}") from None

    def _how_to_go_on(self) -> str:
        if not (self._kept and self._output.has_answers):
            return ""
        return f" The answers to {self._kept:,} rows are kept in {self._output.path}. To go on, add --resume."


class _Refusal(InputError):
    """Of a job to resume, whose message has its own advice."""


def _digest(before: str, block: Block) -> str:
    """Of all that the output takes from the requests."""
    kinds = [bool(each.table and each.table.kind is Format.PARQUET) for each in block]
    return digest_of(before, kinds, [(each.id, each.texts, each.row, each.origin) for each in block])


def _changes(then: dict[str, Any], now: dict[str, Any]) -> str:
    """A name with a dash is a flag's. The value of any other says nothing to the user."""

    def shown(name: str) -> str:
        if not name.startswith("--"):
            return f"another {name}"
        value = then.get(name)
        return f"no {name}" if value is None or value is False else name if value is True else f"{name} {value}"

    return ", ".join(shown(name) for name in then | now if then.get(name) != now.get(name))


def _with_progress(
    answers: Iterator[Answered], blocks: Blocks, share: Share, last: Request | None
) -> Iterator[Answered]:
    """`last` is the last request that an earlier job answered."""
    with contextlib.closing(Progress(log, share(last, blocks.count) if last else 0.0)) as progress:
        for answered in answers:
            yield answered
            progress.show(f"Answered {blocks.count:,} rows", share(answered[-1][0], blocks.count))


def _stopped_by_signals() -> contextlib.AbstractContextManager[None]:
    """SIGTERM and the like act as Ctrl-C does. One that the parent has switched off, as nohup does, stays off."""
    numbers, received = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1), itertools.count()

    def stop(_: int) -> None:
        if not next(received):  # launchers repeat the signal
            raise KeyboardInterrupt

    return handling_signals((number for number in numbers if signal.getsignal(number) != signal.SIG_IGN), stop)


class InputShare:
    """A file counts by its size, and a place in it by its line or row."""

    def __init__(self, files: Sequence[Path], reading: Reading, most_requests: int | None) -> None:
        sizes = [file.stat().st_size for file in files]
        starts = itertools.accumulate(sizes, initial=0)
        self._stretches = dict(zip(files, zip(starts, sizes, strict=False), strict=True))
        self._total, self._most = sum(sizes), most_requests
        self._reading = reading
        self._file: Path | None = None
        self._length = 0

    def __call__(self, request: Request, count: int) -> float | None:
        """`count` is that of the requests up to this one. None where there is no telling, as on standard input."""
        by_count = count / self._most if self._most else None
        if request.file is None or not self._total:
            return by_count
        if request.file != self._file:
            self._file, self._length = request.file, 0
            with contextlib.suppress(InputError):  # the reader reports damage, in its place
                self._length = _length(request.file, request, self._reading) if request.number else 0
        start, size = self._stretches[request.file]
        within = min(1, request.number / self._length) if self._length else 1 if len(self._stretches) > 1 else None
        return by_count if within is None else max((start + within * size) / self._total, by_count or 0)


def _length(file: Path, request: Request, reading: Reading) -> int:
    """In the unit of the request's `number`, or 0 if it is not known."""
    table = request.table
    kind = table.kind if table else Format.TEXT if plain_suffix(file) == ".txt" else file_format(file, reading)
    if kind in (Format.WORKBOOK, Format.JSON):  # which come as one block
        return table.rows[-1][0] if table else 0
    if kind is Format.PARQUET:
        return int(import_extra("pyarrow.parquet", "parquet", f"{file}: reading it").read_metadata(file).num_rows)
    feeds = returns = 0
    with open_bytes(file) as (content, _):
        while block := content.read(2**20):
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
    return max(feeds, returns)
