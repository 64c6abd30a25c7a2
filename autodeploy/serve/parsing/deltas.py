"""The base class of the parsers, and the deltas that they return for each new piece of an answer."""

import io
import secrets
import string
from dataclasses import dataclass, field

from autodeploy.serve.parsing.reader import Pattern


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


class AnswerParser:
    """Parses one answer as it streams. This base class takes all of it as content.

    However the text is split into pieces, the deltas add up to the same result. A subclass overrides `_read`.

    Args:
        hidden: Matches the special tokens to drop. They are in the text only because some markers are special tokens.
        has_short_ids: Whether the ids of calls must have 9 characters, as Mistral's templates demand.
    """

    def __init__(self, hidden: "Pattern | None" = None, has_short_ids: bool = False) -> None:
        # The next delta. It collects in buffers, because a string is copied each time that it grows.
        self._content = io.StringIO(newline="")
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []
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
        self._content.write(self._drop_hidden("content", "", is_last))
        for call, pieces in self._calls:
            call.arguments = "".join(pieces)
        delta = Delta(
            content=self._content.getvalue(),
            reasoning=self._drop_hidden("reasoning", "".join(self._reasoning), is_last),
            tool_calls=[call for call, _ in self._calls],
        )
        self._content = io.StringIO(newline="")
        self._reasoning = []
        self._calls = []
        return delta

    def _read(self, text: str, is_last: bool) -> None:
        self._add_content(text)

    def _drop_hidden(self, kind: str, text: str, is_last: bool) -> str:
        """Returns the text without hidden tokens, and holds back an end that may turn out to be one."""
        if not self._hidden:
            return text
        text = self._held[kind] + text
        self._held[kind] = ""
        visible = []
        position = 0
        while position < len(text):
            found = self._hidden.search(text, position, partial=not is_last)
            if not found:
                break
            visible.append(text[position : found.start()])
            position = found.end()
            if found.partial:
                self._held[kind] = found[0]
        return "".join(visible) + text[position:]

    def _add_content(self, text: str) -> None:
        self._content.write(self._drop_hidden("content", text, is_last=False))

    def _add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def _add_call(self, name: str, arguments: str = "", call_id: str = "") -> None:
        if not call_id:
            call_id = _random_id(9) if self._has_short_ids else f"call_{_random_id(24)}"
        call = ToolCallDelta(self._num_calls, call_id, name, place=self._content.tell())
        self._calls.append((call, [arguments]))
        self._num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._calls:
            self._calls[-1][1].append(text)
        elif text:
            self._calls.append((ToolCallDelta(self._num_calls - 1), [text]))

    def _add_delta(self, delta: Delta) -> None:
        """Adds what another parser has read, to a delta that has no content yet."""
        self._content.write(delta.content)
        self._reasoning.append(delta.reasoning)
        self._calls += [(call, [call.arguments]) for call in delta.tool_calls]


def _random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
