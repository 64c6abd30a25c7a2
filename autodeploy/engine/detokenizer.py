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
    decode: Callable[..., str]
    skipped: frozenset[int]
    is_fast: bool
    texts: dict[int, str] | None = None  # Of the tokens met so far, where the context cannot change them.

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        special = {
            *tokenizer.all_special_ids,
            *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special),
        }
        if backend := getattr(tokenizer, "backend_tokenizer", None):  # Several times faster than its wrapper.
            decode = partial(backend.decode, skip_special_tokens=False)
            return cls(decode, frozenset(special), True, {} if _is_context_free(backend.decoder) else None)
        return cls(partial(tokenizer.decode, clean_up_tokenization_spaces=False), frozenset(special), False)

    def for_request(self, params: SamplingParams) -> Self:
        decode = self.decode
        if not self.is_fast:
            decode = partial(decode, spaces_between_special_tokens=params.spaces_between_special_tokens)
        return replace(self, decode=decode, skipped=self.skipped if params.skip_special_tokens else frozenset())


def _is_context_free(decoder: Any) -> bool:
    try:
        settings = json.loads(decoder.__getstate__())
    except Exception:  # There is none, or it is written in Python.
        return False
    stages = settings.get("decoders", [settings])
    return [stage["type"] for stage in stages] in _CONTEXT_FREE and not any(stage.get("stop") for stage in stages)


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a short window of whole characters."""

    def __init__(self, decoder: Decoder, prompt: list[int]) -> None:
        self._decoder = decoder
        # The end of the prompt decides whether the answer starts with a space.
        self._window = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in decoder.skipped]
        while "\ufffd" in decoder.decode(self._window):
            del self._window[0]
        self._num_context = len(self._window)
        self._num_given: int | None = None  # Characters of the window's text. None is all that its context has.
        self._is_after_character = False  # Whether the last token has given text, and none is held back.

    def add(self, token: int) -> str:
        """The text that this token completes."""
        decoder = self._decoder
        if token in decoder.skipped:
            return ""
        texts = decoder.texts if self._is_after_character else None
        if texts and (new := texts.get(token)):
            self._window = [token]
            self._num_context = 1
            return new
        num_given = self._count_given()
        self._window.append(token)
        text = decoder.decode(self._window)
        if text.endswith("\ufffd") and len(self._window) < _MAX_HELD_TOKENS:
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
        return len(self._decoder.decode(self._window)) if self._num_given is None else self._num_given

    def flush(self) -> str:
        """What was held back as part of a character."""
        return self._decoder.decode(self._window)[self._count_given() :]
