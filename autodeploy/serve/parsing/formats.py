"""The ways in which models write tool calls and reasoning, and how to tell which a model uses."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from autodeploy.errors import OptionError

_Format = TypeVar("_Format")


@dataclass(frozen=True)
class ToolCallFormat:
    begin: str  # With none, calls can only open the answer.
    body: Literal["object", "array", "named", "xml"]
    end: str = ""
    arguments_key: str = "arguments"
    is_single: bool = False  # Its template cannot show a turn with several calls.
    has_short_ids: bool = False

    @property
    def markers(self) -> list[str]:
        return [ARGUMENTS, CALL_ID, self.begin] if self.body == "named" else [self.begin, self.end]


@dataclass(frozen=True)
class ReasoningFormat:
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
PLAIN = ToolCallFormat("", "object")  # For a model whose own form is not known.

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")


def find_tool_call_format(template: str, name: str | None) -> ToolCallFormat | None:
    mistral = MISTRAL_NAMED if ARGUMENTS in template else MISTRAL
    if name is not None:
        known = {"hermes": HERMES, "qwen3": HERMES, "qwen3_coder": QWEN_XML, "llama3_json": LLAMA3, "mistral": mistral}
        return _named("tool_parser", name, known)
    if MISTRAL.begin in template:
        return mistral
    if HERMES.begin in template:  # Other families put bodies of their own between the same markers.
        if "<function=" in template and "<parameter=" in template:
            return QWEN_XML
        return HERMES if '"arguments"' in template.replace("\\", "") else None
    return LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else None


def find_reasoning_format(template: str, name: str | None) -> ReasoningFormat | None:
    if name is not None:
        known = {"deepseek-r1": THINK, "qwen3": THINK, "nano-v3": THINK, "mistral": MISTRAL_THINK}
        return _named("reasoning_parser", name, known)
    return next((form for form in (THINK, MISTRAL_THINK) if form.begin in template or form.end in template), None)


def _named(option: str, name: str, known: dict[str, _Format]) -> _Format:
    if name.lower() not in known:
        raise OptionError(f"{option}={name!r} is not supported. Leave it unset, or use one of: {', '.join(known)}.")
    return known[name.lower()]
