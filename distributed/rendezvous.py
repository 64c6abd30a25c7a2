"""How ranks connect to their driver. Both ends prove that they know a secret key before any message is read."""

import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from queue import SimpleQueue
from selectors import EVENT_READ, DefaultSelector
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from autodeploy import __version__
from autodeploy.distributed.connection import Connection
from autodeploy.distributed.host import host_id
from autodeploy.distributed.serialization import PLAIN_DATA
from autodeploy.errors import RankError

_CONNECT_SECONDS = 3
_HANDSHAKE_SECONDS = 60
_BACKLOG = 1024
# Before Python 3.12 a bad challenge fails an assertion.
_HANDSHAKE_ERRORS = (OSError, EOFError, AuthenticationError, AssertionError)


@dataclass
class RendezvousInfo:
    """Where a driver waits for its ranks, and the key that they need. It travels only within the job."""

    host: str
    path: str  # Of a Unix socket, for ranks on that host.
    key: bytes = field(repr=False)
    addresses: list[str]  # With the port, for ranks on other hosts.
    port: int


@dataclass
class AcceptedRank:
    """A rank that has passed the handshake."""

    rank: int
    version: str  # Of its autodeploy.
    connection: Connection


@contextmanager
def listen(to_other_hosts: bool) -> Iterator[tuple[RendezvousInfo, SimpleQueue[AcceptedRank]]]:
    """Accepts connections until the block ends.

    Args:
        to_other_hosts: Whether to open a TCP port, besides a Unix socket.

    Yields:
        What a rank needs to connect, and a queue that gets each rank that has done so.
    """
    accepted: SimpleQueue[AcceptedRank] = SimpleQueue()
    with ExitStack() as stack:
        if sys.platform == "linux":  # Such a name leaves no file behind.
            path = f"\0autodeploy-{secrets.token_hex(8)}"
        else:
            path = f"{stack.enter_context(TemporaryDirectory())}/ranks"
        rendezvous = RendezvousInfo(host_id(), path, key=secrets.token_bytes(32), addresses=[], port=0)
        local_listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        local_listener.bind(path)
        local_listener.listen(_BACKLOG)
        listeners = [local_listener]
        if to_other_hosts:
            tcp_listener = stack.enter_context(listen_on_all_interfaces())
            listeners.append(tcp_listener)
            rendezvous.addresses = _own_addresses()
            rendezvous.port = tcp_listener.getsockname()[1]
        stop = threading.Event()
        accept_thread = threading.Thread(target=_accept, args=(listeners, rendezvous.key, accepted, stop), daemon=True)
        accept_thread.start()
        stack.callback(accept_thread.join)
        stack.callback(stop.set)
        yield rendezvous, accepted


def listen_on_all_interfaces() -> socket.socket:
    """Opens a free TCP port, for IPv6 too where the host has such an address."""
    has_ipv6 = any(":" in address for address in _own_addresses())
    if has_ipv6 and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", 0), backlog=_BACKLOG)


def _own_addresses() -> list[str]:
    """Returns the addresses at which other hosts may reach this one, with IPv4 first."""
    entries = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    ipv4 = [entry.address for entry in entries if entry.family == socket.AF_INET]
    ipv6 = [entry.address for entry in entries if entry.family == socket.AF_INET6]
    return [address for address in ipv4 + ipv6 if not address.startswith(("127.", "::1", "fe80:"))]


def _accept(
    listeners: list[socket.socket], key: bytes, accepted: SimpleQueue[AcceptedRank], stop: threading.Event
) -> None:
    with DefaultSelector() as selector:
        for listener in listeners:
            selector.register(listener, EVENT_READ, listener)
        while not stop.is_set():
            for ready, _ in selector.select(0.05):
                with suppress(OSError):
                    peer, _ = ready.data.accept()
                    # A stranger that stays silent must not hold up the ranks, so each handshake gets a thread.
                    threading.Thread(target=_handshake, args=(peer, key, accepted), daemon=True).start()


def _handshake(peer: socket.socket, key: bytes, accepted: SimpleQueue[AcceptedRank]) -> None:
    with suppress(*_HANDSHAKE_ERRORS):
        peer.settimeout(_HANDSHAKE_SECONDS)
        connection: Any = Connection(peer)
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        rank, version = connection.receive(PLAIN_DATA)
        peer.settimeout(None)
        accepted.put(AcceptedRank(rank, version, connection))


def connect(rendezvous: RendezvousInfo, rank: int) -> Connection:
    """Connects a rank to its driver.

    Raises:
        RankError: If no address leads to a driver that knows the key.
    """
    if rendezvous.host == host_id():
        where = "on this host"
        with suppress(*_HANDSHAKE_ERRORS):
            return _connect_to(socket.AF_UNIX, rendezvous.path, rendezvous.key, rank)
    else:
        where = f"at port {rendezvous.port} of {', '.join(rendezvous.addresses)}"
        own = _own_addresses()
        # Every host may have the same address on a bridge of its own, so those go last.
        for address in sorted(rendezvous.addresses, key=lambda address: address in own):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(*_HANDSHAKE_ERRORS):
                return _connect_to(family, (address, rendezvous.port), rendezvous.key, rank)
    raise RankError(f"Rank {rank} cannot reach its driver {where}. The hosts of a job must reach each other by TCP.")


def _connect_to(family: socket.AddressFamily, address: str | tuple[str, int], key: bytes, rank: int) -> Connection:
    connection: Any = Connection(socket.socket(family))
    connection.socket.settimeout(_CONNECT_SECONDS)
    connection.socket.connect(address)
    connection.socket.settimeout(_HANDSHAKE_SECONDS)
    answer_challenge(connection, key)
    deliver_challenge(connection, key)
    connection.send((rank, __version__), PLAIN_DATA)  # A plain tuple, which a driver of any release can read.
    connection.socket.settimeout(None)
    return connection
