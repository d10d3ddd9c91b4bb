"""Further processes on this machine. The caller is process 0, so it gets the user's signals and speaks for all."""

import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch.multiprocessing

from briskbert.base.errors import InputError, ReportedElsewhere, RunError, whole_reason
from briskbert.parallel.faults import GRACE_SECONDS, ProcessLost, end_now, lost_message
from briskbert.parallel.launchers import Place

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_REPORTS = {"input": InputError, "run": RunError, "lost": ProcessLost}


def end_with_parent(parent: int) -> None:
    """So that no process is left behind when the one that started it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def helpers(size: int, work: Callable[[Place], object]) -> Iterator[Place]:
    """Start processes 1 to size - 1 on `work`, and give the caller's own place."""
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="briskbert-") as name:
        folder, done = Path(name), threading.Event()
        arguments = size, folder, os.getpid(), work
        processes = torch.multiprocessing.spawn(_help, arguments, size - 1, join=False).processes
        watcher = threading.Thread(target=_watch, args=(processes, folder, done), daemon=True)
        watcher.start()
        try:
            yield _place(0, size, folder)
        except ProcessLost as lost:
            multiprocessing.connection.wait([process.sentinel for process in processes], GRACE_SECONDS)
            raise _failure(processes, folder) or lost from None
        finally:
            done.set()
            watcher.join()
            for process in processes:  # they hold nothing that needs saving
                process.kill()
                process.join()


def _place(rank: int, size: int, folder: Path) -> Place:
    return Place(rank, size, f"file://{folder / 'store'}", by_launcher=False)


def _help(index: int, size: int, folder: Path, parent: int, work: Callable[[Place], object]) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        work(_place(index + 1, size, folder))
    except ReportedElsewhere:
        return
    except BaseException as error:
        kind = "lost" if isinstance(error, ProcessLost) else "input" if isinstance(error, InputError) else "run"
        message = str(error)
        if not isinstance(error, InputError | RunError | OSError | KeyboardInterrupt):
            sys.excepthook(type(error), error, error.__traceback__)
            message = lost_message(f"{type(error).__name__}: {whole_reason(error)}")
        if not isinstance(error, KeyboardInterrupt):
            (folder / f"{index + 1}.{kind}").write_text(f"process {index + 1}: {message}", "utf-8")
        sys.stderr.flush()
        os._exit(1)  # as the clean-up at exit would wait for the others


def _failure(processes: Sequence[BaseProcess], folder: Path) -> Exception | None:
    """The first cause: a process's own error comes before another's report that it has lost that process."""
    failures: list[Exception] = []
    for rank, process in enumerate(processes, 1):
        if not (status := process.exitcode):
            continue
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        reports = [_REPORTS[path.suffix[1:]](path.read_text("utf-8")) for path in folder.glob(f"{rank}.*")]
        failures += reports or [RunError(lost_message(f"Process {rank} of the job {how}{hint}"))]
    return min(failures, key=lambda failure: isinstance(failure, ProcessLost), default=None)


def _watch(processes: Sequence[BaseProcess], folder: Path, done: threading.Event) -> None:
    """The caller does not notice a loss while it waits for the first meeting, or for NCCL."""
    while not done.wait(0.5):
        if _failure(processes, folder) and not done.wait(2 * GRACE_SECONDS):
            end_now(_failure(processes, folder))
