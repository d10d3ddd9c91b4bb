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

from briskbert.base.errors import InputError, ReportedElsewhere, RunError
from briskbert.parallel.launchers import Place
from briskbert.parallel.world import ProcessLost, lost_message

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 10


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
            multiprocessing.connection.wait([process.sentinel for process in processes], _GRACE_SECONDS)
            raise _failure(processes, folder) or lost from None
        finally:
            done.set()
            watcher.join()
            for process in processes:  # they hold nothing that needs saving
                process.kill()
                process.join()


def _place(rank: int, size: int, folder: Path) -> Place:
    return Place(rank, size, f"file://{folder / 'store'}")


def _help(index: int, size: int, folder: Path, parent: int, work: Callable[[Place], object]) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        work(_place(index + 1, size, folder))
    except (ProcessLost, ReportedElsewhere, KeyboardInterrupt):
        pass
    except (InputError, RunError, OSError) as error:
        (folder / f"{index + 1}.{'input' if isinstance(error, InputError) else 'run'}").write_text(str(error), "utf-8")
        sys.exit(1)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _failure(processes: Sequence[BaseProcess], folder: Path) -> Exception | None:
    for rank, process in enumerate(processes, 1):
        for kind, error in ("input", InputError), ("run", RunError):
            if (report := folder / f"{rank}.{kind}").exists():
                return error(report.read_text("utf-8"))
        if status := process.exitcode:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            hint = ", perhaps for lack of memory" * (status == -signal.SIGKILL)
            return RunError(lost_message(f"Process {rank} of the job {how}{hint}"))
    return None


def _watch(processes: Sequence[BaseProcess], folder: Path, done: threading.Event) -> None:
    """The caller does not notice a loss while it waits for the first meeting, or for NCCL."""
    while not done.wait(0.5):
        if (failure := _failure(processes, folder)) and not done.wait(_GRACE_SECONDS):
            print(f"briskbert: error: {failure}", file=sys.stderr, flush=True)
            os._exit(1)
