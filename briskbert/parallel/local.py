"""Starts further processes on this machine. The caller is process 0, which gets signals and reports all errors."""

import dataclasses
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch.multiprocessing

from briskbert.base.cores import unbound_children
from briskbert.base.errors import InputError, ReportedElsewhere, RunError, whole_reason
from briskbert.parallel.faults import GRACE_SECONDS, ProcessLost, end_now, lost_message
from briskbert.parallel.launchers import Place

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def end_with_parent(parent: int) -> None:
    """Ends this process when the one that started it is gone, so that a kill leaves none behind."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def local_processes(size: int, work: Callable[[Place], object]) -> Iterator[Place]:
    """Starts processes 1 to size - 1 on `work`, and yields the caller's own place.

    They send their errors through pipes, as `ProcessContext.join` gives only the text of a traceback.
    """
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="briskbert-") as folder:
        leader = Place(0, size, f"file://{folder}/store", by_launcher=False)
        receivers, senders = zip(*(torch.multiprocessing.Pipe(duplex=False) for _ in range(1, size)), strict=True)
        arguments = leader, senders, os.getpid(), work
        with unbound_children():
            processes = torch.multiprocessing.spawn(_run, arguments, size - 1, join=False).processes
        failure, done = futures.Future[Exception](), threading.Event()

        def watch() -> None:
            """The caller does not notice a loss while it waits for the first meeting, or for NCCL."""
            while not done.wait(0.2) and not failure.done():
                if error := _first_cause(processes, receivers):
                    failure.set_result(error)
            if not done.wait(2 * GRACE_SECONDS):
                end_now(failure.result())

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield leader
        except ProcessLost as lost:
            raise (failure.result() if futures.wait([failure], GRACE_SECONDS).done else lost) from None
        finally:
            done.set()
            watcher.join()
            for process in processes:  # They hold nothing that needs saving.
                process.kill()
                process.join()


def _run(index: int, leader: Place, pipes: Sequence[Connection], parent: int, work: Callable[[Place], object]) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        work(dataclasses.replace(leader, rank=index + 1))
    except ReportedElsewhere:
        return
    except BaseException as error:
        message = str(error)
        if not isinstance(error, InputError | RunError | OSError | KeyboardInterrupt):
            sys.excepthook(type(error), error, error.__traceback__)
            message = lost_message(f"{type(error).__name__}: {whole_reason(error)}")
        if not isinstance(error, KeyboardInterrupt):
            kind = next((kind for kind in (ProcessLost, InputError) if isinstance(error, kind)), RunError)
            pipes[index].send(kind(f"process {index + 1}: {message[:4000]}"))  # It must fit, as nobody reads yet.
        sys.stderr.flush()
        os._exit(1)  # The clean-up at exit would wait for the others.


def _first_cause(processes: Sequence[BaseProcess], pipes: Sequence[Connection]) -> Exception | None:
    """A process's own error comes before another's report that it has lost that process."""
    errors: list[Exception] = []
    for rank, (process, pipe) in enumerate(zip(processes, pipes, strict=True), 1):
        if status := process.exitcode:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            how += ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            errors.append(pipe.recv() if pipe.poll() else RunError(lost_message(f"Process {rank} of the job {how}")))
    return min(errors, key=lambda error: isinstance(error, ProcessLost), default=None)
