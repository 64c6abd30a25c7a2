"""The caller's handle on a request."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor


class _Alarm:
    """Wakes the tasks of one event loop. A step has news for many, and each call into a loop is a system call."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._is_ringing = False

    def ring(self, waiter: "asyncio.Future[None]") -> None:
        self._due.append(waiter)
        if not self._is_ringing:
            self._is_ringing = True
            try:
                waiter.get_loop().call_soon_threadsafe(self._wake)
            except RuntimeError:  # The loop has closed.
                self._due.clear()
                self._is_ringing = False

    def _wake(self) -> None:
        self._is_ringing = False  # First, so that a waiter who comes too late for this round rings again.
        while self._due:
            if not (waiter := self._due.popleft()).done():
                waiter.set_result(None)


_alarms: WeakKeyDictionary[asyncio.AbstractEventLoop, _Alarm] = WeakKeyDictionary()


class OutputQueue:
    """Carries a request's updates from the engine's thread to any thread or event loop."""

    def __init__(self) -> None:
        self.updates: deque[EngineOutput] = deque()
        self.closed = False
        self.changed = threading.Condition()
        self._waiters: list[tuple[_Alarm, asyncio.Future[None]]] = []

    def put(self, update: EngineOutput) -> None:
        with self.changed:
            self.updates.append(update)
            self.closed = update.finished
            self.changed.notify_all()
            waiters = self._waiters
            self._waiters = []
        for alarm, waiter in waiters:
            alarm.ring(waiter)

    def is_ready(self) -> bool:
        return self.closed or bool(self.updates)

    async def ready(self) -> None:
        with self.changed:
            if self.is_ready():
                return
            loop = asyncio.get_running_loop()
            alarm = _alarms.get(loop) or _alarms.setdefault(loop, _Alarm())
            waiter = loop.create_future()
            self._waiters.append((alarm, waiter))
        await waiter


class RequestOutput:
    """A request's result, and an iterator over its updates. It advances only while it is iterated or waited for."""

    def __init__(
        self,
        request_id: int,
        prompt: str | None,
        prompt_token_ids: list[int],
        n: int,
        mailbox: OutputQueue,
        abort: Callable[[int], None],
    ) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.outputs = [CompletionOutput(index) for index in range(n)]
        self.finished = False
        self.cached_tokens = 0  # Prompt tokens that came from the prefix cache.
        self.context_logits: Tensor | None = None
        self.embedding: Tensor | None = None  # For `embed_async`.
        self.metrics_dict: dict[str, float] = {}
        self._mailbox = mailbox
        self._abort: Callable[[int], None] | None = abort  # It also keeps the engine alive until this request ends.
        self._aborted = False
        self._error: RequestError | None = None

    def __repr__(self) -> str:
        fields = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    def abort(self) -> None:
        """Stops the work. What was generated stays, with the finish reason "cancelled"."""
        if abort := self._abort:
            self._aborted = True
            abort(self.request_id)

    def aborted(self) -> bool:
        return self._aborted

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After a `TimeoutError` the request goes on, and can be waited for again."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._has_ended():
            if not self._advance(None if deadline is None else deadline - time.monotonic()) and not self.finished:
                raise TimeoutError(f"Request {self.request_id} did not finish in {timeout} s.")
        return self

    async def aresult(self) -> Self:
        async for _ in self:
            pass
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        while not self._has_ended():
            if self._advance(None):
                return self
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        while not self._has_ended():
            await self._mailbox.ready()
            if self._advance(0):
                return self
        raise StopAsyncIteration

    def catch_up(self) -> None:
        """Adds the updates that have already come to this step of iteration. An error among them waits for the next."""
        updates = self._mailbox.updates
        if updates:
            with self._mailbox.changed:
                while updates:
                    self._apply(updates.popleft())

    def _has_ended(self) -> bool:
        if self._error:
            raise self._error
        return self.finished

    def _advance(self, timeout: float | None) -> bool:
        """Takes in one update, unless none comes in time or another consumer took the last."""
        with self._mailbox.changed:
            self._mailbox.changed.wait_for(self._mailbox.is_ready, timeout)
            if not self._mailbox.updates:
                return False
            for output in self.outputs:
                output._last_text_len, output._last_token_ids_len = len(output.text), len(output.token_ids)
                output._last_logprobs_len = len(output.logprobs)
            self._apply(self._mailbox.updates.popleft())
        self._has_ended()
        return True

    def _apply(self, update: EngineOutput) -> None:
        for new in update.outputs:
            output = self.outputs[new.index]
            output.text += new.text
            output.token_ids += new.token_ids
            output.logprobs += new.logprobs
            output.prompt_logprobs += new.prompt_logprobs
            output.cumulative_logprob = new.cumulative_logprob
            output.generation_logits = new.generation_logits
            output.finish_reason = new.finish_reason
            output.stop_reason = new.stop_reason
        self.cached_tokens = update.cached_tokens
        self.context_logits = update.context_logits
        self.embedding = update.embedding
        self.metrics_dict = update.metrics
        self.finished = update.finished
        self._error = update.error
        if self.finished:
            self._abort = None
