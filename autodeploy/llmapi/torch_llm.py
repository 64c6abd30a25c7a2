"""The request API, over any executor."""

from __future__ import annotations

import asyncio
import itertools
import logging
import operator
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tqdm.auto import tqdm

from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.counters import Counters
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request, RequestBuilder
from autodeploy.engine.token_rules import TokenRules
from autodeploy.errors import (
    CheckpointError,
    InvalidRequestError,
    OptionError,
    PromptTooLongError,
    RequestError,
    describe,
)
from autodeploy.executor.base import GenerationExecutor
from autodeploy.inputs.embedding import EmbeddingParams, tokens_and_pool
from autodeploy.inputs.processor import InputProcessor, Prompt
from autodeploy.llmapi.batches import as_batch
from autodeploy.llmapi.chats import Chat, chat_prompts
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.result import OutputQueue, RequestOutput
from autodeploy.llmapi.scoring import ScoringMixin
from autodeploy.utils.fork import OwningProcess
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from autodeploy.ops.lora import Adapter

logger = logging.getLogger(__name__)

_get_fields = operator.attrgetter(*(field.name for field in fields(SamplingParams)))

# A request for the executor, and its caller's handle on it.
_Prepared = tuple[Request, RequestOutput]
# The params of one call that were checked so far, by the `id` of the caller's object: a copy of each, and its rules.
_CheckedParams = dict[int, tuple[SamplingParams, TokenRules]]


