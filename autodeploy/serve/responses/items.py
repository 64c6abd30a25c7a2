"""The items of a conversation, and the chat messages that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from autodeploy.serve import custom_tools
from autodeploy.serve.chat_protocol import with_few_parts
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import refuse
from autodeploy.serve.limits import MAX_MESSAGES, MAX_PARTS, Name, at_most
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.typed_parts import of_type


class Text(Body):
    """A text part of an item's content."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Body):
    """A part in which a model has declined to answer."""

    type: Literal["refusal"]
    refusal: str


class Image(Body):
    """An image part of an item's content."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _check_source(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            raise ValueError("file_id is not supported. Give image_url, which may be a data: URL.")
        return data


Part = Annotated[
    Text | Refusal | Image, Field(discriminator="type"), of_type("input_text", "output_text", "refusal", "input_image")
]
Content = Annotated[str | Items[Part], at_most(MAX_PARTS)]


class Message(Body):
    """A message of the system, the user or the model."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Body):
    """The model's reasoning in an earlier turn."""

    type: Literal["reasoning"]
    content: Annotated[Items[Text], at_most(MAX_PARTS)] = Field([])
    summary: Annotated[Items[Text], at_most(MAX_PARTS)] = Field([])
    encrypted_content: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> "Reasoning":
        if self.encrypted_content and not self.content:
            raise ValueError("encrypted_content cannot be read here. Give the text as content, or leave the item out.")
        return self


class Call(Body):
    """A tool call that the model has made."""

    call_id: Name
    name: Name
    namespace: Name = ""

    def model_post_init(self, context: Any, /) -> None:
        if self.namespace:
            refuse("namespace is not supported. Make it a part of the tool's name.", context)


class FunctionCall(Call):
    """The call of a function."""

    type: Literal["function_call"]
    arguments: str


class CustomToolCall(Call):
    """The call of a custom tool."""

    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return custom_tools.as_arguments(self.input)


class CallOutput(Body):
    """The result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name
    output: Content


class ItemReference(Body):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: Name


def _with_reference_type(data: Any) -> Any:
    """A reference may leave out its type, as a message may."""
    if isinstance(data, dict) and not data.get("type") and "id" in data and "role" not in data:
        return data | {"type": "item_reference"}
    return data


Item = Message | Reasoning | FunctionCall | CustomToolCall | CallOutput
_CALL_TYPES = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
InputItem = Annotated[
    Item | ItemReference,
    Field(discriminator="type"),
    of_type("message", "reasoning", *_CALL_TYPES, "item_reference", default="message"),
    BeforeValidator(_with_reference_type),
]
Input = Annotated[str | Items[InputItem], with_few_parts("content", "summary", "output"), at_most(MAX_MESSAGES)]


def as_messages(items: Iterable[Item]) -> list[dict[str, Any]]:
    """Translates items into chat messages.

    The reasoning, text and calls of one turn are items of their own, but a chat template takes them as one message.
    """
    messages: list[dict[str, Any]] = []
    function_names: dict[str, str] = {}  # By call id.
    for item in items:
        match item:
            case Reasoning():
                reasoning = "\n".join(part.text for part in item.content or item.summary)
                messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
            case FunctionCall() | CustomToolCall():
                function_names[item.call_id] = item.name
                _add_call(messages, item)
            case CallOutput():
                messages.append(_tool_message(item, function_names))
            case Message(role="assistant"):
                _add_assistant_content(messages, _content(item.content))
            case Message():
                messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _current_turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the assistant's message at the end of the chat. If there is none, it appends an empty one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _add_call(messages: list[dict[str, Any]], item: FunctionCall | CustomToolCall) -> None:
    call = {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.arguments}}
    _current_turn(messages).setdefault("tool_calls", []).append(call)


def _add_assistant_content(messages: list[dict[str, Any]], content: str | list[dict[str, Any]]) -> None:
    turn = _current_turn(messages)
    if not turn["content"]:
        turn["content"] = content
    elif "tool_calls" in turn:  # There is text on both sides of the calls.
        turn["content"] = _parts(turn["content"])
        turn["content"] += _parts(content)
    else:
        messages.append({"role": "assistant", "content": content})


def _tool_message(item: CallOutput, function_names: dict[str, str]) -> dict[str, Any]:
    if item.call_id not in function_names:
        raise ApiError(
            400,
            f"No {item.type.removesuffix('_output')} with the call_id {item.call_id[:80]!r} comes before its output."
            " Put it in input, or give previous_response_id.",
            "input",
        )
    name = function_names[item.call_id]
    return {"role": "tool", "tool_call_id": item.call_id, "name": name, "content": _content(item.output)}


def with_instructions(instructions: str | None, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts the instructions first, as a system message.

    Many templates take only one system message, so the instructions join one that is there.
    """
    if not instructions:
        return messages
    if messages and messages[0]["role"] in ("system", "developer"):
        return [{"role": "system", "content": _parts(instructions) + _parts(messages[0]["content"])}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _content(content: str | list[Part]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [_chat_part(part) for part in content]


def _chat_part(part: Part) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Refusal):
        return {"type": "text", "text": part.refusal}
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content
