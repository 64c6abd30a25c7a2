"""OpenAI's custom tools, whose input is free text. The model sees each as a function with one string parameter."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from autodeploy.serve.parsing import Delta, ToolCallDelta

_PARAMETER = "input"


def as_function(name: str, description: str | None, regex: str | None) -> dict[str, Any]:
    """Returns the function that stands for a custom tool. With a regex it is strict, so that the input must match."""
    parameter = {"type": "string", "description": "The input of the tool, as plain text."}
    function: dict[str, Any] = {"name": name}
    if description is not None:
        function["description"] = description
    function["parameters"] = {"type": "object", "properties": {_PARAMETER: parameter}, "required": [_PARAMETER]}
    if regex is not None:
        parameter["pattern"] = f"^({regex})$"
        function["strict"] = True
    return function


def as_arguments(text: str) -> str:
    """Returns the arguments of the function call that stands for a custom call with this input."""
    return json.dumps({_PARAMETER: text}, ensure_ascii=False)


def _as_input(arguments: str) -> str:
    """Undoes `as_arguments`, also if they were cut short. Arguments of another shape are the input as they are."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if values == {}:
        return ""
    match values:
        case {"input": str(text), **others} if not others:
            return text
    return arguments


class CustomCallDelta(ToolCallDelta):
    """The new part of a custom tool's call. Its `arguments` hold the input, as plain text."""


class CustomCallReader:
    """Turns one answer's calls of the functions that stand for custom tools back into custom calls.

    Such a call is announced at once, and its input follows in one piece when it has ended.

    Args:
        names: The names of the request's custom tools.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._open: int | None = None  # The index of the custom call that is being written.
        self._pieces: list[str] = []  # Of its arguments.

    def read(self, delta: Delta, is_last: bool) -> list[ToolCallDelta]:
        """Returns the tool calls of the parser's next delta. `is_last` says whether the answer ends with it."""
        calls: list[ToolCallDelta] = []
        place = 0  # Of the last call in the delta's content.
        for call in delta.tool_calls:
            if call.id:
                calls += self._close()
                place = call.place
                if call.name in self._names:
                    self._open = call.index
                    calls.append(CustomCallDelta(**vars(replace(call, arguments=""))))
            if self._open is None:
                calls.append(call)
            else:
                self._pieces.append(call.arguments)
        if is_last or len(delta.content) > place:
            calls += self._close()
        return calls

    def _close(self) -> list[ToolCallDelta]:
        """Ends the open custom call, if there is one, and returns the delta with its input."""
        if self._open is None:
            return []
        call = CustomCallDelta(self._open, arguments=_as_input("".join(self._pieces)))
        self._open = None
        self._pieces = []
        return [call]
