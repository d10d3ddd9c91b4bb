"""Where torchrun, mpirun or srun has put this process, as its environment tells."""

import logging
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from briskbert.base.errors import InputError

log = logging.getLogger(__name__)

# The variables that hold the rank and the size. srun may start torchrun or mpirun, so it comes last.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    meeting_point: str  # torch.distributed's init_method
    local_index: int | None = None  # among the processes of its machine, if a launcher says
    by_launcher: bool = True


def place_in_job(environment: Mapping[str, str]) -> Place | None:
    """None if this process is alone."""
    names = next((names for names in _LAUNCHERS if all(name in environment for name in names)), None)
    if names is None:
        return None
    rank, size = (environment[name] for name in names)
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise InputError(f"{names[0]}={rank} and {names[1]}={size} name no process of a job. Correct or unset them.")
    if int(size) == 1:
        return None
    # srun may speak PMI too. Under mpirun, only the machines after the first are in a step, so its variables differ.
    by_srun = names[0] in ("SLURM_PROCID", "PMI_RANK") and "MPI_LOCALNRANKS" not in environment
    if by_srun and int(rank) == 0 and _typed_into_a_step(environment):
        log.warning(
            f"This shell is task 0 of a SLURM step of {size}, but the command was typed into it, so it runs alone. "
            "To use every task, start it with srun."
        )
        return None
    job = "".join(environment.get(name, "") for name in _JOB_NAMES)
    if by_srun:
        job += environment.get("SLURM_STEP_ID", "")
    port = environment.get("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000  # two jobs may share a machine
    host, local = _first_host(environment, size, by_srun), environment.get("LOCAL_RANK", "")
    meeting_point = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
    return Place(int(rank), int(size), meeting_point, int(local) if local.isdecimal() else None)


def _typed_into_a_step(environment: Mapping[str, str]) -> bool:
    """Into `srun --pty bash`. The tasks of an srun that is typed there inherit its variables, but not its terminal."""
    task = environment.get("SLURM_TASK_PID")
    return "SLURM_PTY_PORT" in environment and task != str(os.getpid()) and (task is None or _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return os.isatty(0)
    return True


def _first_host(environment: Mapping[str, str], size: str, by_srun: bool) -> str:
    if host := environment.get("MASTER_ADDR"):
        return host
    if any(environment.get(name) == size for name in _LOCAL_SIZES):
        return "127.0.0.1"
    if nodes := (by_srun and environment.get("SLURM_STEP_NODELIST")) or environment.get("SLURM_JOB_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[07-09,12],big is node07
    raise InputError(
        "The job's processes need to know where to meet. Set MASTER_ADDR to the first machine's name, "
        "as in mpirun -x MASTER_ADDR=node1."
    )
