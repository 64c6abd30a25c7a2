"""The libraries that carry tensors between ranks: NCCL between GPUs, and MPI or gloo between CPUs."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from autodeploy.distributed.launchers import Mpirun
from autodeploy.distributed.rendezvous import listen_on_all_interfaces
from autodeploy.ops.collective import Communicator


def _padded(x: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns this rank's part padded to the widest, and room for all. The libraries all-gather only equal parts."""
    own = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
    return own, own.new_empty(len(widths), *own.shape)


def _side_by_side(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """Concatenates the ranks' parts without their padding."""
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


class MpiCommunicator(Communicator):
    """Collectives through MPI, for ranks on CPUs that mpirun has started."""

    name = "MPI"

    @staticmethod
    def is_usable() -> bool:
        if Mpirun.world is None:
            return False
        from mpi4py import MPI

        return MPI.Query_thread() == MPI.THREAD_MULTIPLE  # Each LLM has a thread of its own.

    def __init__(self, ranks: Sequence[int], tag: int) -> None:
        """Forms a group of `ranks` alone. The tag keeps apart groups that form at the same time."""
        from mpi4py import MPI

        self._in_place = MPI.IN_PLACE
        self._group = Mpirun.world.Create_group(Mpirun.world.Get_group().Incl(list(ranks)), tag)

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._group.Allreduce(self._in_place, x.numpy())
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        own, parts = _padded(x, widths)
        self._group.Allgather(own.numpy(), parts.numpy())
        return _side_by_side(parts, widths)

    def close(self) -> None:
        self._group.Free()


def open_store(to_other_hosts: bool) -> Any:
    """Opens the key-value store in which the ranks of a `TorchCommunicator` find each other. They need its `port`."""
    listener = listen_on_all_interfaces() if to_other_hosts else socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class TorchCommunicator(Communicator):
    """Collectives through NCCL on GPUs, and through gloo on CPUs. NCCL's calls can be captured in a CUDA graph.

    It makes a process group of its own, and leaves the script's default one alone.

    Args:
        store: On the driver, what `open_store` has returned. On a worker, the host and port of that store.
        rank: This rank's index within the group.
        size: The number of ranks in the group.
        device: Where the tensors lie.
        address: Where gloo listens.
        timeout: The seconds after which the control group gives up on a rank.
    """

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, address: str, timeout: float) -> None:
        # The control group's watchdog must time out first, since it can name the rank.
        limit = timedelta(seconds=2 * timeout + 60)
        if isinstance(store, tuple):
            host, port = store
            store = dist.TCPStore(host, port, timeout=limit)
        self._store = store
        self._abort_thread: threading.Thread | None = None
        group_type: Any
        on_device: AbstractContextManager[object]
        if device.type == "cuda":
            self.name = "NCCL"
            group_type = dist.ProcessGroupNCCL
            options = group_type.Options()
            on_device = torch.cuda.device(device)
        else:
            self.name = "gloo"
            group_type = dist.ProcessGroupGloo
            options = _gloo_options(address)
            on_device = nullcontext()
        options._timeout = limit
        with on_device, _without_teardown():
            self._group: Any = group_type(self._store, rank, size, options)
            self.all_reduce(torch.zeros(1, device=device)).cpu()  # NCCL connects at first use, which no capture allows.

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._group.allreduce([x]).wait()  # On a GPU it is the stream that waits, not the host.
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        own, parts = _padded(x, widths)
        self._group._allgather_base(parts.view(-1), own.view(-1)).wait()
        return _side_by_side(parts, widths)

    def abort(self) -> None:
        """Ends NCCL's kernels, from another thread: that call returns only when all graphs that hold them are gone."""
        if self.name == "NCCL" and not self._abort_thread:  # gloo's calls fail of themselves once a rank is gone.
            self._abort_thread = threading.Thread(target=self._group.abort, daemon=True)
            self._abort_thread.start()

    def close(self) -> None:
        self.abort()  # An orderly end would wait for the other ranks.
        if self._abort_thread:
            self._abort_thread.join(10)
        self._group = None
        self._store = None


def _gloo_options(address: str) -> Any:
    """Returns options that make gloo listen on the interface that GLOO_SOCKET_IFNAME names, or else at `address`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface:
        options._devices = [gloo.create_device(interface=interface)]
    else:
        options._devices = [gloo.create_device(hostname=address)]
    return options


@contextmanager
def _without_teardown() -> Iterator[None]:
    """Keeps PyTorch from ending the process when NCCL reports an error, for the groups that are made inside."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    was_set = name in os.environ
    os.environ.setdefault(name, "0")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
