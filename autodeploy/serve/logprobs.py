"""Logprobs in OpenAI's two shapes, and the spelling of single tokens that they need."""

import codecs
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from autodeploy.core.outputs import TokenLogprobs

_LOWEST = -9999.0  # JSON has no infinity.


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self._decode(self._lead))
        self._known: dict[int, tuple[str, bytes]] = {}
        added = tokenizer.added_tokens_decoder
        self.special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}

    def token_text(self, token: int) -> tuple[str, bytes]:
        """A token's name and its bytes. Part of a character is named as OpenAI does: bytes:\\xe2\\x82."""
        if token not in self._known:
            data = self._bytes(token)
            try:
                self._known[token] = data.decode(), data
            except UnicodeDecodeError:
                self._known[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
        return self._known[token]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _bytes(self, token: int) -> bytes:
        if token >= len(self._tokenizer):  # A model may have more logits than its tokenizer has tokens.
            return b""
        text = self._decode([*self._lead, token])[self._lead_length :]  # At the start, it might lose its space.
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(match[1])
            if all(letter in _byte_level_alphabet() for letter in piece):
                return bytes(_byte_level_alphabet()[letter] for letter in piece)
        return text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def chat_logprobs(
    vocabulary: Vocabulary, tokens: list[int], steps: list[TokenLogprobs], top: int
) -> list[dict[str, Any]]:
    def entry(token: int, step: TokenLogprobs) -> dict[str, Any]:
        name, data = vocabulary.token_text(token)
        return {"token": name, "logprob": max(step[token].logprob, _LOWEST), "bytes": list(data)}

    return [
        entry(token, step) | {"top_logprobs": [entry(other, step) for other in _likeliest_first(step)[:top]]}
        for token, step in zip(tokens, steps, strict=True)
    ]


def _likeliest_first(step: TokenLogprobs) -> list[int]:
    return sorted(step, key=lambda token: -step[token].logprob)


class CompletionLogprobs:
    """For one answer, whose tokens may come in several parts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._offset = 0
        self._columns = _no_columns()

    def add_prompt(self, text: str, tokens: list[int], steps: list[TokenLogprobs]) -> None:
        """Step i scores the token after position i, so nothing scores the first."""
        self.add(text, tokens, [None, *steps[: len(tokens) - 1]])
        self._offset = len(text)
        self._decoder.reset()

    def add(self, text: str, tokens: list[int], steps: Sequence[TokenLogprobs | None]) -> None:
        self._text += text
        for token, step in zip(tokens, steps, strict=True):
            self._columns["tokens"].append(self._vocabulary.token_text(token)[0])
            self._columns["token_logprobs"].append(max(step[token].logprob, _LOWEST) if step else None)
            self._columns["top_logprobs"].append(self._by_name(step) if step else None)
            self._columns["text_offset"].append(min(self._offset, len(self._text)))
            self._advance_offset(token)

    def take(self) -> dict[str, list[Any]]:
        columns = self._columns
        self._columns = _no_columns()
        return columns

    def _by_name(self, step: TokenLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token in _likeliest_first(step):  # Of two tokens with one name, the likelier counts.
            named.setdefault(self._vocabulary.token_text(token)[0], max(step[token].logprob, _LOWEST))
        return named

    def _advance_offset(self, token: int) -> None:
        """The text may lack a special token, and the space that a tokenizer puts before the first word."""
        data = self._vocabulary.token_text(token)[1]
        if token in self._vocabulary.special:
            self._offset += len(data.decode()) if self._text.startswith(data.decode(), self._offset) else 0
            return
        letters = self._decoder.decode(data)
        is_there = self._offset or self._text.startswith(letters)
        self._offset += len(letters if is_there else letters.removeprefix(" "))


def _no_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
