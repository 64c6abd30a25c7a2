"""Describes the host that this process runs on. Importing this does not import PyTorch."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from autodeploy.utils import resources


def host_id() -> str:
    """Returns a string that is equal for processes that reach each other's local sockets.

    Its first word is the host's name.
    """
    parts = [socket.gethostname()]
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network_namespace = os.readlink("/proc/self/ns/net")
        parts += [boot_id, network_namespace]
    return " ".join(parts)


@dataclass
class HostResources:
    """The cores, memory and GPUs that a rank can use, measured before any rank loads."""

    host: str  # As `host_id` gives it.
    pid: int
    cpus: frozenset[int]  # Those that the process may run on.
    host_cpus: int
    available_bytes: int
    own_bytes: int  # What the process holds already.
    gpus: int
    visible_gpus: str | None  # The value of CUDA_VISIBLE_DEVICES.

    @classmethod
    def here(cls) -> Self:
        """Measures the resources of this process."""
        import torch

        host_cpus = os.cpu_count() or 1
        cpus = frozenset(range(host_cpus))
        if hasattr(os, "sched_getaffinity"):
            cpus = frozenset(os.sched_getaffinity(0))
        return cls(
            host=host_id(),
            pid=os.getpid(),
            cpus=cpus,
            host_cpus=host_cpus,
            available_bytes=resources.available_memory(),
            own_bytes=psutil.Process().memory_info().rss,
            gpus=torch.cuda.device_count() if torch.cuda.is_available() else 0,
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
