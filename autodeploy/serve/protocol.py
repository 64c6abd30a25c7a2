"""The bodies of requests: OpenAI's fields, and TensorRT-LLM's with its defaults."""

import json
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from autodeploy import GuidedDecodingParams
from autodeploy.config.guided_decoding import unwrapped
from autodeploy.errors import InvalidRequestError
from autodeploy.serve import fields, limits
from autodeploy.serve.fields import Unsupported
from autodeploy.serve.limits import Name, at_most
from autodeploy.serve.structured_outputs import Choices, Schema, StructuredOutputs

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # Else a million bad items would make a million errors.
TokenIds = Items[StrictInt]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Bias = Annotated[float, Field(ge=-1e9, le=1e9)]

_TYPES_OF_FORMAT_KEYS = {
    "json_schema": ("json_schema",),
    "schema_": ("json", "json_object"),
    "regex": ("regex",),
    "ebnf": ("ebnf",),
    "format": ("structural_tag",),
}
_VLLM_CONSTRAINTS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_BIASES_AT_ONCE = 1024


def as_batch(prompt: Any) -> list[Any]:
    """Returns a list of prompts, given one prompt or several. A flat list of token ids is one prompt."""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return prompt
    return [prompt]


def _not_too_many(prompts: Any) -> Any:
    limits.check_length(as_batch(prompts), limits.MAX_PROMPTS)
    return prompts


Prompts = Annotated[str | TokenIds | Items[str] | Items[TokenIds], BeforeValidator(_not_too_many)]


class Body(BaseModel):
    """The base class of request bodies and their parts. A null field takes its default.

    The context of the validation is the server's settings.
    """

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.MAX_FIELDS:
            raise ValueError(f"An object has {len(data):,} fields, and may have at most {limits.MAX_FIELDS}.")
        return {key: value for key, value in data.items() if value is not None}


class RequestBody(Body):
    """The base class of whole bodies. A field that is not declared is refused, or else ignored.

    Attributes:
        unsupported: The fields that are refused.
        hints: The fields that cannot change a result. Any other one gets a warning in the log.
    """

    model_config = ConfigDict(extra="allow")

    unsupported: ClassVar[dict[str, Unsupported]] = {}
    hints: ClassVar[frozenset[str]] = fields.HINTS

    def model_post_init(self, context: Any, /) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                self.unsupported[name].check(name, value, context)
            elif name not in self.hints:
                fields.warn_once(f"A request has the unknown field {name[:80]!r}, which is ignored.")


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

    def model_post_init(self, context: Any, /) -> None:
        for name, types in _TYPES_OF_FORMAT_KEYS.items():
            if getattr(self, name) is not None and self.type not in types:
                key = name.removesuffix("_")
                fields.refuse(f"The key {key!r} needs the type {types[0]!r}, and not {self.type!r}.", context)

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
    prompt_ignore_length: int | None = None
    stop: Annotated[Stop | Items[Stop], at_most(limits.MAX_STOPS)] = []
    stop_token_ids: Annotated[TokenIds, at_most(limits.MAX_STOP_TOKEN_IDS)] = []
    prompt_logprobs: int | None = Field(None, ge=0)
    logprobs_mode: Literal["raw", "processed", "raw_logprobs", "processed_logprobs"] = "raw"  # The last two are vLLM's.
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


class GenerationRequest(_Sampling, RequestBody):
    """The fields that chat and completion requests share."""

    unsupported = fields.UNSUPPORTED_IN_GENERATION
    hints = fields.GENERATION_HINTS

    model: Name | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    logit_bias: Annotated[dict[int, Bias], at_most(limits.MAX_LOGIT_BIASES)] = {}
    allowed_token_ids: Annotated[TokenIds, at_most(limits.MAX_LOGIT_BIASES)] = []
    bad_words: Annotated[Items[Stop], at_most(limits.MAX_BAD_WORDS)] = []
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    cache_salt: Annotated[Name, Field(min_length=1)] | None = None

    @field_validator("logit_bias", mode="wrap")
    @classmethod
    def _in_slices(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> dict[int, float]:
        """Validates a part at a time. pydantic would hold the GIL throughout, and make an error of each bad entry."""
        if not isinstance(value, dict) or len(value) > limits.MAX_LOGIT_BIASES:
            return validate(value)
        entries = iter(value.items())
        biases: dict[int, float] = {}
        for _ in range(0, len(value), _BIASES_AT_ONCE):
            biases |= validate(dict(islice(entries, _BIASES_AT_ONCE)))
        return biases

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if self.stream and self.prompt_logprobs is not None:
            fields.refuse("prompt_logprobs cannot stream. Leave out one of the two.", context)
            self.prompt_logprobs = None
        names = self._constraint_fields()
        if len(names) > 1:
            raise ValueError(f"{' and '.join(names)} each constrain the answer. Give one of them.")

    def _constraint_fields(self) -> list[str]:
        names = [name for name in _VLLM_CONSTRAINTS if getattr(self, name) is not None]
        if self.response_format and self.response_format.type != "text":
            names.append("response_format")
        return names

    @property
    def has_constraint(self) -> bool:
        """Whether the request asks for structured output."""
        return bool(self._constraint_fields())

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def num_sequences(self, max_n: int) -> int:
        """Returns how many sequences each prompt generates, which may not be more than `max_n`."""
        count = max(self.n, self.best_of or 1)
        if count > max_n:
            raise InvalidRequestError(f"n and best_of may be at most {max_n}. Send several requests, or raise --max_n.")
        return count

    def guided_decoding(self) -> GuidedDecodingParams | None:
        for name in self._constraint_fields():
            value = getattr(self, name)
            if name.startswith("guided_"):
                value = StructuredOutputs.model_validate({name.removeprefix("guided_"): value})
            return value.guided_decoding()
        return None

    def sampling_fields(self) -> dict[str, Any]:
        """Returns the fields that `SamplingParams` has under the same names, as it takes them."""
        values = {name: getattr(self, name) for name in _Sampling.model_fields}
        return values | {"stop": self.stop or None, "logprobs_mode": self.logprobs_mode.removesuffix("_logprobs")}


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions."""

    unsupported = fields.UNSUPPORTED_IN_COMPLETIONS

    prompt: Prompts
    logprobs: int | None = Field(None, ge=0)
    detokenize: bool = True
    return_context_logits: bool = False

    def prompts(self) -> list[Any]:
        return as_batch(self.prompt)


class DetokenizeRequest(RequestBody):
    """The body of POST /detokenize."""

    hints = fields.HINTS | {"model"}

    tokens: TokenIds
    skip_special_tokens: bool = False
