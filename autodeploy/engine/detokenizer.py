"""Turns tokens into text as they come."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from autodeploy.config.sampling_params import SamplingParams

_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 32  # Bytes that are still no character after so many tokens never will be.
# The decoders of `tokenizers` under which a token has the same text after any whole character: GPT-2's, and those of
# SentencePiece models.
_CONTEXT_FREE = (
    ["ByteLevel"],
    ["Metaspace"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)


@dataclass(frozen=True)
class Decoder:
    """What detokenization needs of a tokenizer."""

    decode: Callable[..., str]
    skipped: frozenset[int]  # Special tokens that give no text.
    is_fast: bool
    texts: dict[int, str] | None = None  # The text of each token met so far, if the context cannot change it.

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        """Wraps a tokenizer of transformers. All requests share the result, through `for_request`."""
        added_special_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
        special_ids = frozenset([*tokenizer.all_special_ids, *added_special_ids])
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if not backend:
            return cls(partial(tokenizer.decode, clean_up_tokenization_spaces=False), special_ids, is_fast=False)
        decode = partial(backend.decode, skip_special_tokens=False)  # Several times faster than its wrapper.
        return cls(decode, special_ids, is_fast=True, texts={} if _is_context_free(backend.decoder) else None)

    def for_request(self, params: SamplingParams) -> Self:
        """Returns a decoder with a request's options for special tokens."""
        decode = self.decode
        if not self.is_fast:
            decode = partial(decode, spaces_between_special_tokens=params.spaces_between_special_tokens)
        skipped = self.skipped if params.skip_special_tokens else frozenset()
        return replace(self, decode=decode, skipped=skipped)


def _is_context_free(decoder: Any) -> bool:
    try:
        settings = json.loads(decoder.__getstate__())
    except Exception:  # There is none, or it is written in Python.
        return False
    stages = settings.get("decoders", [settings])
    return [stage["type"] for stage in stages] in _CONTEXT_FREE and not any(stage.get("stop") for stage in stages)


class Detokenizer:
    """Decodes one answer incrementally.

    A token's text depends on its neighbours, so each is decoded in a short window of whole characters.
    """

    def __init__(self, decoder: Decoder, prompt: list[int]) -> None:
        self._decoder = decoder
        # The end of the prompt decides whether the answer starts with a space.
        self._window = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in decoder.skipped]
        while "\ufffd" in decoder.decode(self._window):
            del self._window[0]
        self._num_context = len(self._window)
        self._num_given: int | None = None  # Characters of the window's text. None means those of its context.
        self._is_after_character = False  # Whether the last token has given text, and none is held back.

    def add(self, token: int) -> str:
        """Returns the text that this token completes."""
        decoder = self._decoder
        if token in decoder.skipped:
            return ""
        texts = decoder.texts if self._is_after_character else None
        if texts:
            new = texts.get(token)
            if new:
                self._window = [token]
                self._num_context = 1
                return new
        num_given = self._count_given()
        self._window.append(token)
        text = decoder.decode(self._window)
        if text.endswith("\ufffd") and len(self._window) < _MAX_HELD_TOKENS:  # A character is incomplete.
            new = text.rstrip("\ufffd")[num_given:]
            self._num_given = num_given + len(new)
            self._is_after_character = False
            return new
        new = text[num_given:]
        del self._window[: self._num_context]
        self._num_context = len(self._window)
        self._num_given = None
        self._is_after_character = bool(new) and "\ufffd" not in text
        if texts is not None and self._is_after_character:
            texts[token] = new
        return new

    def _count_given(self) -> int:
        """Returns how many characters of the window's text belong to the prompt, or were returned already."""
        if self._num_given is None:
            return len(self._decoder.decode(self._window))
        return self._num_given

    def flush(self) -> str:
        """Returns what was held back as part of a character."""
        return self._decoder.decode(self._window)[self._count_given() :]
