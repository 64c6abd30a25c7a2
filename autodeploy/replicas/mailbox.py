"""Carries the tokens of many streams from a replica to the front in one message.

A message through Ray costs about a millisecond of CPU, so a stream of Serve for each request would let one GPU replica
keep the front busy. A request's call therefore returns only its last outputs. The others go from the replica's `Outbox`
to the front's `Mailbox`, which is an actor, since the front's own process cannot be called. Its `Inbox` takes them from
there.
"""

import asyncio
import contextvars
import itertools
import pickle
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from autodeploy.core.outputs import EngineOutput
from autodeploy.errors import describe
from autodeploy.replicas.messages import ReplicaLostError

Batch = list[EngineOutput]


@dataclass(frozen=True)
class Ending:
    """What a request's call returns."""

    num_earlier: int  # The batches that went to the mailbox, some of which may still be there.
    batch: Batch


class Mailbox:
    """Holds the replicas' messages until the front takes them."""

    def __init__(self) -> None:
        self._messages = asyncio.Queue[bytes]()

    async def put(self, message: bytes) -> None:
        self._messages.put_nowait(message)

    async def take(self) -> list[bytes]:
        """Waits for a message, and returns all that there are."""
        first = await self._messages.get()
        return [first, *(self._messages.get_nowait() for _ in range(self._messages.qsize()))]


class Outbox:
    """A replica's way to one mailbox. What is posted while a message is under way goes into the next one."""

    def __init__(self, put: Callable[[bytes], Awaitable[None]]) -> None:
        self._put = put
        self._gathered: list[tuple[int, Batch]] = []
        self._sending = asyncio.Lock()

    async def send(self, key: int, batches: AsyncIterator[Batch]) -> Ending:
        """Posts all of a request's batches but the last, under the key that the inbox has given it.

        Raises:
            ReplicaLostError: If the mailbox is lost.
        """
        num_posted = 0
        while not (batch := await anext(batches))[-1].finished:
            if not self._gathered:
                # In the request's own context, Ray would cancel the message along with that request.
                self._next_message = asyncio.create_task(self._send_gathered(), context=contextvars.Context())
            self._gathered.append((key, batch))
            await asyncio.shield(self._next_message)
            num_posted += 1
        return Ending(num_posted, batch)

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
        self._queues: dict[int, asyncio.Queue[Batch | asyncio.Future[Ending]]] = {}
        self._reader = asyncio.create_task(self._read(take))

    @property
    def is_lost(self) -> bool:
        return self._reader.done()

    async def receive(self, call: Callable[[int], Awaitable[Ending]]) -> AsyncGenerator[Batch, None]:
        """Makes a call with a new key, and yields its batches in their order. Closing this cancels the call.

        Raises:
            ReplicaLostError: If the mailbox is lost.
        """
        key = next(self._keys)
        queue = self._queues[key] = asyncio.Queue()
        running = asyncio.ensure_future(call(key))
        running.add_done_callback(queue.put_nowait)
        ending: Ending | None = None
        num_received = 0
        try:
            while not ending or num_received < ending.num_earlier:
                item = await queue.get()
                if isinstance(item, asyncio.Future):
                    ending = item.result()
                else:
                    num_received += 1
                    yield item
            yield ending.batch
        finally:
            del self._queues[key]
            running.cancel()

    async def _read(self, take: Callable[[], Awaitable[list[bytes]]]) -> None:
        try:
            while True:
                for message in await take():
                    for key, batch in pickle.loads(message):
                        if key in self._queues:  # Otherwise the request was aborted, or runs again under another key.
                            self._queues[key].put_nowait(batch)
        except Exception as error:
            for queue in self._queues.values():
                failure = asyncio.get_running_loop().create_future()
                failure.set_exception(_lost(error))
                queue.put_nowait(failure)


def _lost(error: Exception) -> ReplicaLostError:
    return ReplicaLostError(f"The front's mailbox is lost ({describe(error)}).")
