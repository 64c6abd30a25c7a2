"""Between the routes and the LLM: which requests get in, where they are prepared, and how they end."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from autodeploy import LLM, CompletionOutput, LoRARequest, OptionError, RequestError, RequestOutput, SamplingParams
from autodeploy.errors import describe, suggestion
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.errors import ApiError
from autodeploy.serve.logprobs import Vocabulary
from autodeploy.serve.metrics import Metrics
from autodeploy.serve.parsing import AnswerFormat
from autodeploy.serve.settings import ServerSettings

T = TypeVar("T")

_THREADS = 4  # Of each pool.


class Service:
    """Belongs to the event loop."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        model = Path(llm.args.model)
        self.model_name = settings.served_model_name or (model.absolute().name if model.is_dir() else llm.args.model)
        for name, path in settings.lora:
            self.load_adapter(name, path)
        self.answer_format = None
        if llm.tokenizer is not None:
            parsers = (settings.tool_parser, settings.reasoning_parser)
            self.answer_format = AnswerFormat(llm.tokenizer, self.chat_template, *parsers)
        self.capacity = llm.report.max_batch_size * llm.args.data_parallel_size + settings.max_queued_requests
        self.metrics = Metrics(self.model_name, lambda: self.num_open)
        self.num_open = 0
        self._open: dict[Generation, int] = {}  # With the num_sequences that each holds.
        self._has_stopped = False
        self._pools = [ThreadPoolExecutor(_THREADS, f"autodeploy-{name}") for name in ("quick", "slow")]
        self._grammar_pool = ThreadPoolExecutor(_THREADS, "autodeploy-grammar")

    @property
    def chat_template(self) -> Any:
        """The one that runs, unless a request brings its own. It may be a dict of several."""
        processor = getattr(self.llm.input_processor, "processor", None)
        return self.settings.chat_template or getattr(processor, "chat_template", None) or self.tokenizer.chat_template

    @property
    def tokenizer(self) -> Any:
        if self.llm.tokenizer is None:
            raise ApiError(400, "This needs a tokenizer. Start the server without skip_tokenizer_init.")
        return self.llm.tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def encode(self, prompt: Prompt, params: SamplingParams) -> tuple[list[int], dict[str, Any] | None]:
        """The input processor's result. It is for `run_in_thread`."""
        try:
            return self.llm.input_processor(prompt, params)
        except RequestError:
            raise
        except Exception as error:
            raise ApiError(400, f"The input processor failed ({describe(error)}).") from error

    def load_adapter(self, name: str, path: str) -> None:
        if name == self.model_name:
            raise OptionError(f"An adapter cannot have the name of the model, {name!r}. Choose another.")
        self.llm.load_adapter(name, path)

    def adapter_for(self, model: str | None) -> LoRARequest | None:
        """Without adapters any name means the model. With them, a misspelt one must not get its answers."""
        if not self.llm.args.enable_lora or model in (None, "", self.model_name, self.llm.args.model):
            return None
        if model not in (adapters := self.llm.adapters):
            hint = suggestion(str(model)[:256], [self.model_name, *adapters])
            raise ApiError(404, f"There is no model or adapter {model!r:.80}. /v1/models lists them.{hint}", "model")
        return adapters[model]

    def check_health(self) -> None:
        if failure := self.llm.failure:
            raise ApiError(503, f"The engine has stopped ({describe(failure)}).")
        if self._has_stopped:
            raise ApiError(503, "The server is shutting down. Send the request again later.")

    def admit(self, num_sequences: int, model: str | None = None) -> "Generation":
        """Takes a place for each answer. They are given back, and the work is stopped, when the calling task ends."""
        self.check_health()
        if num_sequences > self.capacity:
            raise ApiError(
                400, f"The request asks for {num_sequences} answers, and the server holds {self.capacity}. Split it up."
            )
        if num_sequences and self.num_open + num_sequences > self.capacity:
            raise ApiError(429, "The server's queue is full. Try again later, or raise --max_queued_requests.")
        generation = Generation(self, self.adapter_for(model))
        task = asyncio.current_task()
        assert task
        self._open[generation] = num_sequences
        self.num_open += num_sequences
        task.add_done_callback(lambda _: self.release(generation))
        return generation

    def release(self, generation: "Generation") -> None:
        self.num_open -= self._open.pop(generation, 0)
        generation.abort()

    async def run_in_thread(self, work: Callable[[], T], is_slow: bool, has_grammar: bool = False) -> T:
        """Images and long texts have threads of their own, and so have guides. Other requests never wait for them."""
        pool = self._grammar_pool if has_grammar else self._pools[is_slow]
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def stop(self) -> None:
        """Ends every open request with an error."""
        self._has_stopped = True
        for generation in self._open:
            generation.abort()


