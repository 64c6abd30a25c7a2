"""Finds a processor's placeholder tokens, such as <image>."""

import re
from typing import Any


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
