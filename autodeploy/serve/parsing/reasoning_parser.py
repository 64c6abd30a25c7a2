"""Splits the reasoning off the start of an answer."""

from collections.abc import Callable, Sequence

import regex

from autodeploy.config.guided_decoding import ReasoningState
from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.description import ReasoningFormat
from autodeploy.serve.parsing.reader import SPACE, Pattern, Reader, Reading, literal

_LINE_BREAKS = regex.compile(r"\n*")
_TEXT = regex.compile(r"\S")


class ReasoningParser(AnswerParser):
    """Parses the reasoning, and leaves the rest of the answer to another parser.

    A tool call in the reasoning is a mere draft if an answer follows the reasoning. If none does, the model has
    forgotten to close the reasoning first, and means the call. So from such a call on, the reasoning is held back.

    Args:
        markers: The markers around the reasoning.
        state: Where the prompt has left the reasoning.
        make_parser: Makes the parser for content and tool calls.
        call_openings: The texts with which a tool call may start.
        hidden: As for `AnswerParser`.
    """

    def __init__(
        self,
        markers: ReasoningFormat,
        state: ReasoningState,
        make_parser: Callable[[], AnswerParser],
        call_openings: Sequence[str],
        hidden: "Pattern | None",
    ) -> None:
        super().__init__(hidden)
        self._markers = markers
        self._make_parser = make_parser
        self._call_openings = call_openings
        self._reader = Reader()
        self._reading = self._answer(state)
        self._parser: AnswerParser | None = None  # It is made when the reasoning is over.

    def _read(self, text: str, is_last: bool) -> None:
        if self._parser is None:
            self._reader.add(text, is_last, self._is_complete)
            next(self._reading, None)
            if self._parser is None:
                return
            text = self._reader.rest()
        self._add_delta(self._parser.feed(text, is_last, self._is_complete))

    def _answer(self, state: ReasoningState) -> Reading[None]:
        reader = self._reader
        if state == "ahead":
            opening = yield from reader.take(literal(self._markers.begin.lstrip()))
            state = "open" if opening else "over"
        if state == "open":
            yield from reader.run(SPACE)
        if state != "over":
            yield from self._until_answer()
        self._parser = self._make_parser()

    def _until_answer(self) -> Reading[None]:
        reader = self._reader
        end = self._markers.end
        found = yield from reader.until(literal(end, *self._call_openings), self._add_reasoning)
        held: list[str] = []
        if found and found.marker != end:
            found = yield from reader.until(literal(end), held.append)
        if found:
            reader.position = found.end
            yield from reader.run(_LINE_BREAKS)
        if not held:
            return
        text = "".join(held)
        answer = yield from reader.peek(_TEXT)
        if answer or not self._add_calls_in(text, is_closed=bool(found)):
            self._add_reasoning(text)

    def _add_calls_in(self, text: str, is_closed: bool) -> bool:
        """Adds the calls in the end of the reasoning, and returns whether it has any that are meant."""
        parsed = self._make_parser().feed(text, True, self._is_complete or is_closed)
        if not parsed.tool_calls:
            return False
        if parsed.content and not self._is_complete:  # The model was cut off, and might have thought better of it.
            return False
        self._add_reasoning(parsed.content)
        parsed.content = ""
        for call in parsed.tool_calls:
            call.place = 0
        self._add_delta(parsed)
        self._reader.rest()
        return True
