"""Facts about this machine and this process."""

import ctypes
import math
import mmap
import os
import platform
import resource
import sys
from functools import cache
from pathlib import Path

_IMPORTING_PROCESS = os.getpid()
_PF_FORKNOEXEC = 0x40


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that this process may keep busy: its affinity, cut to its cgroup's quota."""
    cores = len(allowed_cpus())
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def thread_count(asked: int | None, share: int | None = None) -> int:
    """--threads, else OMP_NUM_THREADS, else the usable cores or this process's share of them."""
    by_environment = os.environ.get("OMP_NUM_THREADS", "")
    return asked or (int(by_environment) if by_environment.isdecimal() else 0) or share or usable_cores()


def wait_briefly() -> None:
    """Let an idle thread sleep after some tens of microseconds. It counts only before PyTorch is imported.

    By default OpenMP spins for milliseconds, and so keeps a core from the very thread that it is waiting for whenever
    another process holds that thread's own.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def is_forked() -> bool:
    """Whether this process is a copy of another. Linux also knows of a fork from before briskbert was imported."""
    return os.getpid() != _IMPORTING_PROCESS or _forked_before_import()


@cache
def _forked_before_import() -> bool:
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & _PF_FORKNOEXEC)


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def peak_memory_gb() -> float:
    # Linux's getrusage would include the parent's peak from before exec.
    try:
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**20
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


@cache
def keep_freed_pages() -> None:
    """Make glibc's heap an arena: a freed activation's pages serve the next one instead of going back to the kernel.

    Faulting fresh pages in otherwise costs about a seventh of a step. The arena also asks for huge pages, as a matrix's
    rows lie a small page or more apart. Addresses are only reserved here; memory is taken as it is first used.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, -1)
    reserves_freely = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY and _overcommits()
    size = ctypes.c_size_t(int(memory_gb() / 2) << 30)
    libc.valloc.restype = ctypes.c_void_p
    if reserves_freely and (start := ctypes.c_void_p(libc.valloc(size))):
        libc.madvise(start, size, mmap.MADV_HUGEPAGE)
        libc.free(start)


def _overcommits() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() != "2"
    except OSError:
        return False


def memory_gb() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
