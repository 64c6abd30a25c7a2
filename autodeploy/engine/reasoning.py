"""Finds where a completion's reasoning is over and its answer begins, which is where stop strings start to count."""

from autodeploy.config.guided_decoding import reasoning_state


class ReasoningTracker:
    """Reads a completion piece by piece, up to the start of its answer. It keeps no more text than a marker is long.

    The answer starts after the closing marker and the newlines behind it. If the completion does not open with
    reasoning, all of it is the answer.

    Args:
        markers: `SamplingParams.reasoning_markers`.
        prompt_end: The text of the prompt's last tokens, which may have opened or closed the reasoning.

    Attributes:
        has_reasoning: Whether the completion has reasoning, or None while that is not known.
    """

    def __init__(self, markers: tuple[str, str], prompt_end: str) -> None:
        self._begin = markers[0]
        self._end = markers[1]
        state = reasoning_state(prompt_end, self._begin, self._end)
        self.has_reasoning = {"ahead": None, "open": True, "over": False}[state]
        self._is_closed = False
        self._held = ""  # What may be the start of a marker.

    def read(self, piece: str) -> str:
        """Takes the next piece. If the answer starts in it after reasoning, returns that start, and otherwise ""."""
        text = self._held + piece
        self._held = ""
        if self.has_reasoning is None:
            text = self._read_opening(text.lstrip())
        if not self.has_reasoning:
            return ""
        if not self._is_closed:
            text = self._read_reasoning(text)
        return text.lstrip("\n")

    def _read_opening(self, text: str) -> str:
        """Decides, if it can, whether the completion opens with the first marker. Returns the text after that."""
        if text.startswith(self._begin):
            self.has_reasoning = True
        elif self._begin.startswith(text):
            self._held = text
        else:
            self.has_reasoning = False
        return text[len(self._begin) :]

    def _read_reasoning(self, text: str) -> str:
        """Looks for the closing marker, and returns the text after it."""
        _, marker, rest = text.partition(self._end)
        if marker:
            self._is_closed = True
        else:
            self._held = text[-len(self._end) :]
        return rest
