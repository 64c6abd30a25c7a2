"""The driver's side of a control group: it sends commands, collects replies, and notices when a rank is lost."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from autodeploy import __version__
from autodeploy.distributed.client import HEARTBEAT_SECONDS
from autodeploy.distributed.connection import Connection
from autodeploy.distributed.dispatcher import Dispatcher, Message, expect
from autodeploy.distributed.messages import Failure, Heartbeat, Notification, Progress, Reply
from autodeploy.distributed.rendezvous import AcceptedRank, RendezvousInfo, listen
from autodeploy.distributed.serialization import Codec, Encoded
from autodeploy.errors import AutoDeployError, RankError, describe

T = TypeVar("T")

_CLOSE_SECONDS = 5  # For the ranks to free their memory.
_POLL_SECONDS = 0.05


class ControlGroup:
    """A driver's connections to the ranks that take its commands.

    Each connection has a reader thread, and one watchdog thread keeps the timeouts. The first failure is final. It
    fails the group's children too, and a `RankError` also fails its parent.

    Args:
        timeout: The seconds for which a rank may send no heartbeat, or keep the driver waiting.
        protocol: The messages that may travel.
        parent: The control group of the job that the ranks belong to.

    Attributes:
        describe_death: Returns what is known of how a rank has died, to follow the words "Rank 1 died".
    """

    def __init__(self, timeout: float, protocol: Codec, parent: "ControlGroup | None" = None) -> None:
        self.timeout = timeout
        self.connections: dict[int, Connection] = {}
        self.failure: AutoDeployError | None = None
        self.describe_death: Callable[[int], str] = lambda rank: ""
        self._protocol = protocol
        self._parent = parent
        self._pid = os.getpid()
        self._notifications = Dispatcher()
        self._failure_callbacks: list[Callable[[AutoDeployError], None]] = []
        self._replies: dict[int, object] = {}
        self._silent_seconds: dict[int, float] = {}  # Since each rank's last message.
        self._awaited_ranks: Callable[[], Collection[int]] | None = None
        self._waited_seconds = 0.0
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._readers: list[threading.Thread] = []
        self._send_queue: SimpleQueue[Encoded | None] | None = None  # Of `broadcast_async`.
        if parent:
            self.describe_death = parent.describe_death
            parent.on_failure(self.fail)

    def accept_workers(
        self, ranks: Collection[int], on_other_hosts: bool, send_rendezvous: Callable[[RendezvousInfo], None]
    ) -> None:
        """Listens until all ranks have connected.

        Args:
            ranks: Those that are to connect.
            on_other_hosts: Whether any of them runs on another host.
            send_rendezvous: Tells them where to connect.

        Raises:
            RankError: If one does not come in time, or runs another release.
        """
        with listen(on_other_hosts) as (rendezvous, accepted):
            send_rendezvous(rendezvous)
            threading.Thread(target=self._watch, name="autodeploy-watchdog", daemon=True).start()
            with self.waiting_for(lambda: set(ranks) - self.connections.keys()):
                while len(self.connections) < len(ranks):
                    self.check()
                    with suppress(Empty):
                        self._add(accepted.get(timeout=_POLL_SECONDS))
        self.connections = dict(sorted(self.connections.items()))

    def _add(self, accepted: AcceptedRank) -> None:
        rank = accepted.rank
        if accepted.version != __version__:
            raise RankError(
                f"Rank {rank} has autodeploy {accepted.version}, not {__version__}. Install one release everywhere."
            )
        self.connections[rank] = accepted.connection
        self._silent_seconds[rank] = 0
        reader = threading.Thread(
            target=self._read, args=(rank, accepted.connection), name="autodeploy-reader", daemon=True
        )
        self._readers.append(reader)
        reader.start()

    def broadcast(self, command: object, ranks: Collection[int] | None = None) -> None:
        """Sends a command to `ranks`, or to all."""
        self.check()
        self._send(self._protocol.encode(command), ranks)

    def broadcast_async(self, command: object) -> None:
        """Sends a command to all ranks from another thread, which Ctrl-C cannot interrupt in mid-message.

        The caller does not wait for a rank that is not reading. Commands that are sent in this way keep their order.
        """
        self.check()
        encoded = self._protocol.encode(command)
        with self._changed:
            if self._send_queue is None:
                self._send_queue = SimpleQueue()
                threading.Thread(
                    target=self._send_queued, args=(self._send_queue,), name="autodeploy-sender", daemon=True
                ).start()
        self._send_queue.put(encoded)

    def _send_queued(self, queue: SimpleQueue[Encoded | None]) -> None:
        while encoded := queue.get():
            self._send(encoded, None)

    def _send(self, encoded: Encoded, ranks: Collection[int] | None) -> None:
        for rank, connection in list(self.connections.items()):
            if ranks is None or rank in ranks:
                with suppress(OSError):  # Its reader thread will report what has happened.
                    connection.send_bytes(*encoded)

    def broadcast_file(self, descriptor: int) -> None:
        """Passes an open file to all ranks, which must be on this host."""
        for connection in self.connections.values():
            with suppress(OSError):
                connection.send_file(descriptor)

    def collect_replies(
        self, kind: type[Message], ranks: Collection[int] | None = None, use_timeout: bool = True
    ) -> dict[int, Message]:
        """Waits for one reply from each rank.

        Args:
            kind: The type that the replies must have.
            ranks: Those that are to reply. The default is all.
            use_timeout: Whether they must reply, or report progress, within the timeout. Heartbeats are always due.

        Returns:
            The replies by rank. Some are missing if the group was closed meanwhile.
        """
        wanted = list(self.connections if ranks is None else ranks)

        def missing() -> set[int]:
            return set(wanted) - self._replies.keys()

        with self.waiting_for(missing if use_timeout else None), self._changed:
            self._changed.wait_for(lambda: self.failure or self._closed.is_set() or not missing())
            self.check()
            return {rank: expect(kind, self._replies.pop(rank)) for rank in wanted if rank in self._replies}

    def on_notification(self, dispatcher: Dispatcher) -> None:
        """Sets the handlers of what ranks send with `notify`. They run on the sender's reader thread."""
        self._notifications = dispatcher

    @contextmanager
    def waiting_for(self, awaited_ranks: Callable[[], Collection[int]] | None) -> Iterator[None]:
        """Fails the group if the block outlasts the timeout, and blames the ranks that `awaited_ranks` then returns."""
        self._waited_seconds = 0
        self._awaited_ranks = awaited_ranks
        try:
            yield
        finally:
            self._awaited_ranks = None

    def call_unless_failed(self, function: Callable[[], T]) -> T:
        """Calls a library that would wait forever for a lost rank, on a thread that is abandoned if the group fails."""
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        with self.waiting_for(lambda: self.connections):
            while thread.is_alive():
                self.check()
                thread.join(_POLL_SECONDS)
        return result.result()

    def check(self, wait_seconds: float = 0) -> None:
        """Raises the group's failure, if it has one or gets one within `wait_seconds`."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM does not survive a fork. Make it in the process that uses it.")
        if wait_seconds and self.connections:
            with self._changed:
                self._changed.wait_for(lambda: self.failure, wait_seconds)
        if self.failure:
            raise type(self.failure)(*self.failure.args) from None

    def on_failure(self, callback: Callable[[AutoDeployError], None]) -> None:
        """Has `callback` called when the group fails, or at once if it has failed already."""
        with self._changed:
            self._failure_callbacks.append(callback)
            failure = self.failure
        if failure:
            callback(failure)

    def fail(self, error: AutoDeployError) -> None:
        """Records the failure, passes it on, and disconnects all ranks. Only the first call has any effect."""
        with self._changed:
            if self.failure or self._closed.is_set():
                return
            self.failure = error
            callbacks = list(self._failure_callbacks)
            self._changed.notify_all()
        if self._parent and isinstance(error, RankError):
            self._parent.fail(error)
        for callback in reversed(callbacks):  # So the children learn the cause before its consequences reach them.
            callback(error)
        self._disconnect()

    def close(self, last_command: object = None) -> None:
        """Sends `last_command` if there is one, disconnects the ranks, and gives them a moment to free their memory."""
        with self._changed:
            if self._closed.is_set() or os.getpid() != self._pid:
                return
            self._closed.set()
            self._failure_callbacks.clear()
            self._changed.notify_all()
        if self._send_queue:
            self._send_queue.put(None)
        if self._parent:
            with self._parent._changed, suppress(ValueError):
                self._parent._failure_callbacks.remove(self.fail)
        if last_command is not None:
            self.broadcast(last_command)
        self._disconnect(socket.SHUT_WR)
        if not self.failure:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for reader in set(self._readers) - {threading.current_thread()}:
                reader.join(max(0, deadline - time.monotonic()))
        self._disconnect()
        self.connections = {}
        self._notifications = Dispatcher()

    def _disconnect(self, how: int = socket.SHUT_RDWR) -> None:
        for connection in list(self.connections.values()):
            connection.shutdown(how)

    def _read(self, rank: int, connection: Connection) -> None:
        """Handles one rank's messages until its connection ends. This is that rank's reader thread."""
        dispatcher = Dispatcher()
        dispatcher.add(Heartbeat, lambda heartbeat: None)  # Every message ends the rank's silence.
        dispatcher.add(Progress, self._handle_progress)
        dispatcher.add(Reply, partial(self._handle_reply, rank))
        dispatcher.add(Notification, self._handle_notification)
        dispatcher.add(Failure, lambda failure: self.fail(failure.error))
        while True:
            try:
                message = connection.receive(self._protocol)
            except (EOFError, OSError):
                if not (self.failure or self._closed.is_set()):
                    self.fail(RankError(f"Rank {rank} died{self.describe_death(rank)}."))
                return
            except Exception as error:
                self.fail(RankError(f"A message of rank {rank} cannot be read ({describe(error)})."))
                return
            self._silent_seconds[rank] = 0
            try:
                dispatcher.dispatch(message)
            except AutoDeployError as error:
                self.fail(error)
            except Exception as error:
                self.fail(RankError(f"Serving rank {rank} failed ({describe(error)})."))

    def _handle_progress(self, progress: Progress) -> None:
        self._waited_seconds = 0

    def _handle_reply(self, rank: int, reply: Reply) -> None:
        with self._changed:
            self._replies[rank] = reply.message
            self._waited_seconds = 0
            self._changed.notify_all()

    def _handle_notification(self, notification: Notification) -> None:
        self._waited_seconds = 0
        self._notifications.dispatch(notification.message)

    def _watch(self) -> None:
        """Fails the group when a rank times out. This is the watchdog thread.

        It counts its own ticks and reads no clock, so a job that is suspended as a whole does not time out.
        """
        while not self._closed.wait(HEARTBEAT_SECONDS) and not self.failure:
            lost = self._tick()
            if lost:
                noun = "ranks" if len(lost) > 1 else "rank"
                numbers = ", ".join(map(str, sorted(lost)))
                problem = f"Timed out after {self.timeout:g} s of waiting for {noun} {numbers}."
                self.fail(RankError(f"{problem} If it is only slow, raise rank_timeout."))

    def _tick(self) -> Collection[int]:
        """Advances the timeouts by one heartbeat's time, and returns the ranks that have run out of it."""
        silent = []
        for rank in list(self._silent_seconds):
            self._silent_seconds[rank] += HEARTBEAT_SECONDS
            if self._silent_seconds[rank] > self.timeout:
                silent.append(rank)
        awaited_ranks = self._awaited_ranks
        if silent or not awaited_ranks:
            return silent
        self._waited_seconds += HEARTBEAT_SECONDS
        if self._waited_seconds > self.timeout:
            return awaited_ranks()
        return []
