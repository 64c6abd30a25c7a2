"""The items of a conversation, and the chat messages that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import Body, Items


def of_type(*types: str, default: str | None = None) -> BeforeValidator:
    """Refuses an object of any other type by name."""

    def check(data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (found := data.get("type") or default) not in types:
            problem = "It has no type" if found is None else f"The type {found!r:.80} is not supported"
            raise ValueError(f"{problem}. Use {' or '.join(map(repr, types))}.")
        return data | {"type": found}

    return BeforeValidator(check)


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Image(Body):
    type: Literal["input_image"]
    image_url: str

    @model_validator(mode="before")
    @classmethod
    def _check_source(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            raise ValueError("file_id is not supported. Give image_url, which may be a data: URL.")
        return data


Part = Annotated[Text | Image, Field(discriminator="type"), of_type("input_text", "output_text", "input_image")]


class Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class Reasoning(Body):
    type: Literal["reasoning"]
    content: Items[Text] = Field([])
    summary: Items[Text] = Field([])
    encrypted_content: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> "Reasoning":
        if self.encrypted_content and not self.content:
            raise ValueError("encrypted_content cannot be read here. Give the text as content, or leave the item out.")
        return self


class FunctionCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Part]


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput,
    Field(discriminator="type"),
    of_type("message", "reasoning", "function_call", "function_call_output", default="message"),
]


def as_messages(items: Iterable[Item]) -> list[dict[str, Any]]:
    """The reasoning, text and calls of one turn are items of their own, but one message to a chat template."""
    messages: list[dict[str, Any]] = []
    names: dict[str, str] = {}  # By call id.

    def turn(goes_on: bool) -> dict[str, Any]:
        if not goes_on:
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        last = messages[-1] if messages else {}
        is_in_turn = last.get("role") == "assistant"
        match item:
            case Reasoning():
                turn(False)["reasoning_content"] = "\n".join(part.text for part in item.content or item.summary)
            case FunctionCall():
                names[item.call_id] = item.name
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn(is_in_turn).setdefault("tool_calls", []).append(call)
            case FunctionCallOutput():
                if item.call_id not in names:
                    raise ApiError(
                        400,
                        f"No function_call with the call_id {item.call_id[:80]!r} comes before its output. Put it in"
                        " input, or give previous_response_id.",
                        "input",
                    )
                origin = {"tool_call_id": item.call_id, "name": names[item.call_id]}
                messages.append({"role": "tool", **origin, "content": _content(item.output)})
            case Message(role="assistant"):
                message = turn(is_in_turn and ("tool_calls" in last or not last["content"]))
                if not message["content"]:
                    message["content"] = _content(item.content)
                else:  # Text on both sides of the calls.
                    message["content"] = _parts(message["content"]) + _parts(_content(item.content))
            case Message():
                messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def with_instructions(instructions: str | None, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Many templates take only one system message, so the instructions join one that is there."""
    if not instructions:
        return messages
    if messages and messages[0]["role"] in ("system", "developer"):
        return [{"role": "system", "content": _parts(instructions) + _parts(messages[0]["content"])}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _content(content: str | list[Part]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in content
    ]


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
