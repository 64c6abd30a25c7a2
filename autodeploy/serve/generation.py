"""Submits the prompts of one HTTP request to the LLM, and streams their outputs back."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from autodeploy import LLM, CompletionOutput, LoRARequest, RequestOutput, SamplingParams
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.metrics import Metrics


class Generation:
    """The engine requests that belong to one HTTP request, one for each prompt. `Service.admit` makes it.

    Iterating gives a list for each step. It has a `CompletionOutput` for each answer that has moved on, which holds
    only what is new. The answers of all prompts are numbered in one sequence.

    Args:
        llm: The model that runs the requests.
        lora: The adapter that the HTTP request has named, if any.
        model_name: What the reply calls the model.
        metrics: Where each finished prompt is recorded.
        check_health: Raises if the engine has failed or the server is stopping.
        on_finished: Called with this object once all its prompts have finished.
    """

    def __init__(
        self,
        llm: LLM,
        lora: LoRARequest | None,
        model_name: str,
        metrics: Metrics,
        check_health: Callable[[], None],
        on_finished: Callable[["Generation"], None],
    ) -> None:
        self.lora = lora
        self.model_name = model_name
        self.results: list[RequestOutput] = []
        self.discards_output = False  # With max_tokens=0, the one token that the engine must make does not count.
        self._llm = llm
        self._metrics = metrics
        self._check_health = check_health
        self._on_finished = on_finished
        self._is_aborted = False
        # Totals over all prompts, since a stream may report them with each step of each prompt.
        self._num_prompt_tokens = 0
        self._num_cached_tokens = 0
        self._num_new_tokens = 0
        self._num_finished = 0

    def submit(self, prompt: Prompt, params: SamplingParams, streaming: bool, cache_salt: str | None = None) -> None:
        """Passes a prompt to `LLM.generate_async`.

        That tokenizes, reads images and compiles a grammar, so call this through `Service.run_in_thread`.
        """
        self._start(
            lambda: self._llm.generate_async(
                prompt, params, streaming=streaming, cache_salt=cache_salt, lora_request=self.lora
            )
        )

    def submit_embedding(self, text: str | list[int], **options: Any) -> None:
        """Passes a text to `LLM.embed_async`. Call this through `Service.run_in_thread` too."""
        self._start(partial(self._llm.embed_async, text, lora_request=self.lora, **options))

    def submit_classification(self, text: str | list[int], **options: Any) -> None:
        """Passes a text to `LLM.classify_async`, likewise."""
        self._start(partial(self._llm.classify_async, text, lora_request=self.lora, **options))

    def submit_pair(self, pair: tuple[str, str], **options: Any) -> None:
        """Passes a query and a document to `LLM.score_async`, likewise."""
        self._start(partial(self._llm.score_async, *pair, lora_request=self.lora, **options))

    def _start(self, make_request: Callable[[], RequestOutput]) -> None:
        try:
            if not self._is_aborted:
                result = make_request()
                self._num_prompt_tokens += len(result.prompt_token_ids)
                self.results.append(result)
        finally:
            if self._is_aborted:  # The event loop may have aborted while this thread made the request.
                self.abort()
            self._check_health()

    def abort(self) -> None:
        self._is_aborted = True
        for result in self.results:
            result.abort()

    def usage(self) -> dict[str, Any]:
        """Returns the token counts so far, as OpenAI's `usage` object."""
        completion_tokens = 0 if self.discards_output else self._num_new_tokens
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._num_prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    async def wait_for(self, num_prompts: int) -> None:
        """Waits until the first so many prompts have finished. Use this or iteration, not both."""
        while self._num_finished < num_prompts:
            async for _ in self._stream_prompt(self._num_finished):
                pass

    def __aiter__(self) -> AsyncIterator[list[CompletionOutput]]:
        if len(self.results) == 1:
            return self._stream_prompt(0)
        return self._stream_all_prompts()

    async def _stream_prompt(self, number: int) -> AsyncIterator[list[CompletionOutput]]:
        result = self.results[number]
        first_index = number * len(result.outputs)
        unfinished = result.outputs
        num_cached = 0
        try:
            async for _ in result:
                result.catch_up()
                if self._is_aborted:
                    self._check_health()
                new_outputs = [_delta_of(output, first_index) for output in unfinished if _has_changed(output)]
                unfinished = [output for output in unfinished if not output.finish_reason]
                for output in new_outputs:
                    self._num_new_tokens += output.length
                self._num_cached_tokens += result.cached_tokens - num_cached
                num_cached = result.cached_tokens
                yield new_outputs
        except Exception:
            self._check_health()  # If the engine has died, that is the better error.
            raise
        self._metrics.record(result)
        self._num_finished += 1
        if self._num_finished == len(self.results):
            self._on_finished(self)

    async def _stream_all_prompts(self) -> AsyncIterator[list[CompletionOutput]]:
        """Merges the streams of several prompts. In the queue, None marks the end of one."""
        queue: asyncio.Queue[list[CompletionOutput] | Exception | None] = asyncio.Queue(1)

        async def forward(number: int) -> None:
            try:
                async for new_outputs in self._stream_prompt(number):
                    await queue.put(new_outputs)
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(number)) for number in range(len(self.results))]
        num_running = len(tasks)
        try:
            while num_running:
                item = await queue.get()
                if item is None:
                    num_running -= 1
                elif isinstance(item, Exception):
                    raise item
                else:
                    yield item
        finally:
            for task in tasks:
                task.cancel()


def _has_changed(output: CompletionOutput) -> bool:
    return bool(output.finish_reason or output.token_ids_diff or output.text_diff)


def _delta_of(output: CompletionOutput, first_index: int) -> CompletionOutput:
    return CompletionOutput(
        first_index + output.index,
        output.text_diff,
        output.token_ids_diff,
        logprobs=output.logprobs_diff,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
    )
