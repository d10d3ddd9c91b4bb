"""All the processes of a job. Process r is stage r % S of replica r // S, so a replica's stages are neighbours."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from briskbert.base.cores import allowed_cpus, usable_cores
from briskbert.base.errors import InputError, ReportedElsewhere, RunError, SharedRefusal, whole_reason
from briskbert.parallel.faults import lifeline, named_faults
from briskbert.parallel.group import Group
from briskbert.parallel.launchers import Place

# These limits are for a process that goes silent. One that ends is noticed at once.
_TRAINING_TIMEOUT, _SET_UP_TIMEOUT = timedelta(minutes=30), timedelta(days=2)
_ALONE = Group()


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


class _Membership:
    """Leaving a job in order waits for the other processes, so after an error of this one's own it stays open."""

    is_open = False

    @classmethod
    def close(cls) -> None:
        if cls.is_open:
            distributed.destroy_process_group()
        cls.is_open = False


@contextmanager
def joined_world(place: Place, stages: int, on_gpus: bool) -> Iterator[World]:
    """After an error, the caller must print it and end the process with `os._exit`, as NCCL's clean-up would hang."""
    if place.size % stages:
        raise InputError(
            f"--pipeline-stages {stages} does not divide the job's {place.size} processes. Start a multiple of it."
        )
    _Membership.close()
    try:
        distributed.init_process_group("gloo", place.meeting_point, _TRAINING_TIMEOUT, place.size, place.rank)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"The job's {place.size} processes did not meet at {place.meeting_point} ({whole_reason(error)}). "
            "Check MASTER_ADDR and MASTER_PORT, and set GLOO_SOCKET_IFNAME to the network that joins the machines."
        ) from None
    _Membership.is_open, refusal = True, None
    with named_faults(), lifeline(place):
        try:
            yield _world(place, stages, on_gpus)
        except (SharedRefusal, ReportedElsewhere) as error:
            refusal = error
    _Membership.close()
    if refusal:
        raise refusal


def _world(place: Place, stages: int, on_gpus: bool) -> World:
    """The processes have met on the host, so that each can take its GPU before NCCL starts."""
    starting = Group(place.rank, place.size, distributed.new_group(timeout=_SET_UP_TIMEOUT))
    host, cpus = socket.gethostname(), allowed_cpus()
    machines = starting.all_gather([host, sorted(cpus)])
    neighbours = [rank for rank, (name, _) in enumerate(machines) if name == host]
    rivals = sum(bool(cpus.intersection(machines[rank][1])) for rank in neighbours)  # a launcher may have bound them
    local_index = neighbours.index(place.rank) if place.local_index is None else place.local_index
    _check_same_device(starting, on_gpus, host)
    gpu = _take_gpu(starting, local_index, host) if on_gpus else None
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"

    def own_of(groups: Sequence[Sequence[int]]) -> Group:
        joined = _ALONE
        for ranks in [ranks for ranks in groups if len(ranks) > 1]:
            handle = distributed.new_group(list(ranks), _TRAINING_TIMEOUT, backend, device_id=gpu)
            if place.rank in ranks:
                joined = Group(ranks.index(place.rank), len(ranks), handle)
        return joined

    pipelines = [range(first, first + stages) for first in range(0, place.size, stages)]
    return World(
        own_of([range(place.size)]),
        starting,
        own_of([range(stage, place.size, stages) for stage in range(stages)]),
        own_of(pipelines),
        own_of([sorted({ranks[0], ranks[-1]}) for ranks in pipelines]),
        local_index,
        max(1, usable_cores() // rivals),
    )


def _check_same_device(everyone: Group, on_gpus: bool, host: str) -> None:
    some_have_one = any(everyone.all_gather(on_gpus))
    with everyone.refusing_together():
        if some_have_one and not on_gpus:
            raise InputError(
                f"PyTorch can use no GPU on {host}, as it can in the job's other processes. "
                "A run there alone with --device cuda says why. Leave that machine out, or use --device cpu."
            )


def _take_gpu(everyone: Group, local_index: int, host: str) -> torch.device:
    gpu = torch.device("cuda", local_index % torch.cuda.device_count())  # SLURM may show each process only its own
    properties = torch.cuda.get_device_properties(gpu)
    description = f"the {properties.name} {properties.uuid} of {host}"
    sharing = [str(rank) for rank, taken in enumerate(everyone.all_gather(description)) if taken == description]
    with everyone.refusing_together():
        if len(sharing) > 1:
            raise InputError(
                f"processes {' and '.join(sharing)} would share {description}, which NCCL cannot do. "
                "Start one process for each GPU, and unset LOCAL_RANK unless the launcher sets it."
            )
    torch.cuda.set_device(gpu)
    return gpu
