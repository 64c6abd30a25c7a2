"""A socket between two ranks, which carries whole messages."""

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from typing import Any

from autodeploy.distributed.serialization import Codec

_SIZES = struct.Struct("!QQ")  # Each message begins with the sizes of its JSON and of its raw bytes.


class Connection:
    """One end of a socket between two ranks.

    Any thread may send, but only one may receive. `EOFError` or `OSError` means that the other end is gone.
    """

    def __init__(self, own_socket: socket.socket) -> None:
        self.socket = own_socket
        self._send_lock = threading.Lock()
        self.is_local = own_socket.family == socket.AF_UNIX
        if not self.is_local:
            own_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def own_address(self) -> str:
        """The address of this end, on the network that joins the two."""
        if self.is_local:
            return "127.0.0.1"
        return self.socket.getsockname()[0]

    @property
    def peer_address(self) -> str:
        """The address of the other end, on the network that joins the two."""
        if self.is_local:
            return "127.0.0.1"
        return self.socket.getpeername()[0]

    def send(self, message: object, codec: Codec) -> None:
        self.send_bytes(*codec.encode(message))

    def receive(self, codec: Codec) -> Any:
        header_size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        header = self._read(header_size)
        body = self._read(body_size)
        return codec.decode(header, body)

    def spin_until_readable(self, seconds: float) -> None:
        """Keeps this core awake until a message is there, but for no longer than `seconds`."""
        poll = select.poll()
        deadline = time.monotonic() + seconds
        poll.register(self.socket, select.POLLIN)
        while not poll.poll(0) and time.monotonic() < deadline:
            os.sched_yield()

    def send_bytes(self, header: bytes, blobs: Sequence[memoryview] = ()) -> None:
        """Sends a message that is encoded already. The handshake of `multiprocessing` calls this too."""
        sizes = _SIZES.pack(len(header), sum(map(len, blobs)))
        frame = b"".join([sizes, header, *blobs])
        with self._send_lock:
            self.socket.sendall(frame)

    def recv_bytes(self, max_size: int) -> bytes:
        """Receives a message of the handshake, during which the other end is not yet trusted with a size."""
        size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        if size > max_size or body_size:
            raise AuthenticationError
        return bytes(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            count = self.socket.recv_into(unfilled)
            if not count:
                raise EOFError
            unfilled = unfilled[count:]
        return data

    def send_file(self, descriptor: int) -> None:
        """Passes an open file to the other end, which must be on this host."""
        with self._send_lock:
            socket.send_fds(self.socket, [b"f"], [descriptor])

    def receive_file(self) -> int:
        """Returns the descriptor of the file that the other end has passed."""
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise EOFError
        return descriptors[0]

    def shutdown(self, how: int = socket.SHUT_RDWR) -> None:
        """Ends the connection, which wakes the threads that wait on it at both ends."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def __del__(self) -> None:
        # If it closed any earlier, another file could get its number while a thread still uses that.
        self.socket.close()
