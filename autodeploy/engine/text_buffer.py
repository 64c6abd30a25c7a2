"""The text of one answer on its way to the caller, and the search for stop strings in it."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from autodeploy.config.guided_decoding import PROMPT_END_TOKENS
from autodeploy.engine.detokenizer import Detokenizer
from autodeploy.engine.reasoning import ReasoningTracker
from autodeploy.engine.request import Request
from autodeploy.engine.stop_strings import StopStrings


class _StopMatch(NamedTuple):
    """Where a stop string lies in the unsent text. Of several matches, the one that ends first sorts first."""

    end: int
    start: int
    first_token: int  # Among the unsent tokens.
    end_token: int  # The first one after it.
    stop_string: str


class TextBuffer:
    """Holds the tokens and the text that were not sent yet, and holds back what may become a stop string.

    A stop string is matched as text, across the borders of tokens. It is also matched as tokens, because special
    tokens may have no text. With `reasoning_markers`, it is matched only in the answer. But one that holds a special
    token or the closing marker is meant to end the turn or the reasoning, so it is matched everywhere.

    Args:
        request: Has the decoder and the stop strings.
        token_ids: The sequence's own list of tokens, which goes on growing.
    """

    def __init__(self, request: Request, token_ids: list[int]) -> None:
        self._request = request
        self._token_ids = token_ids
        decoder = request.decoder
        if decoder and request.grammar:  # The fixed strings of a structural tag are text that the caller has asked for.
            decoder = replace(decoder, skipped=decoder.skipped - request.grammar.tag_tokens)
        self._detokenizer = Detokenizer(decoder, request.prompt) if decoder else None
        self._text = ""
        self._token_starts: list[int] = []  # Where the text of each unsent token starts in `_text`.
        # With `ignore_eos`, special tokens end nothing.
        self._matches_tokens = bool(request.decoder and request.decoder.skipped) and not request.params.ignore_eos
        self._first_unsearched = -1  # Among the unsent tokens.
        self._answer_start = 0  # In `_text`. Before the answer has begun, it is the end of the text.
        self._reasoning: ReasoningTracker | None = None  # It is dropped when the answer begins.
        self._closing_marker: str | None = None
        markers = request.params.reasoning_markers
        if markers and request.stop_words and request.decoder:
            self._reasoning = ReasoningTracker(markers, request.decoder.decode(request.prompt[-PROMPT_END_TOKENS:]))
            self._closing_marker = markers[1]

    def append(self, token: int) -> None:
        self._token_starts.append(len(self._text))
        if self._detokenizer:
            self._text += self._detokenizer.add(token)
        if self._reasoning:
            self._find_answer_start(self._reasoning, token)

    def _find_answer_start(self, reasoning: ReasoningTracker, token: int) -> None:
        """Gives the tracker the token that was just appended, and notes where the answer starts."""
        decoder = self._request.decoder
        starts = self._token_starts
        piece = self._text[starts[-1] :]
        if decoder and token in decoder.skipped:  # A marker may be a special token.
            piece = decoder.decode([token])
        answer = reasoning.read(piece)
        self._answer_start = max(starts[-1], len(self._text) - len(answer))
        if answer:
            self._reasoning = None
        elif reasoning.has_reasoning is False:  # All of the text is the answer, and none of it was sent or searched.
            self._reasoning = None
            self._answer_start = 0
            min_tokens = self._request.params.min_tokens or 0
            if len(starts) > min_tokens:
                self._first_unsearched = min_tokens

    def append_without_text(self) -> None:
        """Appends a token of which the caller gets only the id."""
        self._token_starts.append(len(self._text))

    def flush_detokenizer(self) -> None:
        """Adds the bytes of an incomplete character, at the end of the answer."""
        if self._detokenizer:
            self._text += self._detokenizer.flush()

    def cut_at_stop_string(self, stops: StopStrings) -> str | None:
        """If the last token has completed a stop string, ends the text there and returns that string."""
        matches = self._find_stop_strings(stops)
        self._first_unsearched = -1
        if not matches:
            return None
        match = min(matches)
        if self._request.params.include_stop_str_in_output:
            self._text = self._text[: match.end]
            del self._token_starts[match.end_token :]
        else:
            self._text = self._text[: match.start]
            del self._token_starts[match.first_token :]
        return match.stop_string

    def take(self, is_finished: bool) -> tuple[str, int]:
        """Removes what the caller may see now, and returns its text and its number of tokens."""
        text = self._text
        starts = self._token_starts
        stops = self._request.stop_words
        if is_finished or not stops:
            self._text = ""
            self._token_starts = []
            return text, len(starts)
        if self._reasoning and self._reasoning.has_reasoning is None:  # It may yet be an answer with a stop string.
            return "", 0
        num_characters, num_tokens = self._count_settled(stops)
        self._text = text[num_characters:]
        self._answer_start = max(0, self._answer_start - num_characters)
        self._token_starts = [start - num_characters for start in starts[num_tokens:]]
        return text[:num_characters], num_tokens

    def _find_stop_strings(self, stops: StopStrings) -> list[_StopMatch]:
        text = self._text
        starts = self._token_starts
        candidates = stops.ending_after(text, starts[self._first_unsearched])
        if self._matches_tokens:
            candidates.update(stops.ending_with_token(self._token_ids[-1]))
        matches = []
        for stop_string in candidates:
            lowest = self._answer_start
            if stop_string in stops.tokens or (self._closing_marker and self._closing_marker in stop_string):
                lowest = 0
            elif self._reasoning:
                continue
            # An earlier match would have been found at an earlier token.
            start = text.find(stop_string, max(lowest, starts[self._first_unsearched] - len(stop_string) + 1))
            if start >= 0:
                end = start + len(stop_string)
                first_token = bisect_left(starts, start)
                matches.append(_StopMatch(end, start, first_token, bisect_left(starts, end), stop_string))
            elif self._matches_tokens and stop_string in stops.tokens:
                stop_tokens = stops.tokens[stop_string]
                count = len(stop_tokens)
                if count <= len(starts) and self._token_ids[-count:] == stop_tokens:
                    matches.append(_StopMatch(len(text), starts[-count], -count, len(starts), stop_string))
        return matches

    def _count_settled(self, stops: StopStrings) -> tuple[int, int]:
        """Returns how many unsent characters and tokens can no longer turn out to be part of a stop string."""
        text = self._text
        starts = self._token_starts
        num_characters = len(text) - stops.partial_text_match(text)
        num_tokens = len(starts)
        if self._matches_tokens and stops.tokens and starts:
            num_tokens -= stops.partial_token_match(self._token_ids[-len(starts) :])
        if num_tokens < len(starts):
            num_characters = min(num_characters, starts[num_tokens])
        return num_characters, min(num_tokens, bisect_left(starts, num_characters))
