"""Finds a processor's placeholder tokens, such as <image>, and keeps one that a user has typed as plain text."""

import re
import uuid
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.hf_processor import Processed, with_tokens


def media_tokens(processor: Any) -> list[str]:
    """Returns the tokens that stand for an image or other media, or frame it. The longest come first."""
    if getattr(processor, "image_processor", None) is None:
        return []
    tokenizer = processor.tokenizer
    names = ("image_token", "video_token", "audio_token", "boi_token", "eoi_token")
    found = [getattr(owner, name, None) for owner in (processor, tokenizer) for name in names]
    found += [value for name, value in vars(processor).items() if name.endswith("_token") and "image" in name]
    found += [token for token in tokenizer.get_added_vocab() if re.search("vision_(start|end)", token)]
    return sorted({str(token) for token in found} & tokenizer.get_added_vocab().keys(), key=len, reverse=True)


class PlaceholderEscaper:
    """Hides the placeholders that a user has typed from the template, the processor and the tokenizer.

    It serves one prompt, in three steps:

    1. `escape` replaces each placeholder with a random marker, which the chat template sees.
    2. `to_eos_tokens` replaces each marker with the EOS token, which the processor and the tokenizer see.
    3. `restore` replaces those EOS tokens with ordinary tokens that spell the placeholder.
    """

    def __init__(self, tokenizer: Any, placeholders: list[str]) -> None:
        self._tokenizer = tokenizer
        self._placeholders = placeholders
        self._marker = uuid.uuid4().hex
        self._eos_meanings: list[str | None] = []  # What each EOS token of the text stands for. None is a real one.

    def escape(self, value: Any) -> Any:
        """Returns a copy of a value, with markers in place of the placeholders in all its strings."""
        if not self._placeholders:
            return value
        if isinstance(value, Mapping):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            for number, placeholder in enumerate(self._placeholders):
                value = value.replace(placeholder, f"{self._marker}{number}x")
        return value

    def to_eos_tokens(self, text: str) -> str:
        """Returns the rendered chat with an EOS token in place of each marker."""
        if self._marker not in text:
            return text
        eos = self._tokenizer.eos_token
        pattern = re.compile(rf"{self._marker}(\d+)x|{re.escape(eos)}")
        self._eos_meanings = [self._placeholders[int(number)] if number else None for number in pattern.findall(text)]
        return pattern.sub(lambda _: eos, text)

    def keep_only(self, end_of_text: str) -> None:
        """Forgets the EOS tokens that were lost when the text was truncated to this end."""
        if self._eos_meanings:
            num_lost = len(self._eos_meanings) - end_of_text.count(self._tokenizer.eos_token)
            del self._eos_meanings[:num_lost]

    def restore(self, processed: Processed) -> Processed:
        """Returns the tokenized prompt with each typed placeholder spelled out."""
        if not self._eos_meanings:
            return processed
        token_ids = processed.token_ids
        eos_id = self._tokenizer.eos_token_id
        eos_positions = [position for position, token in enumerate(token_ids) if token == eos_id]
        if len(eos_positions) != len(self._eos_meanings):
            typed = next(filter(None, self._eos_meanings))
            raise InvalidRequestError(f"This tokenizer cannot take {typed} as text. Remove it.")
        replacements = [[token] for token in token_ids]
        for position, placeholder in zip(eos_positions, self._eos_meanings, strict=True):
            if placeholder:  # In two pieces, the tokenizer does not recognize it.
                replacements[position] = self._encode(placeholder[:1]) + self._encode(placeholder[1:])
        return with_tokens(processed, replacements)

    def _encode(self, text: str) -> list[int]:
        """Tokenizes a text as it would be after a line break, since some tokenizers put a space at the start."""
        line_break = self._tokenizer.encode("\n", add_special_tokens=False)
        token_ids = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        if token_ids[: len(line_break)] == line_break:
            return token_ids[len(line_break) :]
        return token_ids
