"""Random weights in place of a checkpoint, for `skip_loading_weights`."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Drawing billions of numbers would take minutes, so a large weight repeats a pattern of this prime length.
_PATTERN_LENGTH = 262_139


def random_weights(model: nn.Module, dtype: torch.dtype) -> Callable[[str], Tensor]:
    """Returns a function that makes up each entry of the model's state dict, given its name.

    A weight is the same each time that it is read, and keeps activations near unit size.
    """
    expected = model.state_dict(keep_vars=True)
    seeds = {id(tensor): zlib.crc32(name.encode()) for name, tensor in expected.items()}  # Tied weights share one.

    def read(name: str) -> Tensor:
        like = expected[name]
        if not isinstance(like, nn.Parameter):
            return like
        count = like.numel()
        generator = torch.Generator().manual_seed(seeds[id(like)])
        bound = like.shape[-1] ** -0.5 if like.ndim > 1 else 0.1
        pattern = torch.empty(min(count, _PATTERN_LENGTH)).uniform_(-bound, bound, generator=generator)
        if like.ndim <= 1 and name.endswith("weight"):  # The scale of a norm.
            pattern += 1
        repeats = math.ceil(count / _PATTERN_LENGTH)
        return pattern.to(dtype).repeat(repeats)[:count].view(like.shape)

    return read
