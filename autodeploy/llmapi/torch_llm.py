"""The request API, over any executor."""

import asyncio
import itertools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any, NoReturn, Self

import torch
from tqdm.auto import tqdm

from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request, RequestBuilder
from autodeploy.errors import CheckpointError, InvalidRequestError, OptionError, RequestError, describe
from autodeploy.executor.local import GenerationExecutor
from autodeploy.inputs.embedding import EmbeddingParams, tokens_and_pool
from autodeploy.inputs.processor import InputProcessor, Prompt
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.result import OutputQueue, RequestOutput
from autodeploy.ops.lora import Adapter
from autodeploy.ops.pooling import Pooling

_Prepared = tuple[Request, RequestOutput]


class TorchLLM:
    """The counterpart of TensorRT-LLM's base class. A subclass deploys a model and hands over the parts."""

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
        self._finalizer = weakref.finalize(self, _shut_down, executor, after_shutdown)  # On deletion, and at exit.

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
        """Completes one prompt into a `RequestOutput`, or a list of prompts into a list in the same order.

        A bad prompt raises `RequestError` before any work starts. With `return_errors`, the error takes that prompt's
        place and the rest finish.
        """
        _refuse(
            prompt_adapter_request=prompt_adapter_request,
            kv_cache_retention_config=kv_cache_retention_config,
            disaggregated_params=disaggregated_params,
            scheduling_params=scheduling_params,
        )
        prompts, is_batch = _as_batch(inputs)
        all_params = _per_prompt("sampling_params", sampling_params, len(prompts))
        salts = _per_prompt("cache_salt", cache_salt, len(prompts))
        loras = _per_prompt("lora_request", lora_request, len(prompts))
        jobs = [partial(self._prepare, *each, False) for each in zip(prompts, all_params, salts, loras, strict=True)]
        results = self._run_all(jobs, is_batch, use_tqdm, return_errors)
        return results if is_batch else results[0]

    def _run_all(
        self, jobs: Sequence[Callable[[], _Prepared]], is_batch: bool, use_tqdm: bool, return_errors: bool
    ) -> list[RequestOutput | RequestError]:
        requests: list[Request] = []
        results: list[RequestOutput | RequestError] = []
        for number, prepare in enumerate(jobs):
            try:
                request, result = prepare()
                requests.append(request)
                results.append(result)
            except RequestError as error:
                if not return_errors:
                    raise (InvalidRequestError(f"Prompt {number}: {error}") if is_batch else error) from error.__cause__
                results.append(error)
        try:
            self._executor.submit(requests)
            progress = tqdm(results, desc="Processed requests", unit="request", disable=not use_tqdm)
            return [_awaited(result, return_errors) for result in progress]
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
    ) -> RequestOutput:
        """Starts one request and returns at once. Iterate over the result, await it, or call its `result()`."""
        _refuse(
            prompt_adapter_request=prompt_adapter_request,
            kv_cache_retention_config=kv_cache_retention_config,
            disaggregated_params=disaggregated_params,
            trace_headers=trace_headers,
            scheduling_params=scheduling_params,
        )
        request, result = self._prepare(inputs, sampling_params, cache_salt, lora_request, streaming)
        self._executor.submit([request])
        return result

    def _prepare(
        self, prompt: Prompt, params: SamplingParams | None, cache_salt: str | None, lora: Any, streaming: bool
    ) -> _Prepared:
        if not isinstance(params, SamplingParams | None):
            raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        try:
            params = replace(params or SamplingParams())  # A copy, and checked again in case it was edited.
        except OptionError as error:
            raise InvalidRequestError(str(error)) from None
        try:
            token_ids, extra = self.input_processor(prompt, params)
        except RequestError:
            raise
        except Exception as error:  # It may be a factory's own.
            raise InvalidRequestError(f"The input processor failed ({describe(error)}).") from error
        extra = dict(extra or {})
        data = extra.pop("multimodal_data", None)
        if extra:
            raise InvalidRequestError(f"The input processor gave {', '.join(extra)}, which this model does not take.")
        mailbox = OutputQueue()
        request = self._builder.build(
            next(self._request_ids), token_ids, params, cache_salt, streaming, mailbox.put, data, self._adapter(lora)
        )
        return request, RequestOutput(request.id, _text_of(prompt), list(token_ids), params.n, mailbox, self._abort)

    def embed(
        self,
        inputs: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> Any:
        """A float32 vector for one text, or a matrix with a row for each of a list.

        The options are `pooling`, `normalize`, `dimensions`, `prompt_name` and `truncate`. With `return_errors`, a
        list gives a list, in which an error takes the place of a bad text.
        """
        texts, is_batch = _as_batch(inputs)
        params = EmbeddingParams(**options)
        loras = _per_prompt("lora_request", lora_request, len(texts))
        jobs = [partial(self._prepare_embedding, text, params, lora) for text, lora in zip(texts, loras, strict=True)]
        results = self._run_all(jobs, is_batch, use_tqdm, return_errors)
        vectors: list[Any] = [x.embedding if isinstance(x, RequestOutput) else x for x in results]
        if not is_batch or return_errors:
            return vectors if is_batch else vectors[0]
        return torch.stack(vectors) if vectors else torch.empty(0, 0)

    def embed_async(
        self, inputs: str | Sequence[int], *, lora_request: LoRARequest | None = None, **options: Any
    ) -> RequestOutput:
        """Starts one text and returns at once. When the result has finished, it has the `embedding`."""
        request, result = self._prepare_embedding(inputs, EmbeddingParams(**options), lora_request)
        self._executor.submit([request])
        return result

    def _prepare_embedding(self, text: Any, params: EmbeddingParams, lora: Any) -> _Prepared:
        builder = self._builder
        mailbox = OutputQueue()
        if not builder.hidden_size:
            raise InvalidRequestError("This model cannot embed, because it has no single output head.")
        pooling = params.applied_to(builder.pooling or Pooling(), builder.hidden_size)
        token_ids, pool = tokens_and_pool(text, self.tokenizer, pooling, builder.longest_embedded, params.truncate)

        def send(update: EngineOutput) -> None:
            mailbox.put(
                update if update.embedding is None else replace(update, embedding=pooling.finish(update.embedding))
            )

        request = builder.build_embedding(next(self._request_ids), token_ids, pool, send, self._adapter(lora))
        return request, RequestOutput(request.id, _text_of(text), token_ids, 1, mailbox, self._abort)

    def _adapter(self, lora: Any) -> Adapter | None:
        try:
            return None if lora is None else self._adapters.for_request(lora)
        except (OptionError, CheckpointError) as error:
            raise InvalidRequestError(str(error)) from None

    def _abort(self, request_id: int) -> None:
        self._executor.abort(request_id)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        """Reads and checks a PEFT adapter now, and keeps it under `name`, in place of any other."""
        return self._adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Requests that have it already finish with it."""
        self._adapters.unload(name)

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        """Those that `load_adapter` has named."""
        return dict(self._adapters.named)

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """One record for each step since the last call, up to 1,000. If work is running, waits that long for one."""
        return self._executor.drain_stats(timeout)

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        for record in await asyncio.to_thread(self.get_stats, timeout):
            yield record

    def get_kv_cache_events(self, timeout: float | None = 2) -> NoReturn:
        raise OptionError("KV cache events are not supported. get_stats() gives the cache's use and hit rate.")

    get_kv_cache_events_async = get_kv_cache_events

    @property
    def num_logits(self) -> int:
        """The length of an `embedding_bias`. A model may take more token ids than it has logits."""
        return self._builder.num_logits

    @property
    def failure(self) -> BaseException | None:
        """The error that has stopped the engine, such as the loss of a rank. None while it works."""
        return self._executor.failure

    def shutdown(self) -> None:
        """Fails the open requests and frees the model. Calling it again does nothing."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("An LLM cannot be pickled or copied. Pass its arguments instead, and make a new one.")


def _shut_down(executor: GenerationExecutor, afterwards: Callable[[], None]) -> None:
    if threading.current_thread().name.startswith("autodeploy-"):  # The collector has struck where this would wait.
        threading.Thread(target=_shut_down, args=(executor, afterwards)).start()
        return
    try:
        executor.shutdown()
    finally:
        afterwards()


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if any(value) if isinstance(value, list) else value:
            raise OptionError(f"{name} is not supported; leave it unset.")


def _as_batch(inputs: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether the caller gave several. A flat list of numbers is one prompt."""
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not hasattr(inputs, "__iter__"):
        return [inputs], False
    items = list(inputs)
    return ([items], False) if items and all(isinstance(item, Number) for item in items) else (items, True)


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise OptionError(f"{name} has {len(value)} entries for {count} prompts. Give one for all, or one for each.")
    return value


def _awaited(result: RequestOutput | RequestError, return_errors: bool) -> RequestOutput | RequestError:
    try:
        return result.result() if isinstance(result, RequestOutput) else result
    except RequestError as error:
        if return_errors:
            return error
        raise


def _text_of(prompt: Prompt) -> str | None:
    if isinstance(prompt, Mapping):
        return prompt.get("prompt") if prompt.get("prompt_token_ids") is None and not prompt.get("messages") else None
    return prompt if isinstance(prompt, str) else None
