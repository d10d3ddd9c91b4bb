"""Facts about this machine and this process."""

import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

NVIDIA_DEVICES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")  # on Linux, and under WSL
CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_IMPORTING_PROCESS = os.getpid()
_PF_FORKNOEXEC = 0x40


def may_use(instruction_set: str) -> bool:
    """ATEN_CPU_CAPABILITY holds PyTorch to an older instruction set, and holds our kernels and types to it too."""
    allowed = {"default": ("portable",), "avx2": ("portable", "avx2")}.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
    return allowed is None or instruction_set in allowed


def cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's cgroup and those above it, in both versions. A container may see its own group as the root."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(own.lstrip("/"))
            for folder in group, *group.parents:
                yield root / (controller if controllers else "") / folder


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


def peak_memory_gb() -> float:
    # Linux's getrusage would include the parent's peak from before exec.
    try:
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**20
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def memory_gb(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> float:
    """The machine's memory, cut to the lowest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders("memory", cgroup, membership):
        for name in "memory.max", "memory.limit_in_bytes":
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((folder / name).read_text()))
    return min(limits) / 2**30


def has_gpu_device(devices: Sequence[str] = (*NVIDIA_DEVICES, "/dev/kfd")) -> bool:
    """Whether a GPU's driver is there and the user has not hidden it. The last of the usual devices is AMD's."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles") and any(map(os.path.exists, devices))
