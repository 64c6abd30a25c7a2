"""Calls a transformers processor on a text and its images, and keeps its tensors in step with the tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import InvalidRequestError, describe, suggestion

_RESERVED_OPTIONS = {
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
    "do_rescale",
}  # Pixels are scaled once.
_TEXT_OUTPUTS = {"input_ids", "attention_mask", "labels"}


@dataclass
class Processed:
    token_ids: list[int]
    data: dict[str, Tensor] = field(default_factory=dict)  # The processor's other tensors. Empty with no image.


def image_options(processor: Any) -> set[str]:
    """The options that a request may give to the image processor."""
    return (
        set(getattr(getattr(processor.image_processor, "valid_kwargs", None), "__annotations__", ()))
        - _RESERVED_OPTIONS
    )


def _numbers(value: Any) -> list[float]:
    items = vars(value) if is_dataclass(value) else value
    if isinstance(items, Mapping | list | tuple):
        return [n for item in (items.values() if isinstance(items, Mapping) else items) for n in _numbers(item)]
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []


def process(processor: Any, text: str, images: list[Any], add_special_tokens: bool, options: Any) -> Processed:
    if not isinstance(options, Mapping):
        raise InvalidRequestError("'mm_processor_kwargs' must be a dict.")
    for name in options.keys() - (known := image_options(processor)):
        raise InvalidRequestError(f"The image processor takes no option {name!r}.{suggestion(str(name), known)}")
    for name, value in options.items():  # Sizes and counts of crops decide how much memory the processor takes.
        own = next(
            filter(None, (_numbers(getattr(processor.image_processor, key, None)) for key in (name, "size"))), []
        )
        if (
            own
            and re.search("size|pixels|patches|tiles|crops", name)
            and max(_numbers(value), default=0) > 2 * max(own)
        ):
            raise InvalidRequestError(f"The option {name!r} may be at most {2 * max(own):,}, twice the model's own.")
    placeholder = str(getattr(processor, "image_token", None) or "")
    count = text.count(placeholder) if placeholder else len(images)
    miscounted = InvalidRequestError(
        f"The prompt has {count} of the placeholder {placeholder}, and {len(images)} images. Write one for each image"
        " in 'prompt', or send 'messages' with image parts to a chat template that shows them."
    )
    if count not in (0, len(images)):  # With none in the text, some processors add their own.
        raise miscounted
    if not images:
        return Processed(processor.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
    try:
        output = processor(
            text=[text], images=[images], add_special_tokens=add_special_tokens, return_tensors="pt", **options
        )
    except Exception as error:
        raise (
            InvalidRequestError(f"The processor rejects these images ({describe(error)}).") if count else miscounted
        ) from error
    token_ids = output["input_ids"][0].tolist()
    if not count and processor.tokenizer.convert_tokens_to_ids(placeholder) not in token_ids:
        raise miscounted
    return Processed(
        token_ids, {name: x for name, x in output.items() if isinstance(x, Tensor) and name not in _TEXT_OUTPUTS}
    )


def is_per_token(name: str, tensor: Tensor, num_tokens: int) -> bool:
    """Such as the token types. The name rules out an image that happens to have as many patches."""
    return tensor.shape[:2] == (1, num_tokens) and (tensor.ndim == 2 or not name.startswith(("pixel", "image")))


def with_tokens(processed: Processed, replacements: list[list[int]]) -> Processed:
    """Each token gives way to any number of others, which take over its entries in the tensors."""
    counts = torch.tensor([len(tokens) for tokens in replacements])
    data = {
        name: tensor.repeat_interleave(counts, dim=1) if is_per_token(name, tensor, len(counts)) else tensor
        for name, tensor in processed.data.items()
    }
    return Processed([token for tokens in replacements for token in tokens], data)
