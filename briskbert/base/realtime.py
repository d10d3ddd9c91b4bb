"""Real-time priority, asked of the kernel directly."""

import contextlib
import logging
import os
from collections.abc import Iterator

log = logging.getLogger(__name__)


def _set_all_threads(policy: int, priority: int) -> None:
    for thread in os.listdir("/proc/self/task"):  # Linux schedules each thread by itself
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(int(thread), policy, os.sched_param(priority))


@contextlib.contextmanager
def realtime_priority() -> Iterator[None]:
    """The lowest real-time priority, which is above every ordinary process and below the kernel's own threads."""
    try:
        before = os.sched_getscheduler(0), os.sched_getparam(0).sched_priority
        _set_all_threads(os.SCHED_RR, os.sched_get_priority_min(os.SCHED_RR))
    except (OSError, AttributeError) as refusal:
        log.warning(
            f"--realtime-scheduler was refused ({refusal}), so the run has ordinary priority. "
            "It needs Linux, and CAP_SYS_NICE or `ulimit -r 1`."
        )
        before = None
    else:
        log.info("Running at real-time priority.")
    try:
        yield
    finally:
        if before:
            _set_all_threads(*before)
