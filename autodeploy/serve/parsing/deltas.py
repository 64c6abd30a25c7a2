"""The base class of the parsers, and the deltas that they return for each new piece of an answer."""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex


@dataclass
class ToolCallDelta:
    """The new part of one tool call.

    Attributes:
        index: Which call of the answer it belongs to.
        id: The call's id. Only a call's first delta has it.
        name: The function's name. Only a call's first delta has it.
        arguments: The next piece of the JSON of the arguments.
        place: How many characters of the same `Delta`'s content the model wrote before the call.
    """

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    place: int = 0


@dataclass
class Delta:
    """What a new piece of an answer adds to its content, its reasoning and its tool calls."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def any_of(texts: Iterable[str]) -> "regex.Pattern[str] | None":
    """Returns a pattern that matches any of the texts, preferring the longest. It is None if there are none."""
    escaped = [regex.escape(text) for text in sorted(texts, key=len, reverse=True)]
    if not escaped:
        return None
    return regex.compile("|".join(escaped))


class AnswerParser:
    """Parses one answer as it streams. This base class takes all of it as content.

    However the text is split into pieces, the deltas add up to the same result. A subclass overrides `_read`.

    Args:
        hidden: Matches the special tokens to drop. They are in the text only because some markers are special tokens.
        has_short_ids: Whether the ids of calls must have 9 characters, as Mistral's templates demand.
    """

    def __init__(self, hidden: "regex.Pattern[str] | None" = None, has_short_ids: bool = False) -> None:
        self._delta = Delta()
        self._num_calls = 0
        self._is_complete = False
        self._has_short_ids = has_short_ids
        self._hidden = hidden
        self._held = {"content": "", "reasoning": ""}  # An end of the text that may be the start of a hidden token.

    def feed(self, text: str, is_last: bool, is_complete: bool = False) -> Delta:
        """Parses the next piece of the answer.

        Args:
            text: The new text.
            is_last: Whether the answer ends with it. Text that was held back is then returned too.
            is_complete: Whether the model ended the answer itself, so that no limit or stop string cut it short.

        Returns:
            What has become certain since the last call.
        """
        self._is_complete = is_complete
        self._read(text, is_last)
        delta = self._delta
        self._delta = Delta()
        delta.content += self._drop_hidden("content", "", is_last)
        delta.reasoning = self._drop_hidden("reasoning", delta.reasoning, is_last)
        return delta

    def _read(self, text: str, is_last: bool) -> None:
        self._add_content(text)

    def _drop_hidden(self, kind: str, text: str, is_last: bool) -> str:
        """Returns the text without hidden tokens, and holds back an end that may turn out to be one."""
        if not self._hidden:
            return text
        text = self._held[kind] + text
        self._held[kind] = ""
        visible = ""
        while text:
            found = self._hidden.search(text, partial=not is_last)
            if not found:
                break
            visible += text[: found.start()]
            text = text[found.end() :]
            if found.partial:
                self._held[kind] = found[0]
        return visible + text

    def _add_content(self, text: str) -> None:
        self._delta.content += self._drop_hidden("content", text, is_last=False)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_call(self, name: str, arguments: str = "") -> None:
        call_id = _random_id(9) if self._has_short_ids else f"call_{_random_id(24)}"
        call = ToolCallDelta(self._num_calls, call_id, name, arguments, place=len(self._delta.content))
        self._delta.tool_calls.append(call)
        self._num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._delta.tool_calls:
            self._delta.tool_calls[-1].arguments += text
        elif text:
            self._delta.tool_calls.append(ToolCallDelta(self._num_calls - 1, arguments=text))


def _random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
