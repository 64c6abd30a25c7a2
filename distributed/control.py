"""A driver and the ranks that take its orders, from both sides: asking, answering, and noticing that one is lost."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from autodeploy import __version__
from autodeploy.distributed import serialization
from autodeploy.distributed.connection import Connection, RendezvousInfo, join, open_door
from autodeploy.errors import AutoDeployError, RankError, describe

T = TypeVar("T")
Summon = Callable[[RendezvousInfo], None]  # Brings an invitation to the ranks.

_TICK = 0.5  # Seconds. Timeouts count ticks, so a job that is suspended as a whole does not run into them.
_STUCK_TICKS = 5  # The head start of a watch that is nearer to the cause.
_LEAVING_SECONDS = 5


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


class ControlGroup:
    """The driver's side. The first failure is final. It reaches the crews below, and a `RankError` also those above."""

    def __init__(self, timeout: float, parent: "ControlGroup | None" = None) -> None:
        self.timeout = timeout
        self._parent = parent
        self.links: dict[int, Connection] = {}
        self.failure: AutoDeployError | None = None
        self.on_note: Callable[[int, Any], None] = lambda rank, note: None  # Runs on that rank's reading thread.
        self.explain_loss: Callable[[int], str] = parent.explain_loss if parent else lambda rank: ""
        self._callbacks: list[Callable[[AutoDeployError], None]] = []
        self._answers: dict[int, Any] = {}
        self._silence: dict[int, float] = {}
        self._awaited: Callable[[], Collection[int]] | None = None
        self._stall = 0.0  # For how long they have been awaited.
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._readers: list[threading.Thread] = []
        self._outbox: SimpleQueue[tuple[bytes, list[memoryview]] | None] | None = None
        self._pid = os.getpid()
        if parent:
            parent.on_failure(self.fail)

    def recruit(self, ranks: Collection[int], other_hosts: bool, summon: Summon) -> None:
        with open_door(other_hosts) as (invitation, arrivals):
            summon(invitation)
            threading.Thread(target=self._watch, name="autodeploy-watch", daemon=True).start()
            with self.waiting_for(lambda: set(ranks) - self.links.keys()):
                while len(self.links) < len(ranks):
                    self.check()
                    with suppress(Empty):
                        self._take_on(*arrivals.get(timeout=0.05))
        self.links = dict(sorted(self.links.items()))

    def _take_on(self, rank: int, release: str, link: Connection) -> None:
        if release != __version__:
            raise RankError(f"Rank {rank} has autodeploy {release}, not {__version__}. Install one release everywhere.")
        self.links[rank], self._silence[rank] = link, 0
        self._readers.append(
            threading.Thread(target=self._read, args=(rank, link), name="autodeploy-link", daemon=True)
        )
        self._readers[-1].start()

    def tell(self, order: Any, ranks: Collection[int] | None = None) -> None:
        self.check()
        self._send(serialization.encode(order), ranks)

    def post(self, order: Any) -> None:
        """Tells all ranks, from a thread that neither Ctrl-C nor a rank that does not read can trouble."""
        self.check()
        encoded = serialization.encode(order)

        def deliver(outbox: Any) -> None:
            while encoded := outbox.get():
                self._send(encoded, None)

        with self._changed:
            if self._outbox is None:
                self._outbox = SimpleQueue()
                threading.Thread(target=deliver, args=(self._outbox,), name="autodeploy-post", daemon=True).start()
        self._outbox.put(encoded)

    def _send(self, encoded: tuple[bytes, list[memoryview]], ranks: Collection[int] | None) -> None:
        for rank, link in list(self.links.items()):
            if ranks is None or rank in ranks:
                with suppress(OSError):  # Its reader will say what has happened.
                    link.send_bytes(*encoded)

    def hand_over(self, descriptor: int) -> None:
        """Gives an open file to ranks of this host."""
        for link in self.links.values():
            with suppress(OSError):
                link.send_file(descriptor)

    def answers(self, ranks: Collection[int] | None = None, patient: bool = False) -> dict[int, Any]:
        """Waits for one answer of each rank. Unless `patient`, they must answer or send a note within the timeout."""
        wanted = list(self.links if ranks is None else ranks)
        with self.waiting_for(None if patient else lambda: set(wanted) - self._answers.keys()), self._changed:
            self._changed.wait_for(lambda: self.failure or self._closed.is_set() or self._answers.keys() >= set(wanted))
            self.check()
            return {rank: self._answers.pop(rank) for rank in wanted if rank in self._answers}

    @contextmanager
    def waiting_for(self, awaited: Callable[[], Collection[int]] | None) -> Iterator[None]:
        """If the block outlasts the timeout, the control group fails, and blames the ranks that `awaited` gives."""
        self._stall = 0
        self._awaited = awaited
        try:
            yield
        finally:
            self._awaited = None

    def unless_failed(self, function: Callable[[], T]) -> T:
        """Calls a library that would wait for a lost rank, on a thread that can be left behind."""
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        (thread := threading.Thread(target=call, daemon=True)).start()
        with self.waiting_for(lambda: self.links):
            while thread.is_alive():
                self.check()
                thread.join(0.05)
        return result.result()

    def check(self, patience: float = 0) -> None:
        """Raises the failure, if there is one or comes one within so many seconds."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM does not survive a fork. Make it in the process that uses it.")
        if patience and self.links:
            with self._changed:
                self._changed.wait_for(lambda: self.failure, patience)
        if self.failure:
            raise type(self.failure)(*self.failure.args) from None

    def on_failure(self, callback: Callable[[AutoDeployError], None]) -> None:
        with self._changed:
            self._callbacks.append(callback)
            failure = self.failure
        if failure:
            callback(failure)

    def fail(self, error: AutoDeployError) -> None:
        with self._changed:
            if self.failure or self._closed.is_set():
                return
            self.failure, callbacks = error, list(self._callbacks)
            self._changed.notify_all()
        if self._parent and isinstance(error, RankError):
            self._parent.fail(error)
        for callback in reversed(callbacks):  # The crews below learn the cause before its consequences reach them.
            callback(error)
        self._hang_up()

    def close(self, last_order: Any = None) -> None:
        """Gives the ranks a moment to let go of their memory."""
        with self._changed:
            if self._closed.is_set() or os.getpid() != self._pid:
                return
            self._closed.set()
            self._callbacks.clear()
            self._changed.notify_all()
        if self._outbox:
            self._outbox.put(None)
        if self._parent:
            with self._parent._changed, suppress(ValueError):
                self._parent._callbacks.remove(self.fail)
        if last_order:
            self.tell(last_order)
        self._hang_up(socket.SHUT_WR)
        deadline = time.monotonic() + (0 if self.failure else _LEAVING_SECONDS)
        for reader in set(self._readers) - {threading.current_thread()}:
            reader.join(max(0, deadline - time.monotonic()))
        self._hang_up()
        self.links = {}
        self.on_note = lambda rank, note: None

    def _hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        for link in list(self.links.values()):
            link.hang_up(how)

    def _read(self, rank: int, link: Connection) -> None:
        while True:
            try:
                kind, content = link.receive()
            except (EOFError, OSError):
                if not (self.failure or self._closed.is_set()):
                    self.fail(RankError(f"Rank {rank} died{self.explain_loss(rank)}."))
                return None
            except Exception as error:
                return self.fail(RankError(f"A message of rank {rank} cannot be read ({describe(error)})."))
            self._silence[rank] = 0
            if kind == "answer":
                with self._changed:
                    self._answers[rank], self._stall = content, 0
                    self._changed.notify_all()
            elif kind == "error":
                self.fail(content)
            elif kind == "note":
                self._stall = 0
                try:
                    self.on_note(rank, content)
                except Exception as error:
                    is_ours = isinstance(error, AutoDeployError)
                    self.fail(error if is_ours else RankError(f"Serving rank {rank} failed ({describe(error)})."))  # type: ignore[arg-type]

    def _watch(self) -> None:
        while not self._closed.wait(_TICK) and not self.failure:
            for rank in list(self._silence):
                self._silence[rank] += _TICK
            lost: Collection[int] = [rank for rank, silence in list(self._silence.items()) if silence > self.timeout]
            if (awaited := self._awaited) and not lost:
                self._stall += _TICK
                lost = awaited() if self._stall > self.timeout else ()
            if lost:
                advice = "If it is only slow, raise rank_timeout."
                self.fail(RankError(f"Timed out after {self.timeout:g} s of waiting for {ranks_text(lost)}. {advice}"))


class ControlClient:
    """A rank's side. It gives signs of life for as long as it is open, and not stuck."""

    def __init__(self, invitation: RendezvousInfo, rank: int) -> None:
        self.rank = rank
        self.link = join(invitation, rank)
        self.on_loss: Callable[[], None] = lambda: None  # The driver has gone, perhaps while this rank waits for it.
        self.progress: Callable[[], int | None] = lambda: None  # While the rank has work, a count of what is done.
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="autodeploy-beat", daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        """Sleeps between orders, and ends when the driver hangs up."""
        while True:
            try:
                order = self.link.receive()
            except (EOFError, OSError):
                return
            yield order

    def answer(self, content: Any = None) -> None:
        self._send("answer", content)

    def note(self, content: Any = None) -> None:
        self._send("note", content)

    def report(self, error: BaseException, ends_job: bool = False) -> None:
        """Fails the driver's group. Unless `ends_job`, an error of ours keeps its type. Any other ends the job."""
        if isinstance(error, RankError):
            self._send("error", error)
        elif isinstance(error, AutoDeployError) and not ends_job:
            self._send("error", type(error)(f"On rank {self.rank}: {error}"))
        else:
            time.sleep(2 * _TICK)  # If this comes of another rank's death, the driver should hear of that first.
            self._send("error", RankError(f"Rank {self.rank} failed ({describe(error)})."))

    def close(self) -> None:
        self._closed.set()
        self.link.hang_up()

    def _send(self, kind: str, content: Any) -> None:
        with suppress(OSError):  # The next wait for an order ends.
            self.link.send((kind, content))

    def _beat(self) -> None:
        done = None
        stuck = 0
        try:
            while not self._closed.wait(_TICK):
                before = done
                done = self.progress()
                stuck = stuck + 1 if done is not None and done == before else 0
                if stuck < _STUCK_TICKS:
                    self.link.send(("beat", None))
        except OSError:
            if not self._closed.is_set():
                self.on_loss()
