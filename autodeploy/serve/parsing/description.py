"""The description of how a model writes tool calls and reasoning. Both the parser and the grammar are made from it.

Its texts are layouts, as `layout.py` defines them.
"""

import json
from dataclasses import dataclass

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.layout import ARGUMENTS, KEY, NAME

CDATA = ("<![CDATA[", "]]>")


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""

    def __str__(self) -> str:
        return "{...}"


@dataclass(frozen=True)
class JsonCall:
    """One JSON object holds both the function's name and its arguments.

    Attributes:
        fields: Its keys in their order, each with a slot or a fixed string.
    """

    fields: tuple[tuple[str, str], ...] = (("name", NAME), ("arguments", ARGUMENTS))

    def key_of(self, slot: str) -> str:
        return next(key for key, value in self.fields if value == slot)

    def __str__(self) -> str:
        return json.dumps(dict(self.fields)).replace(f'"{ARGUMENTS}"', "{...}")


@dataclass(frozen=True)
class XmlParameters:
    """Each argument stands between tags. A string has no quotes or escapes, and any other value is JSON.

    Attributes:
        string_begin: What stands before a string. It holds the parameter's name.
        other_begin: What stands before any other value. In most formats, that is the same.
        end: What stands after a value.
        separator: The whitespace before each parameter.
        has_cdata: Whether a string may stand in a CDATA section.
        has_python_literals: Whether the template writes `True` for `true`.
        is_sorted: Whether the template sorts the parameters by their names.
    """

    string_begin: str
    other_begin: str
    end: str
    separator: str = ""
    has_cdata: bool = False
    has_python_literals: bool = False
    is_sorted: bool = False

    def __str__(self) -> str:
        return f"{self.separator}{self.string_begin}...{self.end}"


@dataclass(frozen=True)
class KeywordParameters:
    """The arguments are a list such as `city="Oslo", days=2`.

    Attributes:
        assign: What stands between a parameter's name and its value.
        separator: What stands between two parameters.
        quote: What stands around a string. If that is a marker, keys in nested objects have no quotes either.
        has_escapes: Whether the template escapes what a string holds.
        has_python_literals: As for `XmlParameters`.
        is_sorted: As for `XmlParameters`.
    """

    assign: str = "="
    separator: str = ", "
    quote: str = '"'
    has_escapes: bool = True
    has_python_literals: bool = True
    is_sorted: bool = False

    @property
    def quote_marker(self) -> str:
        """The quote if it is a marker, and else ""."""
        return self.quote if layout.is_marker(self.quote) else ""

    def __str__(self) -> str:
        return f"{KEY}{self.assign}{self.quote}...{self.quote}"


Body = JsonArguments | JsonCall | XmlParameters | KeywordParameters


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes tool calls. Two calls are `begin head body tail separator head body tail end`.

    Attributes:
        begin: What stands once before all calls.
        head: What stands before the body of each call. It holds the function's name, unless the body does.
        body: How the arguments are written.
        tail: What stands after the body of each call.
        separator: What stands between two calls.
        end: What stands once after all calls.
        is_single: Whether the chat template cannot show a turn with several calls.
        has_short_ids: Whether the chat template may demand ids of 9 characters.
        id_layout: The layout of a call's id, if the chat template writes that in place of the function's name.
    """

    begin: str = ""
    head: str = ""
    body: Body = JsonCall()
    tail: str = ""
    separator: str = "\n"
    end: str = ""
    is_single: bool = False
    has_short_ids: bool = False
    id_layout: str = ""

    @property
    def opening(self) -> str:
        """The marker by which a call is found in a text. Without one, calls can only stand at a message's start."""
        start = layout.fixed_start(self.begin + self.head)
        marker = layout.MARKER.match(start)
        if marker:
            return marker[0]
        return start if start.startswith("<") else ""

    def __str__(self) -> str:
        return f"{self.begin}{self.head}{self.body}{self.tail}{self.end}"


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    begin: str
    end: str

    def has_begun_in(self, answer: str) -> bool:
        """Whether this start of an answer breaks off in the middle of its reasoning."""
        before, _, reasoning = answer.partition(self.begin.lstrip())
        return not before.strip() and bool(reasoning.strip()) and self.end not in reasoning

    def __str__(self) -> str:
        return f"{self.begin}...{self.end}"


@dataclass(frozen=True)
class MessageFormat:
    """How a model divides one answer into messages, each of which is reasoning, content or a call.

    Attributes:
        content_begin: The header of a message with content.
        end: The marker that ends a message.
        restart: What stands before each message but the first, for which the prompt has it.
        header_end: The marker that ends every header, if there is one. A header's fields may then have any order.
    """

    content_begin: str
    end: str = ""
    restart: str = ""
    header_end: str = ""

    def __str__(self) -> str:
        return f"{self.content_begin}...{self.end}{self.restart}"
