"""The body of POST /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from autodeploy.serve.chat_protocol import ChatRequest
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.responses.items import Item, Message, as_messages, of_type, with_instructions

_FOR_LOGPROBS = " Use /v1/chat/completions for logprobs."
_UNSUPPORTED = {
    **dict.fromkeys(("moderation", "context_management", "prompt_token_ids", "echo", "access_programs", "image"), ""),
    **dict.fromkeys(("background", "background_options"), " Use stream to follow a long answer."),
    **dict.fromkeys(("prompt", "messages"), " Use instructions and input."),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), " Use max_output_tokens."),
    **dict.fromkeys(("logprobs", "top_logprobs"), _FOR_LOGPROBS),
    **dict.fromkeys(("n", "best_of"), " A response has one answer."),
    "conversation": " Use previous_response_id.",
    "response_format": " Use text.format.",
    "reasoning_effort": " Use reasoning.effort.",
}
# max_tool_calls limits only built-in tools.
_HINTS = {"stream_options", "max_tool_calls", "prompt_cache_retention", "prompt_cache_options", "storage_routing"}


class FunctionTool(Body):
    """A function that the model may call."""

    type: Literal["function"]
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Body):
    """A `tool_choice` that demands one function."""

    type: Literal["function"]
    name: str


class TextFormat(Body):
    """The structured output that a request asks for."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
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
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    """A request's `reasoning` field."""

    model_config = ConfigDict(extra="forbid")

    effort: str | None = None
    summary: Literal["auto"] | None = None


class ResponseRequest(Body):
    """The body of POST /v1/responses. Other fields, such as `seed` and `top_k`, mean what they mean in a chat."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    input: str | Items[Item] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float = 1
    top_p: float = 1
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Items[Annotated[FunctionTool, of_type("function")]] = Field([])
    tool_choice: Annotated[Literal["none", "auto", "required"] | NamedFunction, of_type("function")] = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["disabled"] = "disabled"
    include: Items[str] = Field([])
    metadata: dict[str, str] = Field({}, max_length=16)
    user: str | None = None

    @model_validator(mode="after")
    def _check_support(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value:
                raise ValueError(f"{name} is not supported; leave it out.{_UNSUPPORTED[name]}")
        if "message.output_text.logprobs" in self.include:
            raise ValueError(f"include cannot have 'message.output_text.logprobs'.{_FOR_LOGPROBS}")
        if self.input == [] and self.previous_response_id is None:
            raise ValueError("input is missing or empty. Give a text or a list of items.")
        return self

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input

    def as_chat(self, earlier: list[Item]) -> ChatRequest:
        """Translates the request into a chat request that continues the `earlier` items."""
        choice: Any = self.tool_choice
        if isinstance(choice, NamedFunction):
            choice = {"type": "function", "function": {"name": choice.name}}
        elif choice == "auto":
            choice = None
        functions = [{key: value for key, value in tool if key != "type"} for tool in self.tools]
        fields = {
            "messages": with_instructions(self.instructions, as_messages(earlier + self.items())),
            "stream": self.stream,
            "max_completion_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "tools": [{"function": function} for function in functions],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        others = {
            name: value for name, value in (self.model_extra or {}).items() if name not in {*_HINTS, *_UNSUPPORTED}
        }
        return ChatRequest.model_validate(others | fields | {"model": self.model})

    def echo(self) -> dict[str, Any]:
        """Returns the fields of the request that a response repeats."""
        excluded = {"model", "input", "stream", "include", "text"}
        excluded.update(self.model_extra or {})
        fields = self.model_dump(exclude=excluded)
        return fields | {"text": self.text.model_dump(by_alias=True, exclude_none=True), "background": False}