class Generation:
    """The work of one HTTP request. Iterating gives, for each answer that has moved on, only what is new."""

    def __init__(self, service: Service, lora: LoRARequest | None) -> None:
        self.service = service
        self.lora = lora
        self.model_name = lora.name if lora else service.model_name
        self.results: list[RequestOutput] = []
        self.discards_output = False  # With max_tokens=0, the one token that the engine must make does not count.
        self._is_aborted = False

    def submit(self, prompt: Prompt, params: SamplingParams, streaming: bool, cache_salt: str | None = None) -> None:
        """Tokenizes, reads images and compiles a grammar, so it is for `Service.run_in_thread`."""
        options: dict[str, Any] = {"streaming": streaming, "cache_salt": cache_salt, "lora_request": self.lora}
        self.start(lambda: self.service.llm.generate_async(prompt, params, **options))

    def start(self, work: Callable[[], RequestOutput]) -> None:
        try:
            if not self._is_aborted:
                self.results.append(work())
        finally:
            if self._is_aborted:  # Perhaps meanwhile.
                self.abort()
            self.service.check_health()

    def abort(self) -> None:
        self._is_aborted = True
        for result in self.results:
            result.abort()

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(result.prompt_token_ids) for result in self.results)
        made = 0 if self.discards_output else sum(output.length for result in self.results for output in result.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in self.results)},
        }

    def __aiter__(self) -> AsyncIterator[list[CompletionOutput]]:
        return self._stream_prompt(0) if len(self.results) == 1 else self._stream_all_prompts()

    async def _stream_prompt(self, number: int) -> AsyncIterator[list[CompletionOutput]]:
        """The answers of all prompts are numbered through."""
        result = self.results[number]
        first = number * len(result.outputs)
        unfinished = result.outputs
        try:
            async for _ in result:
                result.catch_up()
                if self._is_aborted:
                    self.service.check_health()
                new_outputs = [
                    _delta_of(output, first) for output in unfinished if output.finish_reason or _has_grown(output)
                ]
                unfinished = [output for output in unfinished if not output.finish_reason]
                yield new_outputs
        except Exception:
            self.service.check_health()  # If the engine has died, that is the better answer.
            raise
        self.service.metrics.record(result)
        if all(result.finished for result in self.results):
            self.service.release(self)

    async def _stream_all_prompts(self) -> AsyncIterator[list[CompletionOutput]]:
        queue: asyncio.Queue[list[CompletionOutput] | Exception | None] = asyncio.Queue(1)

        async def forward(number: int) -> None:
            try:
                async for new_outputs in self._stream_prompt(number):
                    await queue.put(new_outputs)
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(number)) for number in range(len(self.results))]
        try:
            for _ in tasks:
                while (item := await queue.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()


def _has_grown(output: CompletionOutput) -> bool:
    return bool(output.token_ids_diff or output.text_diff)


def _delta_of(output: CompletionOutput, first_index: int) -> CompletionOutput:
    return CompletionOutput(
        first_index + output.index,
        output.text_diff,
        output.token_ids_diff,
        logprobs=output.logprobs_diff,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
    )


async def _service_of(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_service_of)]  # For the parameters of a route.
