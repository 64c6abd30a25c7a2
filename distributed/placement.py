"""Gives each rank its device, and its share of the host's cores and memory."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed import serialization
from autodeploy.distributed.connection import host_id
from autodeploy.errors import OptionError
from autodeploy.utils import resources

logger = logging.getLogger(__name__)


@dataclass
class HostResources:
    """What a rank finds where it runs, before any rank loads."""

    host: str
    pid: int
    cpus: frozenset[int]
    host_cpus: int
    available_bytes: int
    own_bytes: int
    gpus: int
    visible_gpus: str | None

    @classmethod
    def here(cls) -> Self:
        count = os.cpu_count() or 1
        cpus = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(count))
        memory = resources.available_memory(), psutil.Process().memory_info().rss
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return cls(host_id(), os.getpid(), cpus, count, *memory, gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


@dataclass
class RankPlacement:
    rank: int
    host: str
    pid: int
    device: str
    ranks_on_cores: int = 1  # With this one.
    ranks_on_host: int = 1
    most_bytes: int | None = None  # That the process may grow to.

    def num_threads(self, requested: int | None) -> int:
        """Returns the option `num_threads`, or else this rank's share of the cores. Call it on the rank itself."""
        return requested or resources.usable_threads(sharing=(self.ranks_on_cores, self.ranks_on_host))


serialization.allow(HostResources, RankPlacement)


def assign_places(args: LlmArgs, seats: list[HostResources]) -> list[RankPlacement]:
    places = []
    for rank, (seat, device) in enumerate(zip(seats, _devices(args, seats), strict=True)):
        neighbours = [other for other in seats if other.host == seat.host]
        sharing = sum(bool(other.cpus & seat.cpus) for other in neighbours)
        most = seat.own_bytes + seat.available_bytes // len(neighbours) if neighbours[1:] else None
        places.append(RankPlacement(rank, seat.host, seat.pid, device, sharing, len(neighbours), most))
    cpus = frozenset[int]().union(*(seat.cpus for seat in seats if seat.host == seats[0].host))
    is_bound = places[0].ranks_on_cores < places[0].ranks_on_host
    if is_bound and places[0].device == "cpu" and 2 * len(cpus) <= seats[0].host_cpus:
        logger.warning(
            "The ranks are bound to %d of this host's %d CPUs. With Open MPI, --bind-to none lets them use all.",
            *(len(cpus), seats[0].host_cpus),
        )
    return places


def _devices(args: LlmArgs, seats: list[HostResources]) -> list[str]:
    if args.device == "cpu" or (args.device == "auto" and not args.devices and not seats[0].gpus):
        return ["cpu"] * len(seats)
    if not args.devices and len(seats) == 1:
        return ["cuda" if args.device == "auto" else args.device]
    if ":" in args.device:
        raise OptionError(f"device={args.device!r} is one GPU, for {len(seats)} ranks. Name theirs in devices.")
    devices = []
    taken = Counter[tuple[str, str | None]]()
    for rank, seat in enumerate(seats):
        choice = args.devices or range(seat.gpus)
        index = taken[seat.host, seat.visible_gpus]
        taken[seat.host, seat.visible_gpus] += 1
        if index >= len(choice):
            source = f"devices names {len(choice)}" if args.devices else f"PyTorch sees {len(choice)} there"
            raise OptionError(
                f"Rank {rank} needs a GPU of its own on {seat.host.split()[0]}, and {source}. Lower world_size or"
                ' data_parallel_size, or pass device="cpu".'
            )
        if choice[index] >= seat.gpus:
            raise OptionError(f"devices names GPU {choice[index]}, but rank {rank} sees {seat.gpus} GPUs.")
        devices.append(f"cuda:{choice[index]}")
    if args.devices and len(args.devices) > (most := max(taken.values())):
        raise OptionError(f"devices names {len(args.devices)} GPUs for {most} ranks. Raise world_size to use them all.")
    return devices