class TorchLLM(ScoringMixin):
    """The request API of `LLM`, and the counterpart of TensorRT-LLM's base class.

    A subclass loads a model and hands over the parts.

    Args:
        args: The options, with every size filled in.
        tokenizer: The model's tokenizer, or None.
        input_processor: Turns a prompt into tokens and image tensors.
        builder: Checks requests against the loaded model.
        executor: Runs them.
        after_shutdown: Is called once the executor has stopped.
        adapters: The LoRA adapters. Without it, requests can have none.
    """

    def __init__(
        self,
        args: LlmArgs,
        tokenizer: Any,
        input_processor: InputProcessor,
        builder: RequestBuilder,
        executor: GenerationExecutor,
        after_shutdown: Callable[[], None] = lambda: None,
        adapters: LoraManager | None = None,
    ) -> None:
        self.args = args
        self.tokenizer = tokenizer
        self.input_processor = input_processor
        self._builder = builder
        self._executor = executor
        self._adapters = adapters or LoraManager(None, None)
        self._request_ids = itertools.count(1)
        self._process = OwningProcess()
        # It runs on deletion, and at exit.
        self._finalizer = weakref.finalize(self, _shut_down, self._process, executor, after_shutdown)

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        prompt_adapter_request: Any = None,
        kv_cache_retention_config: Any = None,
        disaggregated_params: Any = None,
        scheduling_params: Any = None,
        cache_salt: str | Sequence[str | None] | None = None,
        *,
        return_errors: bool = False,
    ) -> Any:
        """Completes one prompt or a list of prompts, and waits for the answers.

        Args:
            inputs: A prompt, or a list of them. A prompt is a text, a list of token ids, or a dict.
            sampling_params: One for all prompts, or a list with one for each.
            use_tqdm: Whether to show a progress bar.
            lora_request: The LoRA adapter for all prompts, or a list with one or None for each.
            prompt_adapter_request: Unsupported. It and the next three are TensorRT-LLM's, and must stay unset.
            kv_cache_retention_config: Unsupported.
            disaggregated_params: Unsupported.
            scheduling_params: Unsupported.
            cache_salt: Only prompts with the same salt share cached blocks. One for all, or a list.
            return_errors: Whether a prompt that fails gives its error in place of a result, while the rest finish.

        Returns:
            A `RequestOutput` for one prompt, or a list of them in the order of the prompts.

        Raises:
            RequestError: If a prompt fails, unless `return_errors` is set. A bad one raises before any work starts.
            OptionError: If an unsupported argument is set, or a list has the wrong length.
        """
        _reject_unsupported(
            prompt_adapter_request=prompt_adapter_request,
            kv_cache_retention_config=kv_cache_retention_config,
            disaggregated_params=disaggregated_params,
            scheduling_params=scheduling_params,
        )
        prompts, is_batch = as_batch(inputs)
        all_params = _per_prompt("sampling_params", sampling_params, len(prompts))
        salts = _per_prompt("cache_salt", cache_salt, len(prompts))
        loras = _per_prompt("lora_request", lora_request, len(prompts))
        checked: _CheckedParams = {}
        jobs = [
            partial(self._prepare, prompt, params, checked, salt, lora, streaming=False)
            for prompt, params, salt, lora in zip(prompts, all_params, salts, loras, strict=True)
        ]
        results = self._run_all(jobs, is_batch, use_tqdm, return_errors)
        return results if is_batch else results[0]

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        return_errors: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Answers one chat or a list of chats, and waits for the answers.

        Args:
            messages: The messages of one chat, or a list of chats.
            sampling_params: As in `generate`.
            use_tqdm: As in `generate`.
            lora_request: As in `generate`.
            cache_salt: As in `generate`.
            return_errors: As in `generate`.
            **options: For all chats: `tools`, `documents`, `chat_template`, `chat_template_kwargs`,
                `add_generation_prompt`, `continue_final_message` and `mm_processor_kwargs`.

        Returns:
            A list with a `RequestOutput` for each chat. As in vLLM, it is a list for one chat too.
        """
        prompts = chat_prompts(messages, options)
        return self.generate(
            prompts, sampling_params, use_tqdm, lora_request, cache_salt=cache_salt, return_errors=return_errors
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters of a request that gives none, which the option `generation_config` may set."""
        return self._builder.defaults.applied_to(None)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the generation config sets, with their values."""
        return dict(self._builder.defaults.fields)

    def _run_all(
        self, jobs: Sequence[Callable[[], _Prepared]], is_batch: bool, use_tqdm: bool, return_errors: bool
    ) -> list[RequestOutput | RequestError]:
        """Prepares every request, then submits them together, and waits for them all."""
        self._process.check()
        requests: list[Request] = []
        results: list[RequestOutput | RequestError] = []
        for number, prepare in enumerate(jobs):
            try:
                request, result = prepare()
            except RequestError as error:
                if return_errors:
                    results.append(error)
                    continue
                if is_batch:
                    error_type = PromptTooLongError if isinstance(error, PromptTooLongError) else InvalidRequestError
                    raise error_type(f"Prompt {number}: {error}") from error.__cause__
                raise error from error.__cause__
            requests.append(request)
            results.append(result)
        try:
            self._enqueue(requests)
            progress = tqdm(results, desc="Processed requests", unit="request", disable=not use_tqdm)
            return [_wait_for(result, return_errors) for result in progress]
        except BaseException:  # Ctrl-C too: nobody is left to read the answers.
            for request in requests:
                self._executor.abort(request.id)
            raise

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        prompt_adapter_request: Any = None,
        streaming: bool = False,
        kv_cache_retention_config: Any = None,
        disaggregated_params: Any = None,
        trace_headers: Mapping[str, str] | None = None,
        _postproc_params: Any = None,
        scheduling_params: Any = None,
        cache_salt: str | None = None,
        *,
        on_update: Callable[[EngineOutput], None] | None = None,
    ) -> RequestOutput:
        """Starts one request, and returns at once.

        Args:
            inputs: The prompt: a text, a list of token ids, or a dict.
            sampling_params: How to sample, and when to stop.
            lora_request: The LoRA adapter to use.
            prompt_adapter_request: Unsupported. It must stay unset, like the others of TensorRT-LLM's below.
            streaming: Whether the result has an update for each `stream_interval` tokens, and not only at the end.
            kv_cache_retention_config: Unsupported.
            disaggregated_params: Unsupported.
            trace_headers: Unsupported.
            _postproc_params: Ignored.
            scheduling_params: Unsupported.
            cache_salt: Only prompts with the same salt share cached blocks.
            on_update: Is called with each update, once the result can be advanced by it without waiting. It runs on
                the engine's thread, so it must not block. An exception from it is logged.

        Returns:
            The request's handle. Iterate over it, await it, or call its `result()`.

        Raises:
            RequestError: If the prompt or an option of the request is invalid.
            OptionError: If an unsupported argument is set.
        """
        _reject_unsupported(
            prompt_adapter_request=prompt_adapter_request,
            kv_cache_retention_config=kv_cache_retention_config,
            disaggregated_params=disaggregated_params,
            trace_headers=trace_headers,
            scheduling_params=scheduling_params,
        )
        self._process.check()
        request, result = self._prepare(inputs, sampling_params, {}, cache_salt, lora_request, streaming, on_update)
        self._enqueue([request])
        return result

    def _prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        checked: _CheckedParams,
        cache_salt: str | None,
        lora: Any,
        streaming: bool,
        on_update: Callable[[EngineOutput], None] | None = None,
    ) -> _Prepared:
        if id(params) not in checked:
            checked[id(params)] = self._check_params(params)
        shared_params, rules = checked[id(params)]
        params = copy(shared_params)  # An input processor or an executor may edit it.
        token_ids, multimodal_data = self._process_input(prompt, params)
        is_unchanged = _has_same_fields(params, shared_params)
        params.seed = self._builder.defaults.seed_for(params)
        queue = OutputQueue()
        send: Callable[[EngineOutput], None] = queue.put
        if on_update:
            send = partial(_put_and_notify, queue, on_update)
        request = self._builder.build(
            next(self._request_ids),
            token_ids,
            params,
            cache_salt,
            streaming,
            send,
            multimodal_data,
            self._adapter(lora),
            rules if is_unchanged else None,
        )
        return request, RequestOutput(request.id, _text_of(prompt), list(token_ids), params.n, queue, self._abort)

    def _check_params(self, params: SamplingParams | None) -> tuple[SamplingParams, TokenRules]:
        if not isinstance(params, SamplingParams | None):
            raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        try:
            params = self._builder.defaults.applied_to(params)  # A copy, and checked again in case it was edited.
        except OptionError as error:
            raise InvalidRequestError(str(error)) from None
        return params, self._builder.rules.get(params)

    def _process_input(
        self, prompt: Prompt, params: SamplingParams
    ) -> tuple[list[int], dict[str, torch.Tensor] | None]:
        """Returns the prompt's tokens, and the tensors of its images if it has any."""
        try:
            token_ids, extra = self.input_processor(prompt, params)
        except RequestError:
            raise
        except Exception as error:  # It may be a factory's own.
            raise InvalidRequestError(f"The input processor failed ({describe(error)}).") from error
        extra = dict(extra or {})
        multimodal_data = extra.pop("multimodal_data", None)
        if extra:
            raise InvalidRequestError(f"The input processor gave {', '.join(extra)}, which this model does not take.")
        return token_ids, multimodal_data

    def embed(
        self,
        inputs: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> Any:
        """Embeds one text or a list of texts, and waits for the vectors.

        Args:
            inputs: A text or its token ids, or a list of those.
            lora_request: The LoRA adapter for all texts, or a list with one or None for each.
            use_tqdm: Whether to show a progress bar.
            return_errors: Whether a text that fails gives its error in place of a vector, while the rest finish.
            **options: `pooling`, `normalize`, `dimensions`, `prompt_name`, `truncate` and `truncate_prompt_tokens`.

        Returns:
            A float32 vector for one text. For a list, a matrix with a row for each, or with `return_errors` a list.

        Raises:
            RequestError: If a text fails, unless `return_errors` is set.
        """
        texts, is_batch = as_batch(inputs)
        params = EmbeddingParams(**options)
        loras = _per_prompt("lora_request", lora_request, len(texts))
        jobs = [partial(self._prepare_embedding, text, params, lora) for text, lora in zip(texts, loras, strict=True)]
        results = self._run_all(jobs, is_batch, use_tqdm, return_errors)
        vectors: list[Any] = [result.embedding if isinstance(result, RequestOutput) else result for result in results]
        if not is_batch:
            return vectors[0]
        if return_errors:
            return vectors
        if not vectors:
            return torch.empty(0, 0)
        return torch.stack(vectors)

    def embed_async(
        self, inputs: str | Sequence[int], *, lora_request: LoRARequest | None = None, **options: Any
    ) -> RequestOutput:
        """Starts to embed one text, and returns at once. The arguments are those of `embed`.

        Returns:
            The request's handle, which has the `embedding` once it has finished.
        """
        self._process.check()
        request, result = self._prepare_embedding(inputs, EmbeddingParams(**options), lora_request)
        self._enqueue([request])
        return result

    def _prepare_embedding(self, text: Any, params: EmbeddingParams, lora: Any) -> _Prepared:
        builder = self._builder
        if not builder.hidden_size:
            raise InvalidRequestError("This model cannot embed, because it has no single output head.")
        pooling = params.applied_to(builder.pooling, builder.hidden_size)
        max_tokens, truncate = params.length_limit(builder.max_embedding_tokens)
        token_ids, pooling_state = tokens_and_pool(text, self.tokenizer, pooling, max_tokens, truncate)
        queue = OutputQueue()

        def send(update: EngineOutput) -> None:
            if update.embedding is not None:
                update = replace(update, embedding=pooling.finish(update.embedding))
            queue.put(update)

        request = builder.build_embedding(next(self._request_ids), token_ids, pooling_state, send, self._adapter(lora))
        return request, RequestOutput(request.id, _text_of(text), token_ids, 1, queue, self._abort)

    def _enqueue(self, requests: list[Request]) -> None:
        self._executor.submit(requests)
        try:
            for request in requests:
                if request.adapter:  # Another thread may have updated the weights since the request was prepared.
                    self._adapters.check_norms(request.adapter)
        except OptionError as error:
            for request in requests:
                self._executor.abort(request.id)
            raise InvalidRequestError(str(error)) from None

    def _adapter(self, lora: Any) -> Adapter | None:
        if lora is None:
            return None
        try:
            return self._adapters.for_request(lora)
        except (OptionError, CheckpointError) as error:
            raise InvalidRequestError(str(error)) from None

    def _abort(self, request_id: int) -> None:
        self._executor.abort(request_id)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        """Reads and checks a PEFT adapter now, and keeps it under a name.

        Args:
            name: Its name. It replaces any other adapter of that name.
            path: Its folder, or its name on the Hub.

        Returns:
            The `lora_request` that selects it.

        Raises:
            OptionError: If the LLM was started without LoRA, or the adapter's rank is above the limit.
            CheckpointError: If the adapter cannot be read, or does not fit the model.
        """
        self._process.check()
        return self._adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Forgets the adapter of this name. Requests that have it already finish with it.

        Raises:
            OptionError: If no adapter has that name.
        """
        self._process.check()
        self._adapters.unload(name)

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        """The adapters that `load_adapter` has loaded, by name."""
        return dict(self._adapters.named)

    def get_counters(self) -> Counters | None:
        """Returns the engine's load and running totals. `DemoLLM` has none, and a stopped engine may have none."""
        self._process.check()
        return self._executor.counters()

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Returns one record for each step since the last call, up to the latest 1,000.

        Args:
            timeout: The most seconds to wait for a record while requests are open. None waits without limit.
        """
        self._process.check()
        return self._executor.drain_stats(timeout)

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        """Yields the records of `get_stats`, without blocking the event loop."""
        self._process.check()
        for record in await asyncio.to_thread(self.get_stats, timeout):
            yield record

    def get_kv_cache_events(self, timeout: float | None = 2) -> NoReturn:
        """Raises `OptionError`, because TensorRT-LLM's KV cache events are not supported."""
        raise OptionError("KV cache events are not supported. get_stats() gives the cache's use and hit rate.")

    get_kv_cache_events_async = get_kv_cache_events

    @property
    def num_logits(self) -> int:
        """The length of an `embedding_bias`. A model may take more token ids than it has logits."""
        return self._builder.num_logits

    @property
    def only_embeds(self) -> bool:
        """Whether the model cannot generate. It embeds, or with `labels` it classifies or scores."""
        return bool(self._builder.pooling)

    @property
    def failure(self) -> BaseException | None:
        """The error that has stopped the engine, such as the loss of a rank. None while it works."""
        return self._executor.failure

    def shutdown(self) -> None:
        """Fails the open requests and frees the model. Calling it again, or in a fork, does nothing."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("An LLM cannot be pickled or copied. Pass its arguments instead, and make a new one.")


def _shut_down(process: OwningProcess, executor: GenerationExecutor, afterwards: Callable[[], None]) -> None:
    if not process.is_current:  # A fork shares its sockets with the process that goes on using them.
        return
    # The garbage collector may call this on one of the threads that it would wait for.
    if threading.current_thread().name.startswith("autodeploy-"):
        threading.Thread(target=_shut_down, args=(process, executor, afterwards)).start()
        return
    try:
        executor.shutdown()
    finally:
        afterwards()


def _has_same_fields(params: SamplingParams, other: SamplingParams) -> bool:
    """Whether every field holds the very same object in both."""
    return all(map(operator.is_, _get_fields(params), _get_fields(other)))


def _put_and_notify(queue: OutputQueue, on_update: Callable[[EngineOutput], None], update: EngineOutput) -> None:
    queue.put(update)
    try:
        on_update(update)
    except Exception:  # One caller's mistake must not stop the engine.
        logger.exception("A request's on_update failed.")


def _reject_unsupported(**options: Any) -> None:
    """Raises `OptionError` if any of these arguments is set."""
    for name, value in options.items():
        is_set = any(value) if isinstance(value, list) else bool(value)
        if is_set:
            raise OptionError(f"{name} is not supported; leave it unset.")


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """Returns an argument's value for each prompt. The caller gave one for all, or a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise OptionError(f"{name} has {len(value)} entries for {count} prompts. Give one for all, or one for each.")
    return value


def _wait_for(result: RequestOutput | RequestError, return_errors: bool) -> RequestOutput | RequestError:
    if isinstance(result, RequestError):
        return result
    try:
        return result.result()
    except RequestError as error:
        if return_errors:
            return error
        raise


def _text_of(prompt: Prompt) -> str | None:
    """Returns the prompt's text, or None if its tokens did not come from a plain text."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is None and not prompt.get("messages"):
        return prompt.get("prompt")
    return None
