"""Chooses what carries tensors between the ranks of a tensor-parallel group, and connects them."""

import mmap
import os
import secrets
import tempfile
from typing import IO, Any

from autodeploy.distributed.control import ControlClient, ControlGroup
from autodeploy.distributed.transports import MpiCommunicator, TorchCommunicator, open_store
from autodeploy.errors import OptionError
from autodeploy.ops.collective import Communicator
from autodeploy.platforms import Platform

VARIABLE = "AUTODEPLOY_CPU_TRANSPORT"


def choose_transport(target: Platform, is_one_host: bool) -> str:
    if target.name == "cuda":
        return "torch"
    usable = {"shared": is_one_host and target.library, "mpi": MpiCommunicator.is_usable(), "gloo": True}
    names = [name for name in usable if usable[name]]
    if (name := os.environ.get(VARIABLE) or names[0]) not in names:
        raise OptionError(f"{VARIABLE}={name!r} cannot join these ranks. Usable: {', '.join(names)}.")
    return "torch" if name == "gloo" else name


def connect_driver(control: ControlGroup, ranks: list[int], target: Platform, transport: str) -> Communicator:
    order = {"order": "connect", "transport": transport, "ranks": ranks}
    if transport == "shared":
        from autodeploy.backends.cpu.shm_collectives import ShmCommunicator

        assert target.library
        with _nameless_file() as file:
            file.truncate(ShmCommunicator.num_bytes(target.library, len(ranks)))
            control.tell(order)
            control.hand_over(file.fileno())
            return ShmCommunicator(target.library, mmap.mmap(file.fileno(), 0), 0, len(ranks))
    if transport == "mpi":
        control.tell(order | {"tag": (tag := secrets.randbelow(2**15))})
        return control.unless_failed(lambda: MpiCommunicator(ranks, tag))
    remote = [link for link in control.links.values() if not link.is_local]
    store = open_store(bool(remote))
    address = remote[0].addresses[0] if remote else "127.0.0.1"
    control.tell(order | {"port": store.port, "address": address, "timeout": control.timeout})
    return control.unless_failed(
        lambda: TorchCommunicator(store, 0, len(ranks), target.device, address, control.timeout)
    )


def connect_worker(orders: ControlClient, order: dict[str, Any], target: Platform) -> Communicator:
    ranks = order["ranks"]
    link = orders.link
    index = ranks.index(orders.rank)
    if order["transport"] == "shared":
        from autodeploy.backends.cpu.shm_collectives import ShmCommunicator

        assert target.library
        with open(link.receive_file(), "r+b") as file:
            return ShmCommunicator(target.library, mmap.mmap(file.fileno(), 0), index, len(ranks))
    if order["transport"] == "mpi":
        return MpiCommunicator(ranks, order["tag"])
    own, driver = (order["address"],) * 2 if link.is_local else link.addresses
    return TorchCommunicator((driver, order["port"]), index, len(ranks), target.device, own, order["timeout"])


def _nameless_file() -> IO[bytes]:
    """Nothing is left behind, however the job ends, and a container's small /dev/shm sets no limit."""
    return open(os.memfd_create("autodeploy"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
