"""A LangChain model on OpenLLM's interface."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from pydantic import ConfigDict

from autodeploy.errors import OptionError
from autodeploy.shim.openllm.extras import requires_extra
from autodeploy.shim.openllm.llm import LLM
from autodeploy.shim.openllm.running_request import start_in_thread

with requires_extra("langchain_core", "langchain"):
    from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
    from langchain_core.language_models import BaseLLM
    from langchain_core.outputs import Generation, GenerationChunk, LLMResult

__all__ = ["OpenLLM"]

_LANGCHAIN_KEYWORDS = ("prompts", "stop", "callbacks", "tags", "metadata", "run_name", "run_id")


class _Call(NamedTuple):
    """The result of `LLM.sanitize_parameters` for one prompt."""

    prompt: str
    for_generate: dict[str, Any]
    for_postprocess: dict[str, Any]


class OpenLLM(BaseLLM):
    """A LangChain LLM that runs in this process. Give it either `llm` or `model_id`.

    Args:
        llm: An `autodeploy.shim.openllm.LLM`.
        model_id: A Hub name or a folder, from which an `LLM` is created.
        llm_kwargs: With `model_id`: arguments of `LLM.from_pretrained`, which may also be given as keywords.
        **options: The fields of LangChain's `BaseLLM`, such as `cache` and `callbacks`.
    """

    model_config = ConfigDict(extra="forbid")

    llm: LLM
    _call_options: str = ""

    def __init__(self, **options: Any) -> None:
        if ("llm" in options) == ("model_id" in options):
            raise OptionError("Give one of llm and model_id. For a model on a server, use LangChain's ChatOpenAI.")
        if "model_id" in options:
            if options.pop("model_name", None):
                raise OptionError("model_name is not supported, because model_id says it all. Leave it out.")
            options = (options.pop("llm_kwargs", None) or {}) | options
            llm_names = options.keys() - type(self).model_fields.keys()
            llm_options = {name: options.pop(name) for name in llm_names}
            options["llm"] = LLM.from_pretrained(**llm_options)
        super().__init__(**options)

    @property
    def _llm_type(self) -> str:
        return self.llm.llm_type

    @property
    def _identifying_params(self) -> dict[str, Any]:
        if self._call_options:
            return self.llm.identifying_params | {"call": self._call_options}
        return self.llm.identifying_params

    @property
    def _needs_whole_text(self) -> bool:
        """Whether a subclass postprocesses the text, which then cannot be streamed in parts."""
        return type(self.llm).postprocess_generate is not LLM.postprocess_generate

    def generate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return BaseLLM.generate(self._keyed_by(kwargs), *args, **kwargs)

    async def agenerate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return await BaseLLM.agenerate(self._keyed_by(kwargs), *args, **kwargs)

    def _keyed_by(self, kwargs: dict[str, Any]) -> Self:
        """Returns a copy whose cache key has the options of a call, such as `adapter_name`.

        LangChain itself leaves them out of the key.
        """
        options = sorted((name, value) for name, value in kwargs.items() if name not in _LANGCHAIN_KEYWORDS)
        if not options:
            return self
        copy = self.model_copy()
        copy._call_options = repr(options)
        return copy

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        calls = [self._sanitized(prompt, stop, kwargs) for prompt in prompts]
        with ExitStack() as running:  # All start before any is waited for, so they share a batch.
            requests = []
            for call in calls:
                request = self.llm._start(call.prompt, call.for_generate)
                requests.append(running.enter_context(request))
            return self._result(calls, [request.wait() for request in requests])

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        calls = [self._sanitized(prompt, stop, kwargs) for prompt in prompts]
        with ExitStack() as running:
            requests = []
            for call in calls:
                request = await start_in_thread(self.llm._start, call.prompt, call.for_generate)
                requests.append(running.enter_context(request))
            return self._result(calls, [await request.wait_async() for request in requests])

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        call = self._sanitized(prompt, stop, kwargs)
        sent = 0
        with self.llm._start(call.prompt, call.for_generate, streaming=True) as request:
            for record in request:
                chunk = self._chunk(call, record, sent)
                if chunk:
                    sent += len(chunk.text)
                    if run_manager:
                        run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        call = self._sanitized(prompt, stop, kwargs)
        sent = 0
        with await start_in_thread(self.llm._start, call.prompt, call.for_generate, True) as request:
            async for record in request:
                chunk = self._chunk(call, record, sent)
                if chunk:
                    sent += len(chunk.text)
                    if run_manager:
                        await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk

    def _sanitized(self, prompt: str, stop: list[str] | None, kwargs: dict[str, Any]) -> _Call:
        """Runs the `sanitize_parameters` hook. LangChain's agents rely on `stop`, so the hook cannot drop it."""
        prompt, for_generate, for_postprocess = self.llm.sanitize_parameters(prompt, **kwargs)
        for_generate = dict(for_generate)
        if stop:
            for_generate["stop"] = stop
        return _Call(prompt, for_generate, for_postprocess)

    def _result(self, calls: list[_Call], records_by_call: list[list[dict[str, Any]]]) -> LLMResult:
        generations = []
        for call, records in zip(calls, records_by_call, strict=True):
            generations.append(
                [Generation(text=self._text(call, record), generation_info=_info(record)) for record in records]
            )
        return LLMResult(generations=generations)

    def _chunk(self, call: _Call, record: dict[str, Any], sent: int) -> GenerationChunk | None:
        """Returns a chunk of the text after the first `sent` characters, or None if there is nothing to send yet."""
        if record["finish_reason"]:
            return GenerationChunk(text=self._text(call, record)[sent:], generation_info=_info(record))
        new_text = record["text"][sent:]
        if self._needs_whole_text or not new_text:
            return None
        return GenerationChunk(text=new_text)

    def _text(self, call: _Call, record: dict[str, Any]) -> str:
        text = self.llm.postprocess_generate(call.prompt, [record], **call.for_postprocess)
        if not isinstance(text, str):
            raise OptionError(f"For LangChain, postprocess_generate must give a string, not {type(text).__name__}.")
        return text


def _info(record: dict[str, Any]) -> dict[str, Any]:
    return {"finish_reason": record["finish_reason"], "usage": record["usage"]}
