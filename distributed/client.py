"""A rank's side of a control group: it receives commands, and sends replies and heartbeats."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from autodeploy.distributed.dispatcher import Message, expect
from autodeploy.distributed.messages import Failure, Heartbeat, Notification, Progress, Reply
from autodeploy.distributed.rendezvous import RendezvousInfo, connect
from autodeploy.distributed.serialization import Codec
from autodeploy.errors import AutoDeployError, RankError, describe

HEARTBEAT_SECONDS = 0.5
# A stuck rank sends so many more heartbeats. That lets a watchdog which is nearer to the cause time out first.
_HEARTBEATS_WHILE_STUCK = 5


class ControlClient:
    """A rank's connection to its driver. It sends heartbeats for as long as it is open and the rank is not stuck.

    Attributes:
        on_driver_lost: Is called on the heartbeat thread when the driver has gone, perhaps while this rank waits for
            it in a collective.
        count_progress: Returns a count of the work done so far, or None while the rank is idle. A count that stands
            still means that the rank is stuck.
    """

    def __init__(self, rendezvous: RendezvousInfo, rank: int, protocol: Codec) -> None:
        self.rank = rank
        self.connection = connect(rendezvous, rank)
        self.on_driver_lost: Callable[[], None] = lambda: None
        self.count_progress: Callable[[], int | None] = lambda: None
        self._protocol = protocol
        self._closed = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="autodeploy-heartbeat", daemon=True).start()

    def commands(self) -> Iterator[object]:
        """Yields the driver's commands until it disconnects, and sleeps between them."""
        while True:
            try:
                command = self.connection.receive(self._protocol)
            except (EOFError, OSError):
                return
            yield command

    def receive(self, kind: type[Message]) -> Message:
        """Waits for the next message, which must be of this type.

        Raises:
            EOFError: If the driver has disconnected. It may also be an `OSError`.
        """
        return expect(kind, self.connection.receive(self._protocol))

    def reply(self, message: object) -> None:
        """Sends the result of a command, which the driver gets from `collect_replies`."""
        self._send(Reply(message))

    def notify(self, message: object) -> None:
        """Sends a message to the handler that the driver has set with `on_notification`."""
        self._send(Notification(message))

    def report_progress(self) -> None:
        """Keeps the driver from timing out while a long command makes progress."""
        self._send(Progress())

    def report_error(self, error: BaseException, ends_job: bool = False) -> None:
        """Fails the driver's control group.

        Args:
            error: One of this package's errors keeps its type. Any other becomes a `RankError`, which ends the job.
            ends_job: Whether every error is to become a `RankError`.
        """
        if isinstance(error, RankError):
            self._send(Failure(error))
        elif isinstance(error, AutoDeployError) and not ends_job:
            self._send(Failure(type(error)(f"On rank {self.rank}: {error}")))
        else:
            # If another rank's death is the cause, the driver should learn of that first.
            time.sleep(2 * HEARTBEAT_SECONDS)
            self._send(Failure(RankError(f"Rank {self.rank} failed ({describe(error)}).")))

    def close(self) -> None:
        self._closed.set()
        self.connection.shutdown()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # The driver has gone, so `commands` will end.
            self.connection.send(message, self._protocol)

    def _send_heartbeats(self) -> None:
        last_count = None
        num_stuck = 0
        try:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                count = self.count_progress()
                if count is not None and count == last_count:
                    num_stuck += 1
                else:
                    num_stuck = 0
                last_count = count
                if num_stuck < _HEARTBEATS_WHILE_STUCK:
                    self.connection.send(Heartbeat(), self._protocol)
        except OSError:
            if not self._closed.is_set():
                self.on_driver_lost()
