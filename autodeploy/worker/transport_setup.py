"""Chooses what carries tensors between the ranks of a tensor-parallel group, and connects them."""

import mmap
import os
import secrets
import tempfile
from typing import IO

from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.transports import MpiCommunicator, TorchCommunicator, open_store
from autodeploy.errors import OptionError
from autodeploy.ops.collective import Communicator
from autodeploy.platforms import Platform
from autodeploy.worker.messages import Connect, ConnectMpi, ConnectSharedMemory, ConnectTorch

VARIABLE = "AUTODEPLOY_CPU_TRANSPORT"


def choose_transport(platform: Platform, is_one_host: bool) -> str:
    """Returns "nccl" for GPUs. For CPUs it returns the first of "shared", "mpi" and "gloo" that can be used.

    Raises:
        OptionError: If AUTODEPLOY_CPU_TRANSPORT asks for one that cannot.
    """
    if platform.name == "cuda":
        return "nccl"
    usable = []
    if is_one_host and platform.library:
        usable.append("shared")
    if MpiCommunicator.is_usable():
        usable.append("mpi")
    usable.append("gloo")
    name = os.environ.get(VARIABLE) or usable[0]
    if name not in usable:
        raise OptionError(f"{VARIABLE}={name!r} cannot join these ranks. Usable: {', '.join(usable)}.")
    return name


def connect_driver(control: ControlGroup, ranks: list[int], platform: Platform, transport: str) -> Communicator:
    """Tells the workers to connect, and returns the driver's communicator. `ranks` begins with the driver."""
    if transport == "shared":
        return _connect_shared_memory(control, ranks, platform)
    if transport == "mpi":
        tag = secrets.randbelow(2**15)
        control.broadcast(ConnectMpi(ranks, tag))
        return control.call_unless_failed(lambda: MpiCommunicator(ranks, tag))
    return _connect_torch(control, ranks, platform)


def _connect_shared_memory(control: ControlGroup, ranks: list[int], platform: Platform) -> Communicator:
    from autodeploy.backends.cpu.shm_collectives import ShmCommunicator

    assert platform.library
    with _anonymous_file() as file:
        file.truncate(ShmCommunicator.num_bytes(platform.library, len(ranks)))
        control.broadcast(ConnectSharedMemory(ranks))
        control.broadcast_file(file.fileno())
        return ShmCommunicator(platform.library, mmap.mmap(file.fileno(), 0), 0, len(ranks))


def _connect_torch(control: ControlGroup, ranks: list[int], platform: Platform) -> Communicator:
    remote = [connection for connection in control.connections.values() if not connection.is_local]
    store = open_store(to_other_hosts=bool(remote))
    address = remote[0].own_address if remote else "127.0.0.1"
    control.broadcast(ConnectTorch(ranks, address, store.port, control.timeout))
    return control.call_unless_failed(
        lambda: TorchCommunicator(store, 0, len(ranks), platform.device, address, control.timeout)
    )


def connect_worker(client: ControlClient, command: Connect, platform: Platform) -> Communicator:
    """Connects as the driver has told it to, and returns this worker's communicator."""
    connection = client.connection
    index = command.ranks.index(client.rank)
    size = len(command.ranks)
    if isinstance(command, ConnectSharedMemory):
        from autodeploy.backends.cpu.shm_collectives import ShmCommunicator

        assert platform.library
        with open(connection.receive_file(), "r+b") as file:
            return ShmCommunicator(platform.library, mmap.mmap(file.fileno(), 0), index, size)
    if isinstance(command, ConnectMpi):
        return MpiCommunicator(command.ranks, command.tag)
    if connection.is_local:
        own_address = command.address
        driver_address = command.address
    else:
        own_address = connection.own_address
        driver_address = connection.peer_address
    return TorchCommunicator((driver_address, command.port), index, size, platform.device, own_address, command.timeout)


def _anonymous_file() -> IO[bytes]:
    """Opens a file with no name. Nothing is left however the job ends, and a small /dev/shm sets no limit."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("autodeploy"), "r+b")
    return tempfile.TemporaryFile()
