"""Our `LLM`, in the shape that TensorRT-LLM's server, bench and users expect of theirs."""

import inspect
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import autodeploy
from autodeploy import LlmArgs, RequestOutput, SamplingParams
from autodeploy.config.llm_args import explicit_options
from autodeploy.shim.trtllm import convert, launch, upstream
from autodeploy.shim.trtllm.result import Result


class LLM:
    """What is not defined here, such as `report` and `get_stats`, is that of `autodeploy.LLM`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        theirs = upstream.load()
        stated = LlmArgs(**convert.options(_by_name(autodeploy.LLM, args, options)))
        self._ours = ours = autodeploy.LLM(**launch.with_ranks(explicit_options(stated)))
        self._is_shut_down = False
        self.args = SimpleNamespace(**upstream.defaults_of(theirs.args_class) | dict(ours.args))
        self.args.gather_generation_logits = True  # Or their server refuses top_logprobs.
        self.args.guided_decoding_backend = "llguidance"
        self.tokenizer = None if ours.tokenizer is None else theirs.tokenizer_class(ours.tokenizer)
        self.llm_id = f"{socket.gethostname()}-{os.getpid()}-{id(self)}"
        self.disaggregated_params: dict[str, Any] = {}
        self._hf_model_dir = Path(ours.factory.model)
        self._executor = SimpleNamespace()  # The bench resets a field of it.

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_ours"), name)

    def input_processor(self, inputs: Any, sampling_params: Any) -> tuple[list[int], dict[str, Any] | None]:
        return self._ours.input_processor(convert.prompt(inputs), self._params(sampling_params) or SamplingParams())

    def generate(self, inputs: Any, sampling_params: Any = None, *args: Any, **options: Any) -> Any:
        options = _request_options(self._ours.generate, args, options)
        results = self._ours.generate(inputs, self._params(sampling_params), **options)
        if isinstance(results, list):
            return [Result(result) if isinstance(result, RequestOutput) else result for result in results]
        return Result(results) if isinstance(results, RequestOutput) else results

    def generate_async(self, inputs: Any, sampling_params: Any = None, *args: Any, **options: Any) -> Result:
        options = _request_options(self._ours.generate_async, args, options)
        return Result(self._ours.generate_async(convert.prompt(inputs), self._params(sampling_params), **options))

    def _params(self, theirs: Any) -> Any:
        return convert.sampling_params(theirs, self._ours.num_logits)

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """There are none, as in TensorRT-LLM without `event_buffer_max_size`, which is refused."""
        return []

    async def get_kv_cache_events_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        for event in self.get_kv_cache_events():
            yield event

    def _check_health(self) -> bool:
        return not self._is_shut_down and self._ours.failure is None

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._ours.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _by_name(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Our positional parameters are in the order of theirs."""
    named = inspect.signature(function).bind_partial(*args).arguments
    return dict(**named, **options)


def _request_options(method: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return convert.request_options(_by_name(method, (None, None, *args), options) if args else options)
