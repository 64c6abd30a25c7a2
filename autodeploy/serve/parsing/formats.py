"""The formats in which models write tool calls and reasoning, and the names by which options choose them."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from autodeploy.errors import OptionError

_Format = TypeVar("_Format")


@dataclass(frozen=True)
class ToolCallFormat:
    """How a family of models writes a tool call.

    Attributes:
        begin: The marker that opens a call. If it is empty, calls can only stand at the start of the answer.
        body: What follows the marker: a JSON "object" with the name and the arguments, an "array" of such objects,
            the function's name and then its arguments ("named"), or "xml" tags.
        end: The marker that closes a call, if there is one.
        arguments_key: The key of the arguments in the JSON object.
        is_single: Whether the chat template cannot show a turn with several calls.
        has_short_ids: Whether the chat template demands ids of 9 characters.
    """

    begin: str
    body: Literal["object", "array", "named", "xml"]
    end: str = ""
    arguments_key: str = "arguments"
    is_single: bool = False
    has_short_ids: bool = False

    @property
    def markers(self) -> list[str]:
        if self.body == "named":
            return [ARGUMENTS, CALL_ID, self.begin]
        return [self.begin, self.end]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    begin: str
    end: str

    def has_begun_in(self, answer: str) -> bool:
        """Whether this start of an answer breaks off in the middle of its reasoning."""
        before, _, reasoning = answer.partition(self.begin)
        return not before.strip() and bool(reasoning.strip()) and self.end not in reasoning


ARGUMENTS = "[ARGS]"
CALL_ID = "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"

HERMES = ToolCallFormat("<tool_call>", "object", "</tool_call>")
QWEN_XML = ToolCallFormat("<tool_call>", "xml", "</tool_call>")
LLAMA3 = ToolCallFormat("", "object", arguments_key="parameters", is_single=True)
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "array", has_short_ids=True)
MISTRAL_NAMED = ToolCallFormat("[TOOL_CALLS]", "named", has_short_ids=True)
PLAIN = ToolCallFormat("", "object")  # For a model whose own format is not known.

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

RESPONSE_TEMPLATE = "response_template"  # The `tool_parser` that stands for the tokenizer's own declaration.

_TOOL_PARSERS = {
    "hermes": HERMES,
    "qwen3": HERMES,
    "qwen3_coder": QWEN_XML,
    "llama3_json": LLAMA3,
    "mistral": MISTRAL,
    RESPONSE_TEMPLATE: None,
}
_REASONING_PARSERS = {"deepseek-r1": THINK, "qwen3": THINK, "nano-v3": THINK, "mistral": MISTRAL_THINK}


def choose_tool_call_format(name: str | None, detected: ToolCallFormat | None) -> ToolCallFormat | None:
    """Returns the tool-call format that is named, or else the one that was detected.

    Args:
        name: The value of `tool_parser`, if it is set.
        detected: The format that the chat template writes, if it is a known one.

    Raises:
        OptionError: If the name is unknown.
    """
    if name is None:
        return detected
    named = _named("tool_parser", name, _TOOL_PARSERS)
    if named is MISTRAL and detected is MISTRAL_NAMED:
        return detected
    return named or detected


def named_reasoning_format(name: str) -> ReasoningFormat:
    """Returns the format that a value of `reasoning_parser` stands for, or raises `OptionError`."""
    return _named("reasoning_parser", name, _REASONING_PARSERS)


def check_parser_names(tool_parser: str | None, reasoning_parser: str | None) -> None:
    """Raises `OptionError` if one of the two options has a value that is not known."""
    choose_tool_call_format(tool_parser, None)
    if reasoning_parser is not None:
        named_reasoning_format(reasoning_parser)


def _named(option: str, name: str, known: dict[str, _Format]) -> _Format:
    if name.lower() not in known:
        raise OptionError(f"{option}={name!r} is not supported. Leave it unset, or use one of: {', '.join(known)}.")
    return known[name.lower()]
