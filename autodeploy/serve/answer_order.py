"""Puts what is new in an answer in order, for the APIs whose replies are a list of reasoning, texts and calls."""

from collections.abc import Iterator
from dataclasses import dataclass

from autodeploy.serve.parsing import ToolCallDelta
from autodeploy.serve.routes.chat import ChatDelta


@dataclass(slots=True)
class Reasoning:
    """A piece of the reasoning."""

    text: str


def in_written_order(delta: ChatDelta) -> Iterator[str | Reasoning | ToolCallDelta]:
    """Yields the content, reasoning and tool calls of one step, as the model wrote them. No text is empty."""
    calls = list(delta.tool_calls)
    while calls and not calls[0].id:  # The rest of the open call was written before any text of this step.
        yield calls.pop(0)
    if delta.reasoning:
        yield Reasoning(delta.reasoning)
    written = 0
    for call in calls:
        if call.place > written:
            yield delta.content[written : call.place]
            written = call.place
        yield call
    if delta.content[written:]:
        yield delta.content[written:]
