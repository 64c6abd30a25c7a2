"""A LangChain model over OpenLLM's interface."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import Any, Self

from pydantic import ConfigDict

from autodeploy.errors import OptionError
from autodeploy.shim.openllm.answer import started
from autodeploy.shim.openllm.extras import needing
from autodeploy.shim.openllm.llm import LLM

with needing("langchain_core", "langchain"):
    from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
    from langchain_core.language_models import BaseLLM
    from langchain_core.outputs import Generation, GenerationChunk, LLMResult

__all__ = ["OpenLLM"]

_Call = tuple[str, dict[str, Any], dict[str, Any]]  # What `sanitize_parameters` gives.
_OF_THE_RUN = ("stop", "callbacks", "tags", "metadata", "run_name", "run_id")  # LangChain's own keywords.


class OpenLLM(BaseLLM):
    """Takes `llm`, or `model_id` and the other arguments of `LLM.from_pretrained`."""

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
            foreign = options.keys() - type(self).model_fields.keys()
            options["llm"] = LLM.from_pretrained(**{name: options.pop(name) for name in foreign})
        super().__init__(**options)

    @property
    def _llm_type(self) -> str:
        return self.llm.llm_type

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self.llm.identifying_params | ({"call": self._call_options} if self._call_options else {})

    @property
    def _needs_whole_answer(self) -> bool:
        return type(self.llm).postprocess_generate is not LLM.postprocess_generate

    def generate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return BaseLLM.generate(self._keyed_by(kwargs), *args, **kwargs)

    async def agenerate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return await BaseLLM.agenerate(self._keyed_by(kwargs), *args, **kwargs)

    def _keyed_by(self, kwargs: dict[str, Any]) -> Self:
        """LangChain leaves a call's options, such as `adapter_name`, out of its cache's key. A copy puts them in."""
        if not (options := sorted(item for item in kwargs.items() if item[0] not in ("prompts", *_OF_THE_RUN))):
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
            answers = [running.enter_context(self.llm._start(*call[:2])) for call in calls]
            return self._result(calls, [answer.wait() for answer in answers])

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        calls = [self._sanitized(prompt, stop, kwargs) for prompt in prompts]
        with ExitStack() as running:
            answers = [running.enter_context(await started(self.llm._start, *call[:2])) for call in calls]
            return self._result(calls, [await answer.wait_async() for answer in answers])

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        call = self._sanitized(prompt, stop, kwargs)
        sent = 0
        with self.llm._start(*call[:2], streaming=True) as answer:
            for record in answer:
                if chunk := self._chunk(call, record, sent):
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
        with await started(self.llm._start, *call[:2], True) as answer:
            async for record in answer:
                if chunk := self._chunk(call, record, sent):
                    sent += len(chunk.text)
                    if run_manager:
                        await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk

    def _sanitized(self, prompt: str, stop: list[str] | None, kwargs: dict[str, Any]) -> _Call:
        """LangChain's agents rely on `stop`, so the hook cannot drop it."""
        prompt, for_generate, for_postprocess = self.llm.sanitize_parameters(prompt, **kwargs)
        return prompt, for_generate | ({"stop": stop} if stop else {}), for_postprocess

    def _result(self, calls: list[_Call], answers: list[list[dict[str, Any]]]) -> LLMResult:
        generations = [
            [Generation(text=self._text(call, record), generation_info=_info(record)) for record in records]
            for call, records in zip(calls, answers, strict=True)
        ]
        return LLMResult(generations=generations)

    def _chunk(self, call: _Call, record: dict[str, Any], sent: int) -> GenerationChunk | None:
        """What is new after `sent` characters, if anything."""
        if record["finish_reason"]:
            return GenerationChunk(text=self._text(call, record)[sent:], generation_info=_info(record))
        new = "" if self._needs_whole_answer else record["text"][sent:]
        return GenerationChunk(text=new) if new else None

    def _text(self, call: _Call, record: dict[str, Any]) -> str:
        prompt, _, for_postprocess = call
        if not isinstance(text := self.llm.postprocess_generate(prompt, [record], **for_postprocess), str):
            raise OptionError(f"For LangChain, postprocess_generate must give a string, not {type(text).__name__}.")
        return text


def _info(record: dict[str, Any]) -> dict[str, Any]:
    return {"finish_reason": record["finish_reason"], "usage": record["usage"]}
