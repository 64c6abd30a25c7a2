"""The logits that a request has asked for, as they come in."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy

from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor


class LogitRows:
    """Collects rows of float32 logits in one buffer.

    They can be gigabytes. Joining them at the end would double that, and stop the engine for as long as it takes.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._width = 0

    def __bool__(self) -> bool:
        return bool(self._buffer)

    def append(self, logits: Tensor) -> None:
        """Copies one row or several, which are on the host."""
        self._width = logits.shape[-1]
        self._buffer += logits.contiguous().numpy().data.cast("B")

    def take(self) -> Tensor:
        """Removes all rows, and returns them as [row, token] without a copy."""
        values = numpy.frombuffer(self._buffer, numpy.float32)
        self._buffer = bytearray()
        return torch.from_numpy(values).view(-1, self._width)
