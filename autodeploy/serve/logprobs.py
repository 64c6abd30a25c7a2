"""Formats logprobs in OpenAI's two shapes, one for chat and one for completions."""

import codecs
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from autodeploy import RequestOutput
from autodeploy.core.outputs import TokenLogprobs

_LOWEST = -9999.0  # JSON has no infinity.


class Vocabulary:
    """Gives the text and the bytes of single tokens, and remembers them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A token is decoded after this prefix, because at the start of a text it might lose its space.
        self._prefix = tokenizer.encode("a", add_special_tokens=False)
        self._prefix_length = len(self._decode(self._prefix))
        self._known: dict[int, tuple[str, bytes]] = {}
        self.special = set(tokenizer.all_special_ids)
        self.special.update(token for token, added in tokenizer.added_tokens_decoder.items() if added.special)

    def token_text(self, token: int) -> tuple[str, bytes]:
        """Returns a token's name and its bytes. Part of a character is named as OpenAI does: bytes:\\xe2\\x82."""
        if token not in self._known:
            data = self._bytes(token)
            try:
                name = data.decode()
            except UnicodeDecodeError:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            self._known[token] = (name, data)
        return self._known[token]

    def token_name(self, token: int, as_id: bool) -> str:
        """Returns a token's name. With `as_id` it is vLLM's token_id:123, which no two tokens share."""
        return f"token_id:{token}" if as_id else self.token_text(token)[0]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _bytes(self, token: int) -> bytes:
        if token >= len(self._tokenizer):  # A model may have more logits than its tokenizer has tokens.
            return b""
        text = self._decode([*self._prefix, token])[self._prefix_length :]
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            byte_fallback = re.fullmatch("<0x([0-9A-F]{2})>", piece)
            if byte_fallback:
                return bytes.fromhex(byte_fallback[1])
            alphabet = _byte_level_alphabet()
            if all(letter in alphabet for letter in piece):
                return bytes(alphabet[letter] for letter in piece)
        return text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def chat_logprobs(
    vocabulary: Vocabulary, tokens: list[int], steps: list[TokenLogprobs], top: int, as_ids: bool = False
) -> list[dict[str, Any]]:
    """Returns a chat's entry for each token, with the `top` likeliest tokens of its step."""

    def entry(token: int, step: TokenLogprobs) -> dict[str, Any]:
        name = vocabulary.token_name(token, as_ids)
        _, data = vocabulary.token_text(token)
        return {"token": name, "logprob": max(step[token].logprob, _LOWEST), "bytes": list(data)}

    return [
        entry(token, step) | {"top_logprobs": [entry(other, step) for other in _likeliest_first(step)[:top]]}
        for token, step in zip(tokens, steps, strict=True)
    ]


def prompt_logprobs(vocabulary: Vocabulary, result: RequestOutput, top: int) -> list[dict[str, Any] | None]:
    """Returns vLLM's `prompt_logprobs`: for each prompt token but the first, itself and the `top` likeliest, by id."""

    def entry(token: int, step: TokenLogprobs) -> dict[str, Any]:
        name, _ = vocabulary.token_text(token)
        return {"logprob": max(step[token].logprob, _LOWEST), "rank": step[token].rank, "decoded_token": name}

    steps = prompt_steps(result, top)
    return [{str(token): entry(token, step) for token in step} if step else None for step in steps]


def prompt_steps(result: RequestOutput, top: int) -> list[TokenLogprobs | None]:
    """Returns the logprobs that score each token of the prompt: its own, and those of the `top` likeliest.

    The engine's entry i scores the token after position i, as in TensorRT-LLM. So nothing scores the first token.
    """
    steps = zip(result.prompt_token_ids[1:], result.outputs[0].prompt_logprobs, strict=False)
    return [None, *({other: step[other] for other in (token, *_likeliest_first(step)[:top])} for token, step in steps)]


def _likeliest_first(step: TokenLogprobs) -> list[int]:
    return sorted(step, key=lambda token: -step[token].logprob)


class CompletionLogprobs:
    """Builds the `logprobs` object of one completion, whose tokens may come in several parts."""

    def __init__(self, vocabulary: Vocabulary, as_ids: bool = False) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._offset = 0
        self._columns = _no_columns()

    def after_prompt(self, text: str) -> None:
        """Moves the offsets past an echoed prompt. Call it before `add`."""
        self._text = text
        self._offset = len(text)

    def add(self, text: str, tokens: list[int], steps: Sequence[TokenLogprobs | None]) -> None:
        """Adds tokens, with their text and the logprobs of the step that gave each."""
        self._text += text
        for token, step in zip(tokens, steps, strict=True):
            logprob = None
            top_logprobs = None
            if step:
                logprob = max(step[token].logprob, _LOWEST)
                top_logprobs = self._by_name(step)
            self._columns["tokens"].append(self._vocabulary.token_name(token, self._as_ids))
            self._columns["token_logprobs"].append(logprob)
            self._columns["top_logprobs"].append(top_logprobs)
            self._columns["text_offset"].append(min(self._offset, len(self._text)))
            self._advance_offset(token)

    def take(self) -> dict[str, list[Any]]:
        """Returns what was added since the last call."""
        columns = self._columns
        self._columns = _no_columns()
        return columns

    def _by_name(self, step: TokenLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token in _likeliest_first(step):  # Of two tokens with one name, the likelier counts.
            named.setdefault(self._vocabulary.token_name(token, self._as_ids), max(step[token].logprob, _LOWEST))
        return named

    def _advance_offset(self, token: int) -> None:
        """Moves the offset past a token.

        The text may lack a special token, and the space that a tokenizer puts before the first word.
        """
        data = self._vocabulary.token_text(token)[1]
        if token in self._vocabulary.special:
            name = data.decode()
            if self._text.startswith(name, self._offset):
                self._offset += len(name)
            return
        characters = self._decoder.decode(data)
        if self._offset == 0 and not self._text.startswith(characters):
            characters = characters.removeprefix(" ")
        self._offset += len(characters)


def _no_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
