"""The bodies of requests that hold a chat: its messages, its tools, and the fields that shape its prompt."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from autodeploy.serve import custom_tools, fields
from autodeploy.serve.fields import Unsupported
from autodeploy.serve.limits import (
    MAX_DOCUMENTS,
    MAX_FIELDS,
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TEMPLATE_LENGTH,
    MAX_TOTAL_PARTS,
    Name,
    at_most,
)
from autodeploy.serve.protocol import Body, GenerationRequest, Items, RequestBody, TokenIds
from autodeploy.serve.settings import ServerSettings
from autodeploy.serve.tool_protocol import ToolChoice, Tools, ToolSelection
from autodeploy.serve.typed_parts import as_given

_Object = Annotated[dict[str, Any], at_most(MAX_FIELDS)]
_Document = Annotated[dict[str, str], at_most(MAX_FIELDS)]
# No template shows these keys of an assistant's message.
_UNSUPPORTED_IN_MESSAGES = {
    "audio": Unsupported("Give its transcript as content."),
    "function_call": Unsupported("Use tool_calls.", ({},)),
}


def with_few_parts(*keys: str) -> BeforeValidator:
    """Returns an annotation that limits the parts in a list of messages. They are the lists under these keys."""

    def check(messages: Any) -> Any:
        if not isinstance(messages, list):
            return messages
        values = [message.get(key) for message in messages if isinstance(message, dict) for key in keys]
        count = sum(len(value) for value in values if isinstance(value, list))
        if count > MAX_TOTAL_PARTS:
            raise ValueError(f"It has {count:,} parts in all, and may have at most {MAX_TOTAL_PARTS:,}. Join them.")
        return messages

    return BeforeValidator(check)


def _as_function_call(call: dict[str, Any]) -> dict[str, Any]:
    """Turns the call of a custom tool into that of the function which stands for it."""
    match call:
        case {"type": "custom", "custom": {"name": str(name), "input": str(text)}, **others}:
            function = {"name": name, "arguments": custom_tools.as_arguments(text)}
            return others | {"type": "function", "function": function}
        case {"type": "custom"}:
            raise ValueError("A call of the type 'custom' needs the key 'custom', with a name and an input.")
    return call


class Message(BaseModel):
    """One message of a chat. Its other keys, such as `reasoning_content`, reach the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Name
    content: Annotated[str | Items[_Object] | None, at_most(MAX_PARTS)] = None
    tool_calls: Annotated[Items[Annotated[_Object, AfterValidator(_as_function_call)]] | None, at_most(MAX_PARTS)] = (
        None
    )

    def model_post_init(self, context: Any, /) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED_IN_MESSAGES:
                _UNSUPPORTED_IN_MESSAGES[name].check(name, value, context)

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part["text"] for part in self.content if isinstance(part.get("text"), str))


class Conversation(Body):
    """The fields that shape a chat's prompt."""

    messages: Annotated[
        Items[Annotated[Message, at_most(MAX_FIELDS)]], with_few_parts("content", "tool_calls"), at_most(MAX_MESSAGES)
    ] = []
    tools: Tools = []
    tool_choice: ToolChoice | None = None
    documents: Annotated[Items[_Document], at_most(MAX_DOCUMENTS)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: Annotated[str, Field(max_length=MAX_TEMPLATE_LENGTH)] | None = None
    chat_template_kwargs: _Object = {}
    mm_processor_kwargs: _Object = {}
    reasoning_effort: Name | None = None
    verbosity: Name | None = None

    @property
    def shows_tools(self) -> bool:
        """Whether the model is told of the tools."""
        return self.tool_choice != "none"

    def message_dicts(self) -> list[dict[str, Any]]:
        return [as_given(message) for message in self.messages]

    def tool_dicts(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": tool.as_function()} for tool in self.tools]


class ChatRequest(GenerationRequest, Conversation):
    """The body of POST /v1/chat/completions."""

    unsupported = GenerationRequest.unsupported | {
        "return_prompt_text": Unsupported("Use return_token_ids and /detokenize.", (False,)),
        "return_assistant_tokens_mask": Unsupported(neutral=(False,)),
    }

    prompt_token_ids: TokenIds | None = None
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    modalities: Annotated[Items[Literal["text"]], at_most(MAX_FIELDS)] = ["text"]

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        return self

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if self.prompt_token_ids is not None and not self.messages:
            names = ("documents", "chat_template", "chat_template_kwargs", "mm_processor_kwargs")
            _refuse_without_messages(self, names, context)

    def choice_for_parser(self) -> str | dict[str, Any]:
        """Returns `tool_choice` with its default, and with custom tools as functions."""
        if isinstance(self.tool_choice, ToolSelection):
            return self.tool_choice.for_parser()
        if self.tool_choice:
            return self.tool_choice
        return "auto" if self.tools else "none"

    def custom_tool_names(self) -> set[str]:
        return {tool.custom.name for tool in self.tools if tool.custom and tool.type == "custom"}


class TokenizeRequest(Conversation, RequestBody):
    """The body of POST /tokenize, which has either `prompt` or `messages`."""

    unsupported = fields.UNSUPPORTED | {
        name: GenerationRequest.unsupported[name] for name in ("functions", "truncation_side")
    }
    hints = fields.HINTS | {"model"}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    return_token_strs: bool = False

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("Give either prompt or messages.")
        if self.prompt is not None:
            _refuse_without_messages(self, Conversation.model_fields, context)


def _refuse_without_messages(request: Conversation, names: Iterable[str], settings: ServerSettings | None) -> None:
    for name in names:
        if getattr(request, name):
            fields.refuse(f"{name} applies only together with messages. Leave it out, or send messages.", settings)
