"""All the processes of a job. Process r is stage r % S of replica r // S, so a replica's stages are neighbours."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from briskbert.base.errors import InputError, RunError, first_line
from briskbert.base.machine import allowed_cpus, usable_cores
from briskbert.parallel.group import Group
from briskbert.parallel.launchers import Place

# A process that ends closes its connections, which the others see at once. These limits are for one that goes silent.
_TRAINING_TIMEOUT, _SET_UP_TIMEOUT = timedelta(minutes=30), timedelta(days=2)
_TRANSPORT_FAULT = re.compile("gloo|nccl|connection (closed|reset)", re.IGNORECASE)
_ALONE = Group()


class ProcessLost(RunError):
    """Another process of the job has ended or gone silent."""


@dataclass(frozen=True)
class World:
    """As one process sees it; by default, a process alone."""

    everyone: Group = _ALONE
    starting: Group = _ALONE  # everyone, with patience enough for tokenising a corpus
    replicas: Group = _ALONE  # this stage in each replica
    stages: Group = _ALONE  # of this replica
    ends: Group = _ALONE  # its first and last stage, which both hold the word table
    local_index: int = 0  # among the processes on this machine
    cores: int | None = None  # its share of the machine's

    @property
    def leads(self) -> bool:
        return self.everyone.leads


@contextmanager
def joined_world(place: Place, stages: int, on_gpus: bool) -> Iterator[World]:
    if place.size % stages:
        raise InputError(
            f"--pipeline-stages {stages} does not divide the job's {place.size} processes. Start a multiple of it."
        )
    try:
        backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        distributed.init_process_group(backend, place.meeting_point, _TRAINING_TIMEOUT, place.size, place.rank)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"The job's {place.size} processes did not meet at {place.meeting_point} ({first_line(error)}). "
            "Check MASTER_ADDR and MASTER_PORT, and set GLOO_SOCKET_IFNAME to the network that joins the machines."
        ) from None
    try:
        yield _world(place, stages, on_gpus)
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or _TRANSPORT_FAULT.search(str(error)):
            raise ProcessLost(lost_message("Another process of the job has ended or cannot be reached")) from None
        raise
    finally:
        distributed.destroy_process_group()


def lost_message(cause: str) -> str:
    return f"{cause}. Finished checkpoints are whole: start the job again with --run-dir and --resume."


def _world(place: Place, stages: int, on_gpus: bool) -> World:
    def own_of(groups: Sequence[Sequence[int]]) -> Group:
        own = _ALONE
        for ranks in groups:
            handle = distributed.new_group(list(ranks), _TRAINING_TIMEOUT) if len(ranks) > 1 else None
            if place.rank in ranks:
                own = Group(ranks.index(place.rank), len(ranks), handle)
        return own

    everyone = Group(place.rank, place.size, distributed.group.WORLD)
    host, cpus = socket.gethostname(), allowed_cpus()
    machines = everyone.gathered([host, sorted(cpus)])
    neighbours = [rank for rank, (name, _) in enumerate(machines) if name == host]
    rivals = sum(bool(cpus.intersection(machines[rank][1])) for rank in neighbours)  # a launcher may have bound them
    local_index = int(os.environ.get("LOCAL_RANK", neighbours.index(place.rank)))
    if on_gpus:  # modulo, as SLURM may show each process only its own
        torch.cuda.set_device(local_index % torch.cuda.device_count())
    pipelines = [range(first, first + stages) for first in range(0, place.size, stages)]
    return World(
        everyone,
        Group(place.rank, place.size, distributed.new_group(timeout=_SET_UP_TIMEOUT, backend="gloo")),
        own_of([range(stage, place.size, stages) for stage in range(stages)]),
        own_of(pipelines),
        own_of([sorted({ranks[0], ranks[-1]}) for ranks in pipelines]),
        local_index,
        max(1, usable_cores() // rivals),
    )
