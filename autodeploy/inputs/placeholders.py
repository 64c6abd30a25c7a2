"""A processor's placeholder tokens, such as <image>, and how one that a user typed stays plain text."""

import re
import uuid
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import InvalidRequestError


def media_tokens(processor: Any) -> list[str]:
    """The tokens that stand for an image or other media, or frame it. The longest come first."""
    if getattr(processor, "image_processor", None) is None:
        return []
    tokenizer = processor.tokenizer
    names = ("image_token", "video_token", "audio_token", "boi_token", "eoi_token")
    found = [getattr(owner, name, None) for owner in (processor, tokenizer) for name in names]
    found += [value for name, value in vars(processor).items() if name.endswith("_token") and "image" in name]
    found += [token for token in tokenizer.get_added_vocab() if re.search("vision_(start|end)", token)]
    return sorted({str(token) for token in found} & tokenizer.get_added_vocab().keys(), key=len, reverse=True)


class PlaceholderEscaper:
    """Carries typed placeholders past the template, the processor and the tokenizer, none of which may see them.

    The template sees a random word in place of each, and the other two see an end token.
    """

    def __init__(self, tokenizer: Any, tokens: list[str]) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokens
        self.word = uuid.uuid4().hex
        self.ends: list[str | None] = []  # What each end token of the text stands for. None is a real one.

    def hidden(self, value: Any) -> Any:
        """A copy, with words in place of the placeholders in all its strings."""
        if not self.tokens:
            return value
        if isinstance(value, Mapping):
            return {key: self.hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(item) for item in value]
        for number, token in enumerate(self.tokens if isinstance(value, str) else ()):
            value = value.replace(token, f"{self.word}{number}x")
        return value

    def with_ends(self, text: str) -> str:
        if self.word not in text:
            return text
        pattern = re.compile(rf"{self.word}(\d+)x|{re.escape(self.tokenizer.eos_token)}")
        self.ends = [self.tokens[int(number)] if number else None for number in pattern.findall(text)]
        return pattern.sub(lambda _: self.tokenizer.eos_token, text)

    def spellings(self, token_ids: list[int]) -> list[list[int]]:
        """For each token, those that take its place."""
        result = [[token] for token in token_ids]
        places = [at for at, token in enumerate(token_ids) if token == self.tokenizer.eos_token_id]
        if len(places) != len(self.ends):
            raise InvalidRequestError(f"This tokenizer cannot take {next(filter(None, self.ends))} as text. Remove it.")
        for at, typed in zip(places, self.ends, strict=True):
            if typed:
                result[at] = self._encode(typed[:1]) + self._encode(typed[1:])
        return result

    def _encode(self, text: str) -> list[int]:
        """After a line break, because some tokenizers put a space at the start of a text."""
        lead, whole = (self.tokenizer.encode(part, add_special_tokens=False) for part in ("\n", "\n" + text))
        return whole[len(lead) :] if whole[: len(lead)] == lead else whole
