"""Allocates large tensors on the host."""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy
import torch
from torch import Tensor

from autodeploy.utils.pages import zeroed_pages

_HUGE_PAGE = 2 << 20
_MAX_REUSED_BYTES = 128 << 20
# The memory of the tensors that were freed last. Each layer of a model needs the same sizes, and the system takes
# longer to supply a page than we take to fill it.
_freed: deque[mmap.mmap] = deque(maxlen=4)


def empty_bytes(*shape: int) -> Tensor:
    """Returns an uninitialized int8 tensor. A large one has a mapping of its own, which leaves no hole in the heap."""
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=torch.int8)
    if size > _MAX_REUSED_BYTES:  # Start-up has its peak of memory here.
        release_freed()
    reused = _take_freed(size)
    mapping = reused or zeroed_pages(size)
    array = numpy.frombuffer(mapping, numpy.int8)
    if size <= _MAX_REUSED_BYTES:
        weakref.finalize(array, _freed.append, mapping)
    tensor = torch.from_numpy(array).view(shape)
    if not reused:
        tensor.zero_()  # All threads fault in its pages. Work in small chunks would leave each huge page to one.
    return tensor


def _take_freed(size: int) -> mmap.mmap | None:
    for mapping in _freed.copy():
        if len(mapping) == size:
            with suppress(ValueError):  # Another thread has taken it.
                _freed.remove(mapping)
                return mapping
    return None


def release_freed() -> None:
    """Returns to the system the memory that `empty_bytes` has kept for reuse."""
    _freed.clear()
