"""Where torchrun, mpirun or srun has put this process, as its environment tells."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from briskbert.base.errors import InputError

# The variables that hold the rank and the size. srun may start torchrun or mpirun, so it comes last.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    meeting_point: str  # torch.distributed's init_method


def place_in_job(environment: Mapping[str, str]) -> Place | None:
    """None if this process is alone."""
    names = next((names for names in _LAUNCHERS if all(name in environment for name in names)), None)
    if names is None or (names[0] == "SLURM_PROCID" and "SLURM_PTY_PORT" in environment):  # an interactive shell
        return None
    rank, size = (environment[name] for name in names)
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise InputError(f"{names[0]}={rank} and {names[1]}={size} name no process of a job. Correct or unset them.")
    if int(size) == 1:
        return None
    job = "".join(environment.get(name, "") for name in _JOB_NAMES)  # so that two jobs can share a machine
    port = environment.get("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000
    host = _first_host(environment, size)
    return Place(int(rank), int(size), f"tcp://{f'[{host}]' if ':' in host else host}:{port}")


def _first_host(environment: Mapping[str, str], size: str) -> str:
    if host := environment.get("MASTER_ADDR"):
        return host
    if any(environment.get(name) == size for name in _LOCAL_SIZES):
        return "127.0.0.1"
    if nodes := environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[07-09,12],big is node07
    raise InputError(
        "The job's processes need to know where to meet. Set MASTER_ADDR to the first machine's name, "
        "as in mpirun -x MASTER_ADDR=node1."
    )
