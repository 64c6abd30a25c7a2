"""Turns tokens into text as they come."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from autodeploy.sampling_params import SamplingParams

_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 32  # Bytes that are still no character after so many tokens never will be.


@dataclass(frozen=True)
class Decoder:
    decode: Callable[..., str]
    skipped: frozenset[int]
    is_fast: bool

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        special = {
            *tokenizer.all_special_ids,
            *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special),
        }
        if backend := getattr(tokenizer, "backend_tokenizer", None):  # Several times faster than its wrapper.
            return cls(partial(backend.decode, skip_special_tokens=False), frozenset(special), True)
        return cls(partial(tokenizer.decode, clean_up_tokenization_spaces=False), frozenset(special), False)

    def for_request(self, params: SamplingParams) -> Self:
        decode = self.decode
        if not self.is_fast:
            decode = partial(decode, spaces_between_special_tokens=params.spaces_between_special_tokens)
        return replace(self, decode=decode, skipped=self.skipped if params.skip_special_tokens else frozenset())


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a short window of whole characters."""

    def __init__(self, decoder: Decoder, prompt: list[int]) -> None:
        self._decoder = decoder
        # The end of the prompt decides whether the answer starts with a space.
        self._window = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in decoder.skipped]
        while "\ufffd" in decoder.decode(self._window):
            del self._window[0]
        self._num_context = len(self._window)
        self._num_given = len(decoder.decode(self._window))  # Characters of the window's text.

    def add(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._decoder.skipped:
            return ""
        self._window.append(token)
        text = self._decoder.decode(self._window)
        if text.endswith("\ufffd") and len(self._window) < _MAX_HELD_TOKENS:
            new = text.rstrip("\ufffd")[self._num_given :]
            self._num_given += len(new)
            return new
        new = text[self._num_given :]
        del self._window[: self._num_context]
        self._num_context, self._num_given = len(self._window), len(self._decoder.decode(self._window))
        return new

    def flush(self) -> str:
        """What was held back as part of a character."""
        return self._decoder.decode(self._window)[self._num_given :]
