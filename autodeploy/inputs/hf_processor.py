"""Calls a transformers processor on a text and its images, and keeps its tensors in step with the tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from autodeploy.errors import InvalidRequestError, describe
from autodeploy.inputs.processor_options import check_options
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

_TEXT_OUTPUTS = {"input_ids", "attention_mask", "labels"}


@dataclass
class Processed:
    """A tokenized prompt, with the tensors of its images."""

    token_ids: list[int]
    data: dict[str, Tensor] = field(default_factory=dict)  # The processor's other tensors. Empty with no image.


def process(processor: Any, text: str, images: list[Any], add_special_tokens: bool, options: Any) -> Processed:
    """Tokenizes a text and preprocesses its images.

    Args:
        processor: The model's transformers processor.
        text: The prompt, with a placeholder for each image. With none at all, some processors add their own.
        images: PIL images, in order.
        add_special_tokens: For the tokenizer.
        options: The request's `mm_processor_kwargs`.

    Raises:
        InvalidRequestError: If an option or an image is rejected, or the placeholders do not match the images.
    """
    check_options(processor, options)
    placeholder = str(getattr(processor, "image_token", None) or "")
    num_placeholders = text.count(placeholder) if placeholder else len(images)
    mismatch = InvalidRequestError(
        f"The prompt has {num_placeholders} of the placeholder {placeholder}, and {len(images)} images. Write one for"
        " each image in 'prompt', or send 'messages' with image parts to a chat template that shows them."
    )
    if num_placeholders not in (0, len(images)):
        raise mismatch
    if not images:
        return Processed(processor.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
    try:
        output = processor(
            text=[text], images=[images], add_special_tokens=add_special_tokens, return_tensors="pt", **options
        )
    except Exception as error:
        if num_placeholders == 0:
            raise mismatch from error
        raise InvalidRequestError(f"The processor rejects these images ({describe(error)}).") from error
    token_ids = output["input_ids"][0].tolist()
    if num_placeholders == 0 and processor.tokenizer.convert_tokens_to_ids(placeholder) not in token_ids:
        raise mismatch
    data = {name: value for name, value in output.items() if torch.is_tensor(value) and name not in _TEXT_OUTPUTS}
    return Processed(token_ids, data)


def is_per_token(name: str, tensor: Tensor, num_tokens: int) -> bool:
    """Whether one of a processor's tensors has an entry for each token, as the token types do.

    The name rules out an image that happens to have as many patches as the prompt has tokens.
    """
    return tensor.shape[:2] == (1, num_tokens) and (tensor.ndim == 2 or not name.startswith(("pixel", "image")))


def with_tokens(processed: Processed, replacements: list[list[int]]) -> Processed:
    """Replaces each token of a prompt with any number of others.

    Args:
        processed: The prompt.
        replacements: For each of its tokens, those that take its place.

    Returns:
        The new prompt. In per-token tensors, each new token has the entry of the one that it replaces.
    """
    counts = torch.tensor([len(tokens) for tokens in replacements])
    data = {}
    for name, tensor in processed.data.items():
        if is_per_token(name, tensor, len(counts)):
            tensor = tensor.repeat_interleave(counts, dim=1)
        data[name] = tensor
    return Processed([token for tokens in replacements for token in tokens], data)
