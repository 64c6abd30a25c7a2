"""Allocates large tensors on the host."""

import numpy
import torch
from torch import Tensor


def empty_bytes(*shape: int) -> Tensor:
    """Returns an uninitialized int8 tensor. Unlike PyTorch, NumPy asks for huge pages, which fill faster."""
    return torch.from_numpy(numpy.empty(shape, numpy.int8))
