"""The libraries that carry tensors between ranks: NCCL between GPUs, and MPI or gloo between CPUs."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from autodeploy.distributed.connection import listen_everywhere
from autodeploy.distributed.launchers import Mpirun
from autodeploy.ops.collective import Communicator


def _padded(x: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Both libraries gather equal parts. Gives this rank's, and room for all."""
    own = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
    return own, own.new_empty(len(widths), *own.shape)


def _side_by_side(parts: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


class MpiCommunicator(Communicator):
    name = "MPI"

    @staticmethod
    def is_usable() -> bool:
        if Mpirun.world is None:
            return False
        from mpi4py import MPI

        return MPI.Query_thread() == MPI.THREAD_MULTIPLE  # Each LLM has a thread of its own.

    def __init__(self, ranks: Sequence[int], tag: int) -> None:
        """Only `ranks` take part. The tag keeps apart groups that form at the same time."""
        from mpi4py import MPI

        self._in_place = MPI.IN_PLACE
        self._group = Mpirun.world.Create_group(Mpirun.world.Get_group().Incl(list(ranks)), tag)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._group.Allreduce(self._in_place, (x := x.contiguous()).numpy())
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        own, parts = _padded(x, widths)
        self._group.Allgather(own.numpy(), parts.numpy())
        return _side_by_side(parts, widths)

    def close(self) -> None:
        self._group.Free()


def open_store(other_hosts: bool) -> Any:
    """Where the ranks of `TorchCommunicator` find each other. Its `port` is for them."""
    door = listen_everywhere() if other_hosts else socket.create_server(("127.0.0.1", 0))
    port = door.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=door.detach())


class TorchCommunicator(Communicator):
    """A group of its own, which leaves the script's default process group alone. NCCL's calls fit in a CUDA graph."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, address: str, timeout: float) -> None:
        """`store` is the first rank's own, or its host and port. gloo listens at `address`."""
        limit = timedelta(
            seconds=2 * timeout + 60
        )  # The control group's watch comes first, since it can name the rank.
        self._store = dist.TCPStore(store[0], store[1], timeout=limit) if isinstance(store, tuple) else store
        is_gpu = device.type == "cuda"
        self.name = "NCCL" if is_gpu else "gloo"
        kind: Any = dist.ProcessGroupNCCL if is_gpu else dist.ProcessGroupGloo
        options: Any = kind.Options() if is_gpu else kind._Options()
        options._timeout = limit
        if not is_gpu:
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            options._devices = [kind.create_device(**{"interface": interface} if interface else {"hostname": address})]
        self._aborting: threading.Thread | None = None
        with torch.cuda.device(device) if is_gpu else nullcontext(), _without_teardown():
            self._group: Any = kind(self._store, rank, size, options)
            self.all_reduce(torch.zeros(1, device=device)).cpu()  # NCCL connects at first use, which no capture allows.

    def all_reduce(self, x: Tensor) -> Tensor:
        self._group.allreduce([x := x.contiguous()]).wait()  # On a GPU it is the stream that waits, not the host.
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        own, parts = _padded(x, widths)
        self._group._allgather_base(parts.view(-1), own.view(-1)).wait()
        return _side_by_side(parts, widths)

    def abort(self) -> None:
        """NCCL's kernels end at once, but its call returns only when all graphs that hold them are gone."""
        if self.name == "NCCL" and not self._aborting:  # gloo's calls fail of themselves once a rank is gone.
            self._aborting = threading.Thread(target=self._group.abort, daemon=True)
            self._aborting.start()

    def close(self) -> None:
        self.abort()  # An orderly end would wait for the other ranks.
        if self._aborting:
            self._aborting.join(10)
        self._group = self._store = None


@contextmanager
def _without_teardown() -> Iterator[None]:
    """By default PyTorch ends the process when NCCL reports an error. It reads this when a group is made."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    is_stated = name in os.environ
    os.environ.setdefault(name, "0")
    try:
        yield
    finally:
        if not is_stated:
            os.environ.pop(name, None)
