"""Gives each rank its device, and its share of the host's cores and memory."""

import logging
from collections import Counter
from dataclasses import dataclass

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.host import HostResources
from autodeploy.errors import OptionError
from autodeploy.utils import resources

logger = logging.getLogger(__name__)


@dataclass
class RankPlacement:
    """Where a rank runs, and with how many others it shares that."""

    rank: int
    host: str
    pid: int
    device: str
    ranks_on_cores: int = 1  # Both counts include this rank.
    ranks_on_host: int = 1
    most_bytes: int | None = None  # The size that the process may grow to. None if it has the host to itself.

    def num_threads(self, requested: int | None) -> int:
        """Returns the option `num_threads`, or else this rank's share of the cores. Call it on the rank itself."""
        return requested or resources.usable_threads(sharing=(self.ranks_on_cores, self.ranks_on_host))


def place_ranks(args: LlmArgs, hosts: list[HostResources]) -> list[RankPlacement]:
    """Divides the hosts' devices, cores and memory among the ranks.

    Args:
        args: The options, of which `device` and `devices` count.
        hosts: What each rank has found where it runs, in the order of the ranks.

    Returns:
        The placement of each rank.

    Raises:
        OptionError: If the GPUs do not fit the ranks.
    """
    devices = _devices(args, hosts)
    placements = []
    for rank, own in enumerate(hosts):
        neighbours = [other for other in hosts if other.host == own.host]
        most_bytes = None
        if len(neighbours) > 1:
            most_bytes = own.own_bytes + own.available_bytes // len(neighbours)
        placement = RankPlacement(
            rank=rank,
            host=own.host,
            pid=own.pid,
            device=devices[rank],
            ranks_on_cores=sum(bool(other.cpus & own.cpus) for other in neighbours),
            ranks_on_host=len(neighbours),
            most_bytes=most_bytes,
        )
        placements.append(placement)
    _warn_of_idle_cores(placements[0], hosts)
    return placements


def _warn_of_idle_cores(first: RankPlacement, hosts: list[HostResources]) -> None:
    """Warns if a launcher has bound the ranks on rank 0's host to half of its cores or fewer."""
    used_cpus = {cpu for other in hosts if other.host == first.host for cpu in other.cpus}
    is_bound = first.ranks_on_cores < first.ranks_on_host
    if is_bound and first.device == "cpu" and 2 * len(used_cpus) <= hosts[0].host_cpus:
        logger.warning(
            "The ranks are bound to %d of this host's %d CPUs. With Open MPI, --bind-to none lets them use all.",
            len(used_cpus),
            hosts[0].host_cpus,
        )


def _devices(args: LlmArgs, hosts: list[HostResources]) -> list[str]:
    """Returns the device of each rank."""
    finds_no_gpu = args.device == "auto" and not args.devices and not hosts[0].gpus
    if args.device == "cpu" or finds_no_gpu:
        return ["cpu"] * len(hosts)
    if not args.devices and len(hosts) == 1:
        return ["cuda" if args.device == "auto" else args.device]
    if ":" in args.device:
        raise OptionError(f"device={args.device!r} is one GPU, for {len(hosts)} ranks. Name theirs in devices.")
    return _assign_gpus(args, hosts)


def _assign_gpus(args: LlmArgs, hosts: list[HostResources]) -> list[str]:
    """Gives each rank the next GPU that is free, among the ranks that see the same ones."""
    devices = []
    num_taken = Counter[tuple[str, str | None]]()
    for rank, own in enumerate(hosts):
        candidates = args.devices or range(own.gpus)
        index = num_taken[own.host, own.visible_gpus]
        num_taken[own.host, own.visible_gpus] += 1
        if index >= len(candidates):
            limit = f"devices names {len(candidates)}" if args.devices else f"PyTorch sees {len(candidates)} there"
            raise OptionError(
                f"Rank {rank} needs a GPU of its own on {own.host.split()[0]}, and {limit}. Lower world_size or"
                ' data_parallel_size, or pass device="cpu".'
            )
        if candidates[index] >= own.gpus:
            raise OptionError(f"devices names GPU {candidates[index]}, but rank {rank} sees {own.gpus} GPUs.")
        devices.append(f"cuda:{candidates[index]}")
    num_used = max(num_taken.values())
    if args.devices and len(args.devices) > num_used:
        raise OptionError(
            f"devices names {len(args.devices)} GPUs for {num_used} ranks. Raise world_size to use them all."
        )
    return devices
