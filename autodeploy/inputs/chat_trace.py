"""Finds what a chat template leaves out, by rendering a copy of the chat in which every text has a numbered tag."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from autodeploy.inputs.chat import Chat, Message, function_of, with_function

_TAG = str(secrets.randbits(64))  # Digits pass unchanged through a template's filters, such as `upper` and `tojson`.
_TAG_NUMBER = re.compile(rf"{_TAG}_(\d+)_")


class Subject(NamedTuple):
    """What a tag stands on."""

    kind: str  # "messages", "tools", "parameters" or "documents".
    name: str  # In the words of an error message.


def without_tags(text: str) -> str:
    """Removes the tags from a text, such as a template's error that quotes the chat."""
    return _TAG_NUMBER.sub("", text)


class Trace:
    """A chat with a tag on each text, tool call, argument, tool and document.

    Reasoning has no tag, since templates leave out that of earlier turns on purpose.

    Args:
        chat: The chat, which is not changed.
        tags_parameters: Whether each parameter of a tool gets a tag, in its description.

    Attributes:
        chat: The copy with the tags.
    """

    def __init__(self, chat: Chat, tags_parameters: bool) -> None:
        self._tags_parameters = tags_parameters
        self._subjects: list[Subject] = []
        self._tagged_ids: dict[str, str] = {}
        *earlier, last = chat.messages
        messages = [self._message(message) for message in earlier]
        if chat.options.get("continue_final_message") in (True, "content"):
            messages.append(self._continued_message(last))
        else:
            messages.append(self._message(last))
        self.chat = replace(chat, messages=messages)
        if chat.tools:
            self.chat.tools = [self._tool(tool) for tool in chat.tools]
        if chat.documents:
            self.chat.documents = [self._document(document, number) for number, document in enumerate(chat.documents)]

    def missing(self, text: str) -> list[Subject]:
        """Names all that is not in `text`, which is the rendered copy."""
        found = {int(number) for number in _TAG_NUMBER.findall(text)}
        return [subject for number, subject in enumerate(self._subjects) if number not in found]

    def _tag(self, name: str, kind: str = "messages") -> str:
        self._subjects.append(Subject(kind, name))
        return f"{_TAG}_{len(self._subjects) - 1}_"

    def _message(self, message: Message) -> Message:
        result = message | {"content": [self._part(part, message["role"]) for part in message["content"]]}
        if "tool_calls" in message:
            result["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if str(message.get("tool_call_id")) in self._tagged_ids:
            result["tool_call_id"] = self._tagged_ids[message["tool_call_id"]]
        if isinstance(message.get("function_call"), Mapping):  # OpenAI's older form of a call.
            result["function_call"] = self._call(message["function_call"])
        return result

    def _continued_message(self, message: Message) -> Message:
        """Leaves the last part as it is. transformers demands all of that text, and a template may cut off a tag."""
        parts = message["content"]
        result = self._message(message | {"content": parts[:-1]})
        result["content"] += parts[-1:]
        return result

    def _part(self, part: dict[str, Any], role: str) -> dict[str, Any]:
        text = part.get("text", "")
        if not text.strip():
            return part
        name = f"the {role[:40]!r} message {text[:40]!r}"
        start = self._tag(name)
        # One end of the assistant's text is enough, since a template may cut reasoning from the other.
        end = start if role == "assistant" else self._tag(name)
        return part | {"text": f"{start}{text}{end}"}

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(function_of(call))
        name = str(function.get("name", ""))
        function["name"] = name + self._tag(f"the call of {name[:40]!r}")
        call_id = call.get("id")
        if isinstance(call_id, str) and f".{name}:" in call_id:  # A template may write such an id in place of the name.
            self._tagged_ids[call_id] = call_id.replace(f".{name}:", f".{function['name']}:")
            call = {**call, "id": self._tagged_ids[call_id]}
        arguments = function.get("arguments")
        subject = f"an argument in the call of {name[:40]!r}"
        if isinstance(arguments, Mapping | str):
            function["arguments"] = self._value(arguments, subject)
        elif arguments is not None:  # Valid JSON, but no object.
            function["arguments"] = [self._tag(subject)]
        return with_function(call, function)

    def _value(self, value: Any, subject: str) -> Any:
        """Tags the strings in a value. Any other value must keep its type, so its key takes the tag."""
        if isinstance(value, str) and value:
            return value + self._tag(subject)
        if isinstance(value, list):
            return [self._value(item, subject) for item in value]
        if not isinstance(value, Mapping):
            return value
        result = {}
        for key, item in value.items():
            if isinstance(item, str) and item:
                result[key] = self._value(item, subject)
            else:
                result[f"{key}{self._tag(subject)}"] = self._value(item, subject)
        return result

    def _tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(function_of(tool))
        name = str(function.get("name", ""))
        function["name"] = name + self._tag(f"the tool {name[:40]!r}", "tools")
        parameters = function.get("parameters")
        if self._tags_parameters and isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            properties = dict(parameters["properties"])
            for key, schema in properties.items():
                if isinstance(schema, dict):
                    tag = self._tag(f"the parameter {key!r:.40} of the tool {name[:40]!r}", "parameters")
                    properties[key] = schema | {"description": tag}
            function["parameters"] = parameters | {"properties": properties}
        return with_function(tool, function)

    def _document(self, document: Mapping[str, Any], number: int) -> dict[str, Any]:
        """Tags a document's text, or its longest field if it has no `text`."""
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = "text"
        if key not in texts:
            key = max(texts, key=lambda name: len(texts[name]), default=key)
        tag = self._tag(f"the {key!r:.40} of document {number}", "documents")
        return {**document, key: texts.get(key, "") + tag}
