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
from autodeploy.utils.fork import OwningProcess

if TYPE_CHECKING:
    from torch import Tensor


class _LoopWaker:
    """Wakes the waiting tasks of one event loop, from another thread.

    A step has outputs for many tasks, and each call into a loop is a system call. So one call wakes all that are due.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._is_scheduled = False

    def wake(self, waiter: "asyncio.Future[None]") -> None:
        self._due.append(waiter)
        if not self._is_scheduled:
            self._is_scheduled = True
            try:
                waiter.get_loop().call_soon_threadsafe(self._wake_due)
            except RuntimeError:  # The loop has closed.
                self._due.clear()
                self._is_scheduled = False

    def _wake_due(self) -> None:
        self._is_scheduled = False  # First, so that a waiter who comes too late for this round schedules another.
        while self._due:
            waiter = self._due.popleft()
            if not waiter.done():
                waiter.set_result(None)


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker] = WeakKeyDictionary()


class OutputQueue:
    """Carries a request's updates from the engine's thread to any thread or event loop."""

    def __init__(self) -> None:
        self.updates: deque[EngineOutput] = deque()
        self.closed = False
        self.changed = threading.Condition()
        self._waiters: list[tuple[_LoopWaker, asyncio.Future[None]]] = []

    def put(self, update: EngineOutput) -> None:
        with self.changed:
            self.updates.append(update)
            self.closed = update.finished
            self.changed.notify_all()
            waiters = self._waiters
            self._waiters = []
        for waker, waiter in waiters:
            waker.wake(waiter)

    def is_ready(self) -> bool:
        """Whether there is an update to read, or none will come any more."""
        return self.closed or bool(self.updates)

    async def ready(self) -> None:
        """Waits until `is_ready`, without blocking the event loop."""
        with self.changed:
            if self.is_ready():
                return
            loop = asyncio.get_running_loop()
            waker = _wakers.get(loop)
            if waker is None:
                waker = _wakers.setdefault(loop, _LoopWaker())
            waiter = loop.create_future()
            self._waiters.append((waker, waiter))
        await waiter


class RequestOutput:
    """A request's result, and an iterator over its updates.

    It advances only while it is iterated or waited for, with or without `async`. Either raises `RequestError` if the
    request has failed, and `RuntimeError` in a process that was forked before it had finished.

    Attributes:
        request_id: The request's number within its LLM.
        prompt: The prompt's text, if it was given as text.
        prompt_token_ids: The prompt's tokens.
        outputs: The `n` answers so far.
        finished: Whether the request has ended.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        context_logits: The prompt's logits, with `return_context_logits`.
        embedding: The result of `embed_async`.
        metrics_dict: Latencies in seconds once it has ended, with `return_perf_metrics`.
    """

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
        self.cached_tokens = 0
        self.context_logits: Tensor | None = None
        self.embedding: Tensor | None = None
        self.metrics_dict: dict[str, float] = {}
        self._queue = mailbox
        self._abort: Callable[[int], None] | None = abort  # It also keeps the engine alive until this request ends.
        self._aborted = False
        self._process = OwningProcess()
        self._error: RequestError | None = None

    def __repr__(self) -> str:
        fields = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    def abort(self) -> None:
        """Stops the work. What was generated stays, with the finish reason "cancelled"."""
        abort = self._abort  # Another thread may clear it.
        if abort:
            self._process.check()
            self._aborted = True
            abort(self.request_id)

    def aborted(self) -> bool:
        """Whether `abort` was called before the request had ended."""
        return self._aborted

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the request's end, and returns this object.

        Args:
            timeout: The most seconds to wait. None waits without limit.

        Raises:
            TimeoutError: If the time runs out. The request goes on, and can be waited for again.
            RequestError: If the request has failed.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._has_ended():
            seconds_left = None if deadline is None else deadline - time.monotonic()
            has_advanced = self._advance(seconds_left)
            if not has_advanced and not self.finished:
                raise TimeoutError(f"Request {self.request_id} did not finish in {timeout} s.")
        return self

    async def aresult(self) -> Self:
        """Waits for the request's end without blocking the event loop, and returns this object."""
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
            await self._queue.ready()
            if self._advance(0):
                return self
        raise StopAsyncIteration

    def catch_up(self) -> None:
        """Adds the updates that have already come to this step of iteration. An error among them waits for the next."""
        updates = self._queue.updates
        if updates:
            self._process.check()
            with self._queue.changed:
                while updates:
                    self._apply(updates.popleft())

    def _has_ended(self) -> bool:
        """Returns whether the request has ended, and raises its error if it has failed, or can never end here."""
        if self._error:
            raise self._error
        if not self.finished:
            self._process.check()
        return self.finished

    def _advance(self, timeout: float | None) -> bool:
        """Applies one update. Returns False if none comes in time, or another consumer has taken the last."""
        with self._queue.changed:
            self._queue.changed.wait_for(self._queue.is_ready, timeout)
            if not self._queue.updates:
                return False
            for output in self.outputs:
                output._last_text_len = len(output.text)
                output._last_token_ids_len = len(output.token_ids)
                output._last_logprobs_len = len(output.logprobs)
            self._apply(self._queue.updates.popleft())
        self._has_ended()  # Raises if that update was an error.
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
