"""A running request, whose outputs are read as OpenLLM's records."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self

from autodeploy.core.outputs import CompletionOutput
from autodeploy.llmapi.result import RequestOutput


class RunningRequest:
    """A request that the engine has started. Wait for its records, or iterate over them as a stream.

    A record is a dict of the `text` so far, its `usage` and its `finish_reason`. Leaving the `with` block aborts the
    request, so that a reader who leaves frees its resources.
    """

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
        """Waits for the end, and returns a record for each of the `n` completions."""
        return list(map(self._record, self._result.result().outputs))

    async def wait_async(self) -> list[dict[str, Any]]:
        return list(map(self._record, (await self._result).outputs))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _ in self._result:
            yield from self._record_if_due()

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        async for _ in self._result:
            for record in self._record_if_due():
                yield record

    def _record_if_due(self) -> Iterator[dict[str, Any]]:
        record = self._record(self._result.outputs[0])
        count = record["usage"]["completion_tokens"]
        if self._result.finished or count >= self._next_due:
            self._next_due = count + self._interval
            yield record

    def _record(self, output: CompletionOutput) -> dict[str, Any]:
        num_prompt = len(self._result.prompt_token_ids)
        num_completion = output.length - self._num_echoed
        usage = {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
        }
        return {"text": output.text, "usage": usage, "finish_reason": output.finish_reason}


async def start_in_thread(start: Callable[..., RunningRequest], *args: Any) -> RunningRequest:
    """Runs `start` in a thread, since it tokenizes and may load the model.

    If the caller is cancelled meanwhile, the request is aborted as soon as it has started.
    """

    def discard(done: "asyncio.Future[RunningRequest]") -> None:
        if not done.cancelled() and not done.exception():
            done.result().__exit__()

    starting = asyncio.get_running_loop().run_in_executor(None, start, *args)
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(discard)
        raise
