"""The cores and memory that this process may really use, in a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MAX_THREADS = 256


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, for cgroup versions 1 and 2."""
    for line in _read_fields(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        top = root / "sys/fs/cgroup"
        if controllers:  # Version 1 has a tree for each controller.
            if controller not in controllers.split(","):
                continue
            top /= controller
        relative = Path(path.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield top / folder


def _read_fields(*paths: Path) -> list[str]:
    """The content of those of the files that can be read, split at white space."""
    fields = []
    for path in paths:
        if os.access(path, os.R_OK):
            fields += path.read_text().split()
    return fields


def _physical_cores(root: Path) -> int:
    """The cores in the affinity mask. Two hardware threads of one core gain nothing, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores: set[str | int] = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _read_fields(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings[0] if siblings else cpu)
    return len(cores)


def usable_threads(root: Path = Path("/"), sharing: tuple[int, int] = (1, 1)) -> int:
    """How many threads to compute on: one for each core that the affinity mask and the CPU quota allow.

    OMP_NUM_THREADS decides for a process that shares nothing. For others it is one more limit.

    Args:
        root: The root of the file system.
        sharing: The number of processes that divide the mask among them, and of those that divide the quota.
    """
    limits = [_MAX_THREADS]
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and int(requested):
        limits.append(int(requested))
        if sharing == (1, 1):
            return min(limits)
    sharing_mask, sharing_quota = sharing
    limits.append(_physical_cores(root) // sharing_mask)
    for folder in _cgroups("cpu", root):
        match _read_fields(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period) // sharing_quota)
    return max(1, min(limits))


def _cached_file_bytes(cgroup: Path) -> int:
    fields = _read_fields(cgroup / "memory.stat")
    stat = dict(zip(fields[::2], fields[1::2], strict=False))
    return sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))


def total_memory(root: Path = Path("/")) -> int:
    """The bytes of the host's memory, or of the container's limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", root):
        fields = _read_fields(folder / "memory.max", folder / "memory.limit_in_bytes")
        limits += [int(limit) for limit in fields if limit.isdigit()]
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process may still allocate. Cached files count, since the system drops them on demand."""
    limits = [psutil.virtual_memory().available]
    files = ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
    for folder in _cgroups("memory", root):
        match _read_fields(*(folder / file for file in files)):
            case [limit, used] if limit.isdigit():
                limits.append(int(limit) - int(used) + _cached_file_bytes(folder))
    return max(0, min(limits))
