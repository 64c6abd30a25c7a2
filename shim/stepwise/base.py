"""What both engines share: their constructors, the caller's ids, the seed and the form of outputs."""

import random
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypedDict

import autodeploy
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import InvalidRequestError, OptionError
from autodeploy.llmapi.result import OutputQueue, RequestOutput
from autodeploy.shim.stepwise.args import EngineArgs
from autodeploy.utils.fork import OwningProcess

if TYPE_CHECKING:
    from autodeploy import TorchLLM


class TextPrompt(TypedDict):
    """A prompt that is given as text."""

    prompt: str


class TokensPrompt(TypedDict):
    """A prompt that is given as token ids."""

    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt


class Snapshot(RequestOutput):
    """A result as it stands, under the caller's id. Later tokens do not change it."""

    def __init__(self, request_id: Any, result: RequestOutput) -> None:
        super().__init__(request_id, result.prompt, result.prompt_token_ids, 0, OutputQueue(), lambda _: result.abort())
        self.outputs = [
            replace(output, token_ids=list(output.token_ids), logprobs=list(output.logprobs))
            for output in result.outputs
        ]
        self.finished = result.finished
        self.cached_tokens = result.cached_tokens
        self.context_logits = result.context_logits
        self.metrics_dict = result.metrics_dict

    def _has_ended(self) -> bool:
        return True


class EngineBase:
    """The base of `LLMEngine` and `AsyncLLMEngine`.

    Args:
        llm: Runs the requests.
        seed: Gives seeds to the requests that sample and have none of their own.
    """

    def __init__(self, llm: "TorchLLM", seed: int | None = None) -> None:
        self.llm = llm
        self.tokenizer = llm.tokenizer
        self._seeds = None if seed is None else random.Random(int(seed))
        self._owns_llm = False
        self._process = OwningProcess()
        self._open: dict[str, RequestOutput] = {}

    @classmethod
    def from_llm(cls, llm: "TorchLLM", seed: int | None = None) -> Self:
        """Makes an engine over an existing LLM, which stays the caller's, who may go on using it."""
        return cls(llm, seed)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **options: Any) -> Self:
        """Loads a model, and makes an engine that owns its LLM.

        Args:
            engine_args: The model and its options.
            **options: Further keywords of `LLM`. They override the fields of `engine_args`.

        Raises:
            OptionError: If an option is invalid or unsupported.
        """
        llm_options = engine_args.llm_options(**options)
        try:
            engine = cls(autodeploy.LLM(**llm_options), engine_args.seed)
        except OptionError as error:
            error.args = (engine_args.explain(error),)
            raise
        engine._owns_llm = True
        return engine

    def shutdown(self) -> None:
        """Aborts the open requests, and shuts the LLM down if this engine made it. In a fork it does nothing."""
        if not self._process.is_current:
            return
        for request_id in list(self._open):
            self._abort(request_id)
        if self._owns_llm:
            self.llm.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _check_id(self, request_id: str) -> None:
        if not isinstance(request_id, str):
            raise InvalidRequestError(f"request_id must be a string, not {type(request_id).__name__}.")
        if request_id in self._open:
            raise InvalidRequestError(f"The request {request_id!r} has not finished. Give this one another request_id.")

    def _seeded(self, params: SamplingParams | None) -> SamplingParams | None:
        """Returns the params with a seed from the engine's, if they need one.

        Seeds go out in the order of arrival, so that a run repeats however its requests are batched.
        """
        if self._seeds and isinstance(params, SamplingParams) and params.seed is None and not params.is_greedy:
            return replace(params, seed=self._seeds.getrandbits(63))
        return params

    def _abort(self, request_id: str) -> None:
        result = self._open.pop(request_id, None)
        if result:
            result.abort()
