"""`AsyncLLMEngine`: each request is an async generator."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.llmapi.result import RequestOutput
from autodeploy.shim.stepwise.base import EngineBase, PromptType, Snapshot

if TYPE_CHECKING:
    from autodeploy.inputs.processor import Prompt


class Stream(AsyncGenerator[RequestOutput, None]):
    """The outputs of a request that has started. Unlike a plain generator, it frees the request even if never read."""

    def __init__(self, request_id: str, result: RequestOutput, release: Callable[[], None]) -> None:
        self._request_id = request_id
        self._result = result
        self._release = weakref.finalize(self, release)
        self._on_reader_done = partial(_release_if_cancelled, self._release)
        self._reader: asyncio.Task[Any] | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        """Returns the stream itself, because vLLM's `add_request` is awaited and Furiosa's is not."""
        yield from ()
        return self

    async def asend(self, value: None) -> RequestOutput:
        if not self._release.alive:
            raise StopAsyncIteration
        self._watch(asyncio.current_task())
        try:
            output = Snapshot(self._request_id, await anext(self._result))
        except BaseException:
            await self.aclose()
            raise
        if output.finished:
            await self.aclose()
        return output

    async def athrow(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        await self.aclose()
        if value is not None:
            raise value
        raise error

    async def aclose(self) -> None:
        self._watch(None)
        self._release()

    def _watch(self, reader: "asyncio.Task[Any] | None") -> None:
        """Frees the request if this task is cancelled.

        A reader may be cancelled between two outputs, and leave the stream in a variable.
        """
        if reader is self._reader:
            return
        if self._reader:
            self._reader.remove_done_callback(self._on_reader_done)
        if reader:
            reader.add_done_callback(self._on_reader_done)
        self._reader = reader


def _release_if_cancelled(release: Callable[[], object], reader: "asyncio.Task[Any]") -> None:
    if reader.cancelled():
        release()


class AsyncLLMEngine(EngineBase):
    """An engine that gives each request's outputs as an async generator, as in vLLM."""

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields a request's outputs, each with all that was generated so far.

        The request starts when the first output is asked for.

        Args:
            prompt: A text, a `TextPrompt` or a `TokensPrompt`.
            sampling_params: How to sample, and when to stop.
            request_id: The caller's name for the request. No open request may have the same.
            lora_request: The LoRA adapter to use.

        Raises:
            RequestError: If the id is in use, or the request is invalid or fails.
        """
        async with aclosing(self.add_request(request_id, prompt, sampling_params, lora_request)) as stream:
            async for output in stream:
                yield output

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Checks and starts a request at once, and returns its outputs. The arguments are those of `generate`."""
        self._check_id(request_id)
        params = self._seeded(sampling_params)
        result = self.llm.generate_async(cast("Prompt", prompt), params, lora_request, streaming=True)
        self._open[request_id] = result
        return Stream(request_id, result, partial(self._release, request_id, result))

    async def abort(self, request_id: str) -> None:
        """Ends a request's generator with the finish reason "cancelled". An id that is not open is ignored."""
        self._abort(request_id)

    def _release(self, request_id: str, result: RequestOutput) -> None:
        if self._open.get(request_id) is result:  # After an abort, the id may be another request's.
            self._abort(request_id)
