"""A running request, read in OpenLLM's shapes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self

from autodeploy.core.outputs import CompletionOutput
from autodeploy.llmapi.result import RequestOutput


class Answer:
    """The work ends with the `with` block, so that a reader who leaves frees it."""

    def __init__(self, result: RequestOutput, echo: bool, stream_interval: int) -> None:
        self._result = result
        self._interval = stream_interval
        self._num_echoed = len(result.prompt_token_ids) if echo else 0
        self._next_due = 1  # The number of tokens at which a stream next has a record.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._result.abort()

    def wait(self) -> list[dict[str, Any]]:
        """A record for each of the `n` answers."""
        return list(map(self._record, self._result.result().outputs))

    async def wait_async(self) -> list[dict[str, Any]]:
        return list(map(self._record, (await self._result).outputs))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _ in self._result:
            yield from self._due()

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        async for _ in self._result:
            for record in self._due():
                yield record

    def _due(self) -> Iterator[dict[str, Any]]:
        record = self._record(self._result.outputs[0])
        count = record["usage"]["completion_tokens"]
        if self._result.finished or count >= self._next_due:
            self._next_due = count + self._interval
            yield record

    def _record(self, output: CompletionOutput) -> dict[str, Any]:
        prompt = len(self._result.prompt_token_ids)
        completion = output.length - self._num_echoed
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"text": output.text, "usage": usage, "finish_reason": output.finish_reason}


async def started(start: Callable[..., Answer], *args: Any) -> Answer:
    """Runs `start` in a thread, since it tokenizes and may deploy the model. If cancelled, it leaves no work behind."""

    def discard(done: "asyncio.Future[Answer]") -> None:
        if not done.cancelled() and not done.exception():
            done.result().__exit__()

    starting = asyncio.get_running_loop().run_in_executor(None, start, *args)
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(discard)
        raise
