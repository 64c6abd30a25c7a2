"""The body of POST /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from autodeploy.serve.chat_protocol import ChatRequest
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Unsupported, refuse
from autodeploy.serve.json_response import Encoded
from autodeploy.serve.limits import MAX_FIELDS, MAX_METADATA, MAX_NOTE_LENGTH, Name, at_most
from autodeploy.serve.protocol import Body, Items, RequestBody
from autodeploy.serve.responses.items import Input, InputItem, Item, Message, as_messages, with_instructions
from autodeploy.serve.responses.tools import ToolChoice, Tools

_USE_CHAT = "Use /v1/chat/completions."
_NOTHING: tuple[Any, ...] = (False, "", [], {})
_UNSUPPORTED = {
    **dict.fromkeys(("context_management", "access_programs", "image"), Unsupported(neutral=_NOTHING)),
    **dict.fromkeys(("background", "background_options"), Unsupported("Use stream to follow a long answer.", _NOTHING)),
    **dict.fromkeys(("prompt", "messages", "prompt_token_ids"), Unsupported("Use instructions and input.", _NOTHING)),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), Unsupported("Use max_output_tokens.", _NOTHING)),
    **dict.fromkeys(("logprobs", "top_logprobs", "return_token_ids", "echo"), Unsupported(_USE_CHAT, _NOTHING)),
    **dict.fromkeys(("n", "best_of"), Unsupported("A response has one answer.", (0, 1))),
    **dict.fromkeys(("previous_input_messages", "conversation"), Unsupported("Use previous_response_id.", _NOTHING)),
    "enable_response_messages": Unsupported(neutral=_NOTHING),
    "prompt_logprobs": Unsupported(_USE_CHAT),
    "return_tokens_as_token_ids": Unsupported(_USE_CHAT, (False,)),
    "logprobs_mode": Unsupported(_USE_CHAT, ("raw", "raw_logprobs")),
    "response_format": Unsupported("Use text.format.", _NOTHING),
    "reasoning_effort": Unsupported("Use reasoning.effort.", _NOTHING),
    "verbosity": Unsupported("Use text.verbosity.", ("medium",)),
}
_Summary = Literal["auto", "concise", "detailed"]
_ONLY_AUTO = Unsupported("A reasoning item has its full text as content.", ("auto",))
# max_tool_calls limits only built-in tools.
_HINTS = ChatRequest.hints | {"stream_options", "max_tool_calls", "storage_routing"}
_CHAT_FIELDS = ChatRequest.model_fields.keys() - _UNSUPPORTED.keys() - _HINTS


def _check_note(text: str) -> str:
    """Limits a text's length. pydantic's own `max_length` would also reject a lone surrogate, which does no harm."""
    if len(text) > MAX_NOTE_LENGTH:
        raise ValueError(f"It may have at most {MAX_NOTE_LENGTH:,} characters.")
    return text


Note = Annotated[str, AfterValidator(_check_note)]


def check_include(include: list[str]) -> None:
    """Refuses the one entry of `include` that would add something. The others are about items that never come."""
    if "message.output_text.logprobs" in include:
        raise ApiError(400, f"include cannot have 'message.output_text.logprobs'. {_USE_CHAT}", "include")


class TextFormat(Body):
    """The structured output that a request asks for."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("The type 'json_schema' and the key 'schema' go together.")
        return self

    def for_chat(self) -> dict[str, Any] | None:
        """Returns the `response_format` that means the same in a chat request."""
        if self.type == "json_schema":
            return {"type": self.type, "json_schema": {"schema": self.schema_}}
        if self.type == "text":
            return None
        return {"type": self.type}


class TextOptions(Body):
    """A request's `text` field."""

    format: TextFormat = TextFormat.model_validate({})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Body):
    """A request's `reasoning` field."""

    model_config = ConfigDict(extra="forbid")

    effort: Name | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None

    def model_post_init(self, context: Any, /) -> None:
        for name in ("summary", "generate_summary"):
            _ONLY_AUTO.check(name, getattr(self, name), context)


class ResponseRequest(RequestBody):
    """The body of POST /v1/responses. Other fields, such as `seed` and `top_k`, mean what they mean in a chat."""

    unsupported = ChatRequest.unsupported | _UNSUPPORTED
    hints = _HINTS | _CHAT_FIELDS  # Neither gets a warning.

    model: Name | None = None
    input: Input = Field([])
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float = 1
    top_p: float = 1
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["disabled"] = "disabled"
    include: Annotated[Items[Name], at_most(MAX_FIELDS)] = Field([])
    metadata: Annotated[dict[Note, Note], at_most(MAX_METADATA)] = Field({})
    user: Note | None = None

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        match self.model_extra:
            case {"prompt_cache_options": {"prewarm": True}}:
                refuse("prompt_cache_options.prewarm is not supported. Set max_output_tokens to 1 instead.", context)
        if self.input == [] and self.previous_response_id is None:
            raise ValueError("input is missing or empty. Give a text or a list of items.")

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """Returns a copy with the LLM's sampling defaults in the fields that were left out, for `echo` to repeat."""
        unset = {"temperature", "top_p"} - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset & defaults.keys()})

    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input

    def as_chat(self, conversation: list[Item]) -> ChatRequest:
        """Translates the request into a chat request. The `conversation` has the earlier items and its own."""
        choice: Any = self.tool_choice
        if not isinstance(choice, str):
            choice = choice.for_chat()
        fields: dict[str, Any] = {
            "messages": with_instructions(self.instructions, as_messages(conversation)),
            "stream": self.stream,
            "max_completion_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity if "verbosity" in self.text.model_fields_set else None,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        others = {name: value for name, value in (self.model_extra or {}).items() if name in _CHAT_FIELDS}
        return ChatRequest.model_validate(others | fields | {"model": self.model})

    def echo(self) -> dict[str, Encoded]:
        """Returns the fields that a response repeats, encoded once for all its events. Call it in a thread."""
        excluded = {"model", "input", "stream", "include", "text", "tools"}
        excluded.update(self.model_extra or {})
        fields = self.model_dump(exclude=excluded)
        fields["tools"] = [tool.model_dump() for tool in self.tools]  # One call for all would hold the GIL.
        fields["text"] = self.text.model_dump(by_alias=True, exclude_none=True)
        fields["background"] = False
        return {name: Encoded.of(value) for name, value in fields.items()}
