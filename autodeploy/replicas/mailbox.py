"""Carries the tokens of many streams from a replica to the front in one message.

A message through Ray costs about a millisecond of CPU, so a stream of Serve for each request would let one GPU replica
keep the front busy. A request's call therefore returns only its last outputs. The others go from the replica's `Outbox`
to the front's `Mailbox`, which is an actor, since the front's own process cannot be called. Its `Inbox` takes them from
there. This module must not import PyTorch, since that actor would then hold it too.
"""

import asyncio
import contextvars
import itertools
import pickle
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from autodeploy.core.outputs import EngineOutput
from autodeploy.errors import describe
from autodeploy.replicas.errors import ReplicaLostError

Batch = list[EngineOutput]

_POLL_SECONDS = 5
_SILENCE_SECONDS = 60  # A mailbox that has not answered a poll for so long is given up.


@dataclass(frozen=True)
class Part:
    """One batch of a request's outputs. A call returns its last one, which may arrive before the others."""

    # Names the run of the call. After a network fault, Serve may repeat a call that a replica has in fact begun.
    run: bytes
    number: int
    batch: Batch


class Mailbox:
    """Holds the replicas' messages until the front takes them."""

    def __init__(self) -> None:
        self._messages = asyncio.Queue[bytes]()

    async def put(self, message: bytes) -> None:
        self._messages.put_nowait(message)

    async def take(self) -> list[bytes]:
        """Waits some seconds for a message, and returns all that there are."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                first = await self._messages.get()
            return [first, *(self._messages.get_nowait() for _ in range(self._messages.qsize()))]
        return []


class Outbox:
    """A replica's way to one mailbox. What is posted while a message is under way goes into the next one."""

    def __init__(self, put: Callable[[bytes], Awaitable[None]]) -> None:
        self._put = put
        self._gathered: list[tuple[int, Part]] = []
        self._sending = asyncio.Lock()

    async def send(self, key: int, batches: AsyncIterator[Batch]) -> Part:
        """Posts all of a request's batches but the last, under the key that the inbox has given it.

        Raises:
            ReplicaLostError: If the mailbox is lost.
        """
        run = uuid.uuid4().bytes
        num_posted = 0
        while not (batch := await anext(batches))[-1].finished:
            if not self._gathered:
                # In the request's own context, Ray would cancel the message along with that request.
                self._next_message = asyncio.create_task(self._send_gathered(), context=contextvars.Context())
            self._gathered.append((key, Part(run, num_posted, batch)))
            await asyncio.shield(self._next_message)
            num_posted += 1
        return Part(run, num_posted, batch)

    async def _send_gathered(self) -> None:
        async with self._sending:
            gathered = self._gathered
            self._gathered = []
            try:
                await self._put(pickle.dumps(gathered))
            except Exception as error:
                raise _lost(error) from None


class Inbox:
    """Takes the messages of one mailbox, and gives each request its batches."""

    def __init__(self, take: Callable[[], Awaitable[list[bytes]]]) -> None:
        self._keys = itertools.count()
        self._queues: dict[int, asyncio.Queue[Part | asyncio.Future[Part]]] = {}
        self._reader = asyncio.create_task(self._read(take))

    @property
    def is_lost(self) -> bool:
        return self._reader.done()

    async def receive(self, call: Callable[[int], Awaitable[Part]]) -> AsyncGenerator[Batch, None]:
        """Makes a call with a new key, and yields its batches in their order. Closing this cancels the call.

        Raises:
            ReplicaLostError: If the mailbox is lost, or two replicas run the call.
        """
        key = next(self._keys)
        queue = self._queues[key] = asyncio.Queue()
        running = asyncio.ensure_future(call(key))
        running.add_done_callback(queue.put_nowait)
        run: bytes | None = None
        arrived: dict[int, Batch] = {}
        try:
            for number in itertools.count():
                while number not in arrived:
                    item = await queue.get()
                    part = item.result() if isinstance(item, asyncio.Future) else item
                    if run not in (None, part.run):
                        raise ReplicaLostError("Serve has sent the request to two replicas.")
                    run = part.run
                    arrived[part.number] = part.batch
                batch = arrived.pop(number)
                yield batch
                if batch[-1].finished:
                    return
        finally:
            del self._queues[key]
            running.cancel()

    async def _read(self, take: Callable[[], Awaitable[list[bytes]]]) -> None:
        try:
            while True:
                for message in await asyncio.wait_for(take(), _SILENCE_SECONDS):
                    for key, part in pickle.loads(message):
                        if key in self._queues:  # Otherwise the request was aborted, or runs again under another key.
                            self._queues[key].put_nowait(part)
        except Exception as error:
            for queue in self._queues.values():
                failure = asyncio.get_running_loop().create_future()
                failure.set_exception(_lost(error))
                queue.put_nowait(failure)


def _lost(error: Exception) -> ReplicaLostError:
    return ReplicaLostError(f"The front's mailbox is lost ({describe(error)}).")
