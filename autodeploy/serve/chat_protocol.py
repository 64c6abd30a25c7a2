"""The bodies of requests that hold a chat: its messages, its tools, and the fields that shape its prompt."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from autodeploy.serve.protocol import Body, GenerationRequest, Items, TokenIds


class Function(Body):
    """A function that the model may call."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    """One entry of a chat's `tools`."""

    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    """One message of a chat. Its other keys, such as `reasoning_content`, reach the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Items[dict[str, Any]] | None = None
    tool_calls: Items[dict[str, Any]] | None = None

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part["text"] for part in self.content if isinstance(part.get("text"), str))


class Conversation(Body):
    """The fields that shape a chat's prompt."""

    messages: Items[Message] = []
    tools: Items[Tool] = []
    documents: Items[dict[str, str]] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    def message_dicts(self) -> list[dict[str, Any]]:
        return [_as_given(message) for message in self.messages]

    def tool_dicts(self) -> list[dict[str, Any]]:
        return [{"type": tool.type, "function": _as_given(tool.function)} for tool in self.tools]


def _as_given(model: BaseModel) -> dict[str, Any]:
    """Returns the fields that the client sent. Unlike `model_dump`, it does not recurse, so any depth will do."""
    return {name: value for name, value in model if name in model.model_fields_set}


class ChatRequest(GenerationRequest, Conversation):
    """The body of POST /v1/chat/completions."""

    prompt_token_ids: TokenIds | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    modalities: Items[Literal["text"]] = ["text"]

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        return self


class TokenizeRequest(Conversation):
    """The body of POST /tokenize, which has either `prompt` or `messages`."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
