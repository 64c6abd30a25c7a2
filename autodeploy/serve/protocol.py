"""The bodies of requests: OpenAI's fields, and TensorRT-LLM's with its defaults."""

import json
import logging
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from autodeploy import GuidedDecodingParams, SamplingParams
from autodeploy.config.guided_decoding import unwrapped
from autodeploy.errors import InvalidRequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # Else a million bad items would make a million errors.
TokenIds = Items[StrictInt]

MAX_STOPS = 64  # The engine looks for each after every token, while all other requests wait.
MAX_STOP_LENGTH = 256
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]

# Fields of OpenAI, TensorRT-LLM and vLLM that would change the answer, with what to use instead.
_UNSUPPORTED = {
    **dict.fromkeys(("suffix", "audio", "web_search_options", "disaggregated_params"), ""),
    **dict.fromkeys(("prompt_embeds", "mm_processor_kwargs", "allowed_token_ids", "bad_words"), ""),
    **dict.fromkeys(("functions", "function_call"), " Use tools and tool_choice."),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), " Use response_format."),
    "lora_request": " Load the adapter with --lora NAME=PATH, and give its name as model.",
    "structured_outputs": " Use response_format.",
    "prompt_logprobs": " Use echo and logprobs on /v1/completions.",
}
_HINTS = {"user", "metadata", "store", "service_tier", "prediction", "prompt_cache_key", "safety_identifier"}
_MAX_WARNINGS = 100
_warned_of: set[str] = set()


class Body(BaseModel):
    """The base class of request bodies and their parts. A null field takes its default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class StreamOptions(Body):
    """Says when a stream reports its token counts."""

    include_usage: bool = True
    continuous_usage_stats: bool = False


class ResponseFormat(Body):
    """The structured output that a request asks for."""

    model_config = ConfigDict(extra="allow")  # A structural tag has several forms.

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: dict[str, Any] | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    format: dict[str, Any] | None = None

    def guided_decoding(self) -> GuidedDecodingParams | None:
        match self.type:
            case "text":
                return None
            case "json_object" if self.schema_ is None:
                return GuidedDecodingParams(json_object=True)
            case "json" | "json_object":
                return GuidedDecodingParams(json=self._needed("schema", self.schema_))
            case "json_schema":
                return GuidedDecodingParams(json=unwrapped(self._needed("json_schema", self.json_schema)))
            case "regex":
                return GuidedDecodingParams(regex=self._needed("regex", self.regex))
            case "ebnf":
                return GuidedDecodingParams(grammar=self._needed("ebnf", self.ebnf))
            case "structural_tag":
                tag: dict[str, Any] = {"format": self.format}
                if not self.format:  # The older form has its keys beside "type".
                    tag = self._needed("format", self.model_extra or None)
                return GuidedDecodingParams(structural_tag=json.dumps({"type": self.type, **tag}))

    def _needed(self, name: str, value: T | None) -> T:
        if value is None:
            raise InvalidRequestError(f"A response_format of the type {self.type!r} needs the key {name!r}.")
        return value


class _Sampling(Body):
    """The fields that `SamplingParams` has under the same names. It checks their ranges."""

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = Field(1, ge=1)
    best_of: int | None = Field(None, ge=1)
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    repetition_penalty: float = Field(1, ge=1e-6, le=1e6)  # Beyond these, logits overflow.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    prompt_ignore_length: int = 0
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    use_beam_search: bool = False
    length_penalty: float = 1
    early_stopping: bool = False
    top_p_min: float = 0


class GenerationRequest(_Sampling):
    """The fields that chat and completion requests share."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    logit_bias: dict[int, Annotated[float, Field(ge=-1e9, le=1e9)]] = {}
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_unknown_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value:
                raise ValueError(f"{name} is not supported; leave it out.{_UNSUPPORTED[name]}")
            if name not in _HINTS and name[:80] not in _warned_of and len(_warned_of) < _MAX_WARNINGS:
                _warned_of.add(name[:80])
                logger.warning("A request has the unknown field %r, which is ignored.", name[:80])
        return self

    def num_sequences(self, max_n: int) -> int:
        """Returns how many sequences each prompt generates, which may not be more than `max_n`."""
        count = max(self.n, self.best_of or 1)
        if count > max_n:
            raise InvalidRequestError(f"n and best_of may be at most {max_n}. Send several requests, or raise --max_n.")
        return count

    def guided_decoding(self) -> GuidedDecodingParams | None:
        if self.response_format is None:
            return None
        return self.response_format.guided_decoding()

    def sampling_params(self, num_logits: int, **changes: Any) -> SamplingParams:
        """Translates the request into `SamplingParams`.

        Args:
            num_logits: The size of the model's output, which `logit_bias` must fit.
            **changes: Fields that the route works out itself.
        """
        fields = {name: getattr(self, name) for name in _Sampling.model_fields}
        fields |= {"stop": self.stop or None, "embedding_bias": self._bias(num_logits), "return_perf_metrics": True}
        return SamplingParams(**fields | changes)

    def _bias(self, num_logits: int) -> Any:
        if not self.logit_bias:
            return None
        import numpy

        bias = numpy.zeros(num_logits, numpy.float32)
        for token, value in self.logit_bias.items():
            if not 0 <= token < num_logits:
                raise InvalidRequestError(
                    f"logit_bias has the token id {token}, outside the vocabulary (0 to {num_logits - 1})."
                )
            bias[token] = value
        return bias


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions."""

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    logprobs: int | None = Field(None, ge=0)
    detokenize: bool = True
    return_context_logits: bool = False

    def prompts(self) -> list[Any]:
        return as_batch(self.prompt)


def as_batch(prompt: str | list[Any]) -> list[Any]:
    """Returns a list of prompts, given one prompt or several. A flat list of token ids is one prompt."""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return list(prompt)
    return [prompt]


class DetokenizeRequest(Body):
    """The body of POST /detokenize."""

    tokens: TokenIds
    skip_special_tokens: bool = False
