"""What a parser gives for each new piece of an answer."""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex


@dataclass
class ToolCallDelta:
    index: int
    id: str | None = None  # This and the name come with a call's first delta only.
    name: str | None = None
    arguments: str = ""
    place: int = 0  # So many characters of the same delta's content were written before it.


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def any_of(words: Iterable[str]) -> "regex.Pattern[str] | None":
    escaped = [regex.escape(word) for word in sorted(words, key=len, reverse=True)]
    return regex.compile("|".join(escaped)) if escaped else None


class AnswerParser:
    """Reads one answer. However its text is cut into pieces, the deltas add up to the same. Here all is content."""

    def __init__(self, hidden: "regex.Pattern[str] | None" = None, has_short_ids: bool = False) -> None:
        """`hidden` matches the special tokens that are in the text only so that the markers are."""
        self._delta = Delta()
        self._num_calls = 0
        self._has_short_ids = has_short_ids
        self._hidden = hidden
        self._held = {"content": "", "reasoning": ""}

    def feed(self, text: str, is_last: bool) -> Delta:
        self._read(text, is_last)
        delta = self._delta
        self._delta = Delta()
        delta.content += self._shown("content", "", is_last)
        delta.reasoning = self._shown("reasoning", delta.reasoning, is_last)
        return delta

    def _read(self, text: str, is_last: bool) -> None:
        self._add_content(text)

    def _shown(self, kind: str, text: str, is_last: bool) -> str:
        if not self._hidden:
            return text
        text, self._held[kind], shown = self._held[kind] + text, "", ""
        while text and (found := self._hidden.search(text, partial=not is_last)):
            shown = shown + text[: found.start()]
            text = text[found.end() :]
            self._held[kind] = found[0] if found.partial else ""
        return shown + text

    def _add_content(self, text: str) -> None:
        self._delta.content += self._shown("content", text, False)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_call(self, name: str, arguments: str = "") -> None:
        prefix, length = ("", 9) if self._has_short_ids else ("call_", 24)
        call_id = prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
        self._delta.tool_calls.append(
            ToolCallDelta(self._num_calls, call_id, name, arguments, len(self._delta.content))
        )
        self._num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._delta.tool_calls:
            self._delta.tool_calls[-1].arguments += text
        elif text:
            self._delta.tool_calls.append(ToolCallDelta(self._num_calls - 1, arguments=text))
