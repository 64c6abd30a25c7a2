"""An adapter that gives `autodeploy.LLM` the interface that TensorRT-LLM's server, benchmark and users expect."""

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
    """What `tensorrt_llm.LLM(...)` returns for the `_autodeploy` backend, once the plug-in is installed.

    Attributes that are not defined here, such as `report` and `get_stats`, are those of `autodeploy.LLM`.

    Args:
        *args: The positional arguments of TensorRT-LLM's `LLM`, starting with the model.
        **options: Its keywords. They may hold TensorRT-LLM's own config objects.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        theirs = upstream.load()
        keywords = _by_name(autodeploy.LLM, args, options)
        llm_args = LlmArgs(**convert.options(keywords))
        ours = autodeploy.LLM(**launch.with_ranks(explicit_options(llm_args)))
        self._ours = ours
        self._is_shut_down = False
        self.args = SimpleNamespace(**upstream.defaults_of(theirs.args_class) | dict(ours.args))
        self.args.gather_generation_logits = True  # Otherwise TensorRT-LLM's server rejects top_logprobs.
        self.args.guided_decoding_backend = "llguidance"
        self.tokenizer = None if ours.tokenizer is None else theirs.tokenizer_class(ours.tokenizer)
        self.llm_id = f"{socket.gethostname()}-{os.getpid()}-{id(self)}"
        self.disaggregated_params: dict[str, Any] = {}
        self._hf_model_dir = Path(ours.factory.model)
        self._executor = SimpleNamespace()  # trtllm-bench resets a field of it.

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_ours"), name)

    def input_processor(self, inputs: Any, sampling_params: Any) -> tuple[list[int], dict[str, Any] | None]:
        """Tokenizes a prompt, as TensorRT-LLM's input processor does."""
        return self._ours.input_processor(convert.prompt(inputs), self._params(sampling_params) or SamplingParams())

    def generate(self, inputs: Any, sampling_params: Any = None, *args: Any, **options: Any) -> Any:
        """Like `autodeploy.LLM.generate`, with TensorRT-LLM's `SamplingParams` and results."""
        options = _request_options(self._ours.generate, args, options)
        results = self._ours.generate(inputs, self._params(sampling_params), **options)
        if isinstance(results, list):
            return [_wrap(result) for result in results]
        return _wrap(results)

    def generate_async(self, inputs: Any, sampling_params: Any = None, *args: Any, **options: Any) -> Result:
        """Like `autodeploy.LLM.generate_async`, with TensorRT-LLM's `SamplingParams` and results."""
        options = _request_options(self._ours.generate_async, args, options)
        return Result(self._ours.generate_async(convert.prompt(inputs), self._params(sampling_params), **options))

    def _params(self, theirs: Any) -> Any:
        return convert.sampling_params(theirs, self._ours.num_logits)

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Returns no events, as TensorRT-LLM does without `event_buffer_max_size`, which is not supported."""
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


def _wrap(result: Any) -> Any:
    """Adapts a `RequestOutput`. An error in its place, from `return_errors=True`, is left as it is."""
    if isinstance(result, RequestOutput):
        return Result(result)
    return result


def _by_name(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Turns positional arguments into keywords. `function` has its parameters in TensorRT-LLM's order."""
    named = inspect.signature(function).bind_partial(*args).arguments
    return dict(**named, **options)


def _request_options(method: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Converts the arguments of `method` that follow the prompt and the sampling parameters."""
    if args:
        options = _by_name(method, (None, None, *args), options)
    return convert.request_options(options)
