"""Allocates large tensors on the host."""

import math

import torch
from torch import Tensor

from autodeploy.utils.pages import zeroed_pages

_HUGE_PAGE = 2 << 20


def empty_bytes(*shape: int) -> Tensor:
    """Returns an uninitialized int8 tensor.

    A large one has a mapping of its own. Its huge pages fill faster, and unlike the heap's they return to the system
    as soon as it is freed.
    """
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=torch.int8)
    return torch.frombuffer(zeroed_pages(size), dtype=torch.int8).view(shape)
