"""The state that all routes share: the LLM, admission control and the threads that prepare requests."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from autodeploy import LLM, LoRARequest, OptionError, RankError, RequestError, SamplingParams
from autodeploy.errors import describe, suggestion
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.logprobs import Vocabulary
from autodeploy.serve.metrics import Metrics
from autodeploy.serve.parsing import AnswerFormat
from autodeploy.serve.request_record import current_request
from autodeploy.serve.settings import ServerSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 4  # Of each pool.
_HUGE_BODY = 2**20  # Bytes.


class Service:
    """Stands between the routes and the LLM: it admits requests, prepares them in threads and aborts them.

    Only the event loop's thread may admit and release requests.

    Attributes:
        model_name: What clients call the model.
        answer_format: How the model writes tool calls and reasoning. It is None without a tokenizer.
        batch_size: How many sequences may run at once, on all replicas.
        capacity: How many sequences may run or wait at once.
        num_open: How many do.
    """

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.model_name = settings.served_model_name or default_model_name(llm.args.model)
        for name, path in settings.lora:
            self.load_adapter(name, path)
        self.answer_format = None
        if llm.tokenizer is not None:
            self.answer_format = AnswerFormat(
                llm.tokenizer, self.chat_template, settings.tool_parser, settings.reasoning_parser
            )
        self.batch_size = llm.report.max_batch_size * llm.args.data_parallel_size
        self.capacity = self.batch_size + settings.max_queued_requests
        self.metrics = Metrics(self.model_name)
        self.num_open = 0
        self._open: dict[Generation, int] = {}  # With the number of sequences of each.
        self._has_stopped = False
        self._has_logged_mismatch = False
        self._quick_pool = ThreadPoolExecutor(_THREADS, "autodeploy-quick")
        self._slow_pool = ThreadPoolExecutor(_THREADS, "autodeploy-slow")
        self._grammar_pool = ThreadPoolExecutor(_THREADS, "autodeploy-grammar")
        self._body_pool = ThreadPoolExecutor(1, "autodeploy-body")  # Parsing needs the GIL, so more would not help.

    @property
    def chat_template(self) -> Any:
        """The chat template that runs unless a request brings its own. It may be a dict of several."""
        processor = getattr(self.llm.input_processor, "processor", None)
        return self.settings.chat_template or getattr(processor, "chat_template", None) or self.tokenizer.chat_template

    def capped(self, max_tokens: int) -> int:
        """Applies `max_new_tokens` as a cap. As in vLLM, it is only a default if it comes from the model's own file."""
        args = self.llm.args
        cap = self.llm.sampling_defaults.get("max_tokens")
        is_the_models = args.generation_config == "auto" and "max_new_tokens" not in args.override_generation_config
        if cap is None or is_the_models:
            return max_tokens
        return min(max_tokens, cap)

    @property
    def tokenizer(self) -> Any:
        if self.llm.tokenizer is None:
            raise ApiError(400, "This needs a tokenizer. Start the server without skip_tokenizer_init.")
        return self.llm.tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def encode(self, prompt: Prompt, params: SamplingParams) -> tuple[list[int], dict[str, Any] | None]:
        """Runs the LLM's input processor on a prompt. That can be slow, so call this through `run_in_thread`."""
        try:
            return self.llm.input_processor(prompt, params)
        except RequestError:
            raise
        except Exception as error:
            raise ApiError(400, f"The input processor failed ({describe(error)}).") from error

    def count_tokens(self, prompt: Prompt, params: SamplingParams) -> int:
        """Returns the length that a prompt will have in the engine. Call this through `run_in_thread` too."""
        token_ids, _ = self.encode(prompt, params)
        return len(token_ids)

    def load_adapter(self, name: str, path: str) -> None:
        if name == self.model_name:
            raise OptionError(f"An adapter cannot have the name of the model, {name!r}. Choose another.")
        self.llm.load_adapter(name, path)

    def check_model_name(self, model: object) -> None:
        """Raises a 404 for a `model` that this server does not have, or else logs the first such name.

        Any name means the base model, unless the setting `check_model_name` is on or `adapter_for` rejects it.
        """
        if not isinstance(model, str) or self._is_base_model(model) or model in self.llm.adapters:
            return
        if self.settings.check_model_name:
            raise self._unknown_model(model)
        if not self._has_logged_mismatch and not self.llm.args.enable_lora:
            self._has_logged_mismatch = True
            message = "A request names the model %r, and %r answers it. --check_model_name refuses such requests."
            logger.warning(message, model[:80], self.model_name)

    def _is_base_model(self, model: str | None) -> bool:
        return model in (None, "", self.model_name, self.llm.args.model)

    def _unknown_model(self, model: str) -> ApiError:
        hint = suggestion(model[:256], [self.model_name, *self.llm.adapters])
        message = f"There is no model or adapter {model!r:.80}. /v1/models lists them.{hint}"
        return ApiError(404, message, "model", "model_not_found")

    def adapter_for(self, model: str | None) -> LoRARequest | None:
        """Returns the LoRA adapter that a request's `model` names, or None for the base model.

        Without LoRA, any name means the base model. With it, a misspelt name must not get the base model's answers.
        """
        if not self.llm.args.enable_lora or self._is_base_model(model):
            return None
        adapters = self.llm.adapters
        if model not in adapters:
            raise self._unknown_model(str(model))
        return adapters[model]

    def check_health(self) -> None:
        """Raises a 503 if the engine has failed or the server is stopping."""
        failure = self.llm.failure
        if failure:
            raise ApiError(503, f"The engine has stopped ({describe(failure)}).")
        if self._has_stopped:
            raise ApiError(503, "The server is shutting down. Send the request again later.")

    def admit(self, num_sequences: int, model: str | None = None) -> Generation:
        """Reserves room for an HTTP request.

        When the calling task ends, the room is given back and the request's work is aborted.

        Args:
            num_sequences: How many sequences it generates, over all its prompts.
            model: The model or adapter that it names.

        Returns:
            The object through which its prompts are submitted and their outputs are read.

        Raises:
            ApiError: If there is no room, the model is unknown or the server is not healthy.
        """
        self.check_health()
        if self.llm.refusal:
            raise ApiError(503, self.llm.refusal)
        if num_sequences > self.capacity:
            raise ApiError(
                400, f"The request asks for {num_sequences} answers, and the server holds {self.capacity}. Split it up."
            )
        if num_sequences and self.num_open + num_sequences > self.capacity:
            raise ApiError(429, "The server's queue is full. Try again later, or raise --max_queued_requests.")
        lora = self.adapter_for(model)
        model_name = lora.name if lora else self.model_name
        generation = Generation(self.llm, lora, model_name, self.metrics, self.check_health, on_finished=self.release)
        task = asyncio.current_task()
        assert task
        record = current_request.get()
        if record:
            record.generations.append(generation)
        self._open[generation] = num_sequences
        self.num_open += num_sequences
        task.add_done_callback(lambda _: self.release(generation))
        return generation

    def release(self, generation: Generation) -> None:
        """Gives back a request's room, and aborts what is left of its work. A second call does no harm."""
        if generation in self._open:
            self.num_open -= self._open.pop(generation)
            self.metrics.count_tokens(generation.usage())
        generation.abort()

    async def render_metrics(self, error_counts: Mapping[int, int]) -> bytes:
        """Returns the Prometheus page. `error_counts` has the server's errors by status."""
        counters = None
        with suppress(RankError):  # The other series may tell why.
            counters = await asyncio.to_thread(self.llm.get_counters)
        open_usages = [generation.usage() for generation in self._open]
        return self.metrics.render(self.num_open, open_usages, counters, error_counts)

    async def run_in_thread(self, work: Callable[[], T], is_slow: bool, has_grammar: bool = False) -> T:
        """Runs blocking work in one of three thread pools, so that ordinary requests never wait behind costly ones.

        Args:
            work: The function to call.
            is_slow: Whether it handles images or a long text.
            has_grammar: Whether it compiles a grammar.

        Returns:
            What `work` returns.
        """
        if has_grammar:
            pool = self._grammar_pool
        elif is_slow:
            pool = self._slow_pool
        else:
            pool = self._quick_pool
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def parse_in_thread(self, parse: Callable[[], T], num_bytes: int) -> T:
        """Parses a body of this size in a thread. Huge ones take turns, and the others do not wait for them."""
        pool = self._body_pool if num_bytes >= _HUGE_BODY else self._quick_pool
        return await asyncio.get_running_loop().run_in_executor(pool, parse)

    def stop(self) -> None:
        """Ends every open request with an error."""
        self._has_stopped = True
        for generation in self._open:
            generation.abort()


def default_model_name(model: str) -> str:
    """Returns the name of a folder or a file, or else the Hub name."""
    path = Path(model)
    if path.exists():
        return path.absolute().name
    return model


async def _service_of(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_service_of)]  # For the parameters of a route.
