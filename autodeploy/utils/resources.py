"""What this process may really use, in a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, for versions 1 and 2."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (top / folder for folder in (relative, *relative.parents))


def _words(*paths: Path) -> list[str]:
    """The content of those of the files that exist."""
    return [word for path in paths if os.access(path, os.R_OK) for word in path.read_text().split()]


def usable_threads(root: Path = Path("/"), sharing: tuple[int, int] = (1, 1)) -> int:
    """One for each core that the affinity mask and the CPU quota allow. Two threads of one core gain nothing.

    `sharing` counts the processes that divide the mask among them, and those that divide the quota.
    """
    stated = int(text) if (text := os.environ.get("OMP_NUM_THREADS", "")).isdigit() else 0
    if stated and sharing == (1, 1):
        return min(stated, 256)
    limits = [psutil.cpu_count(logical=False) or 1, 256, stated or 256]
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        limits[0] = len({(*_words(root / topology.format(cpu)), cpu)[0] for cpu in os.sched_getaffinity(0)})
    limits[0] //= sharing[0]
    for folder in _cgroups("cpu", root):
        match _words(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period) // sharing[1])
    return max(1, min(limits))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes. Cached files count as available, since the system drops them on demand."""
    limits = [psutil.virtual_memory().available]
    files = ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
    for folder in _cgroups("memory", root):
        match _words(*(folder / file for file in files)):
            case [limit, used] if limit.isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cached = sum(
                    int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file")
                )
                limits.append(int(limit) - int(used) + cached)
    return max(0, min(limits))
