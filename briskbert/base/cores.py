"""The CPUs that this process may keep busy, and how its threads use them."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from briskbert.base.machine import CGROUP, MEMBERSHIP, cgroup_folders

THREAD_LIMIT = 4096
_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def _openmp_places() -> list[set[int]]:
    """The sets of CPUs to which a loaded OpenMP runtime binds its threads, if it has been told to."""
    process = ctypes.CDLL(None)
    if not (os.environ.keys() & _BINDING_VARIABLES and hasattr(process, "omp_get_num_places")):
        return []
    places = []
    for place in range(process.omp_get_num_places()):
        cpus = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def _mac_performance_cpus() -> int:
    """An efficiency core would keep the others waiting at each barrier. It is 0 on a Mac that has only one kind."""
    count = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    name = b"hw.perflevel0.logicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def allowed_cpus() -> set[int]:
    """As PyTorch is imported, OpenMP may bind the calling thread to its first place. The others still count."""
    if sys.platform == "darwin":
        return set(range(_mac_performance_cpus() or os.cpu_count() or 1))
    cpus, places = os.sched_getaffinity(0), _openmp_places()
    return cpus.union(*places) if places and cpus == places[0] else cpus


def unbind_thread() -> None:
    """Undoes OpenMP's binding of the calling thread, which each thread and process that it starts would inherit."""
    if sys.platform == "linux" and (cpus := allowed_cpus()) != os.sched_getaffinity(0):
        os.sched_setaffinity(0, cpus)


@contextmanager
def unbound_children() -> Iterator[None]:
    """Processes that start meanwhile may use all of our CPUs. Otherwise each would bind itself to the same ones."""
    unbind_thread()
    hidden = {name: os.environ.pop(name) for name in _BINDING_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def usable_cores(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """The allowed CPUs, cut to the lowest quota of this process's cgroup and those above it."""
    limits = [len(allowed_cpus())]
    for folder in cgroup_folders("cpu", cgroup, membership):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def thread_count(asked: int | None, share: int | None = None) -> int:
    """--threads, else OMP_NUM_THREADS, else the usable cores or this process's share of them."""
    listed = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # Later numbers are for nested loops.
    return asked or (min(int(listed), THREAD_LIMIT - 1) if listed.isdecimal() else 0) or share or usable_cores()


def wait_briefly() -> None:
    """Let an idle thread sleep after some tens of microseconds. It counts only before PyTorch is imported.

    By default OpenMP spins for milliseconds, and so keeps a core from the very thread that it is waiting for whenever
    another process holds that thread's own.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
