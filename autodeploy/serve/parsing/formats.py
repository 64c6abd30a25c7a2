"""The formats in which models write tool calls and reasoning, and how to tell which one a model uses."""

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


def find_tool_call_format(template: str, name: str | None) -> ToolCallFormat | None:
    """Returns the tool-call format that is named, or else the one that the chat template shows.

    Args:
        template: The text of the chat template.
        name: The value of `tool_parser`, if it is set.

    Returns:
        The format, or None if the template shows none that is known.

    Raises:
        OptionError: If the name is unknown.
    """
    mistral = MISTRAL_NAMED if ARGUMENTS in template else MISTRAL
    if name is not None:
        known = {"hermes": HERMES, "qwen3": HERMES, "qwen3_coder": QWEN_XML, "llama3_json": LLAMA3, "mistral": mistral}
        return _named("tool_parser", name, known)
    if MISTRAL.begin in template:
        return mistral
    if HERMES.begin in template:
        if "<function=" in template and "<parameter=" in template:
            return QWEN_XML
        if '"arguments"' in template.replace("\\", ""):
            return HERMES
        return None  # Other families put bodies of their own between the same markers.
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return LLAMA3
    return None


def find_reasoning_format(template: str, name: str | None) -> ReasoningFormat | None:
    """Does for reasoning and `reasoning_parser` what `find_tool_call_format` does for tool calls."""
    if name is not None:
        known = {"deepseek-r1": THINK, "qwen3": THINK, "nano-v3": THINK, "mistral": MISTRAL_THINK}
        return _named("reasoning_parser", name, known)
    for candidate in (THINK, MISTRAL_THINK):
        if candidate.begin in template or candidate.end in template:
            return candidate
    return None


def check_parser_names(tool_parser: str | None, reasoning_parser: str | None) -> None:
    """Raises `OptionError` if one of the two options has a value that is not known."""
    find_tool_call_format("", tool_parser)
    find_reasoning_format("", reasoning_parser)


def _named(option: str, name: str, known: dict[str, _Format]) -> _Format:
    if name.lower() not in known:
        raise OptionError(f"{option}={name!r} is not supported. Leave it unset, or use one of: {', '.join(known)}.")
    return known[name.lower()]
