"""Connections between the ranks of one job. Both ends prove that they know the job's key before anything is read."""

import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from pathlib import Path
from queue import SimpleQueue
from selectors import EVENT_READ, DefaultSelector
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from autodeploy import __version__
from autodeploy.distributed import serialization
from autodeploy.errors import RankError

_SIZES = struct.Struct("!QQ")
_CONNECT_SECONDS = 3
_GREETING_SECONDS = 60
_REFUSALS = (OSError, EOFError, AuthenticationError, AssertionError)  # Before Python 3.12 a bad challenge asserts.


def host_id() -> str:
    """Equal for processes that reach each other's local sockets. Its first word is the host's name."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)


class Connection:
    """Any thread may send, and one receives. EOFError or OSError says that the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        self.is_local = connection.family == socket.AF_UNIX
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def addresses(self) -> tuple[str, str]:
        """Of this end and of the other, on the network that joins them."""
        return ("127.0.0.1",) * 2 if self.is_local else (self.socket.getsockname()[0], self.socket.getpeername()[0])

    def send(self, message: Any) -> None:
        self.send_bytes(*serialization.encode(message))

    def receive(self) -> Any:
        header_size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        return serialization.decode(self._read(header_size), self._read(body_size))

    def linger(self, seconds: float) -> None:
        """Keeps this core awake until a message is there, but no longer than this."""
        poll = select.poll()
        deadline = time.monotonic() + seconds
        poll.register(self.socket, select.POLLIN)
        while not poll.poll(0) and time.monotonic() < deadline:
            os.sched_yield()

    def send_bytes(self, header: bytes, blobs: list[memoryview] | None = None) -> None:
        frame = b"".join([_SIZES.pack(len(header), sum(map(len, blobs or ()))), header, *(blobs or ())])
        with self._sending:
            self.socket.sendall(frame)

    def recv_bytes(self, most: int) -> bytes:
        """For the greeting, in which the other end is not yet trusted with a size."""
        size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        if size > most or body_size:
            raise AuthenticationError
        return bytes(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def send_file(self, descriptor: int) -> None:
        with self._sending:
            socket.send_fds(self.socket, [b"f"], [descriptor])

    def receive_file(self) -> int:
        if not (descriptors := socket.recv_fds(self.socket, 1, 1)[1]):
            raise EOFError
        return descriptors[0]

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes the threads that wait on it, at both ends."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def __del__(self) -> None:  # Closing it any earlier could hand its number to another file under a thread's feet.
        self.socket.close()


@dataclass
class RendezvousInfo:
    """Where a driver waits for ranks. It travels only by ways that belong to the job."""

    host: str
    path: str
    key: bytes = field(repr=False)
    addresses: list[str]
    port: int


serialization.allow(RendezvousInfo)


@contextmanager
def open_door(to_other_hosts: bool) -> Iterator[tuple[RendezvousInfo, "SimpleQueue[tuple[int, str, Connection]]"]]:
    """Listens for the time of the block. The queue gets the number, the release and the link of each rank."""
    arrivals: SimpleQueue[tuple[int, str, Connection]] = SimpleQueue()
    with ExitStack() as stack:
        if sys.platform == "linux":  # Such a name leaves no file behind.
            path = f"\0autodeploy-{secrets.token_hex(8)}"
        else:
            path = f"{stack.enter_context(TemporaryDirectory())}/ranks"
        invitation = RendezvousInfo(host_id(), path, secrets.token_bytes(32), [], 0)
        doors = [stack.enter_context(socket.socket(socket.AF_UNIX))]
        doors[0].bind(path)
        doors[0].listen(1024)
        if to_other_hosts:
            doors.append(stack.enter_context(listen_everywhere()))
            invitation.addresses = _own_addresses()
            invitation.port = doors[1].getsockname()[1]
        closing = threading.Event()
        porter = threading.Thread(target=_let_in, args=(doors, invitation.key, arrivals, closing), daemon=True)
        porter.start()
        stack.callback(porter.join)
        stack.callback(closing.set)
        yield invitation, arrivals


def listen_everywhere() -> socket.socket:
    if any(":" in address for address in _own_addresses()) and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    return socket.create_server(("", 0), backlog=1024)


def _own_addresses() -> list[str]:
    entries = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    addresses = [e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family]
    return [address for address in addresses if not address.startswith(("127.", "::1", "fe80:"))]


def _let_in(doors: list[socket.socket], key: bytes, arrivals: Any, closing: threading.Event) -> None:
    def greet(connection: socket.socket) -> None:
        with suppress(*_REFUSALS):
            connection.settimeout(_GREETING_SECONDS)
            link: Any = Connection(connection)
            deliver_challenge(link, key)
            answer_challenge(link, key)
            rank, release = link.receive()
            connection.settimeout(None)
            arrivals.put((rank, release, link))

    with DefaultSelector() as selector:
        for door in doors:
            selector.register(door, EVENT_READ, door)
        while not closing.is_set():
            for ready, _ in selector.select(0.05):
                with suppress(OSError):  # A silent stranger must not hold up the ranks, so each gets a thread.
                    threading.Thread(target=greet, args=(ready.data.accept()[0],), daemon=True).start()


def join(invitation: RendezvousInfo, rank: int) -> Connection:
    is_local = invitation.host == host_id()
    own = _own_addresses()  # Every host may have the same address on a bridge of its own, so those go last.
    for address in [invitation.path] if is_local else sorted(invitation.addresses, key=own.__contains__):
        with suppress(*_REFUSALS):
            family = socket.AF_UNIX if is_local else socket.AF_INET6 if ":" in address else socket.AF_INET
            link: Any = Connection(socket.socket(family))
            link.socket.settimeout(_CONNECT_SECONDS)
            link.socket.connect(address if is_local else (address, invitation.port))
            link.socket.settimeout(_GREETING_SECONDS)
            answer_challenge(link, invitation.key)
            deliver_challenge(link, invitation.key)
            link.send((rank, __version__))
            link.socket.settimeout(None)
            return link
    where = "on this host" if is_local else f"at port {invitation.port} of {', '.join(invitation.addresses)}"
    raise RankError(f"Rank {rank} cannot reach its driver {where}. The hosts of a job must reach each other by TCP.")
