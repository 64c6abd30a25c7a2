"""Lets the ops' definitions use a matrix in float32, with only a few of its rows widened at a time."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight

_WIDENED_AT_ONCE = 2**24  # Weights, which then take 64 MiB.


@dataclass
class Float32Matrix:
    """It has as much of a tensor's interface as the definitions of matmuls and lookups use."""

    held: Tensor | GpuQuantizedWeight
    shape: torch.Size
    decodes_to: torch.dtype  # Quantized weights pass through this type.
    first_row: int = 0  # The matrices of experts are the rows of one.

    def __getitem__(self, expert: int) -> Self:
        return replace(self, shape=self.shape[1:], first_row=expert * self.shape[1])

    def to(self, dtype: torch.dtype) -> Self:
        return self

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self._rows(index)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._linear(*args, **kwargs or {}) if function is functional.linear else NotImplemented

    @staticmethod
    def _linear(x: Tensor, matrix: "Float32Matrix", bias: Tensor | None = None) -> Tensor:
        height, depth = matrix.shape
        step = max(1, _WIDENED_AT_ONCE // depth)
        end = matrix.first_row + height
        pieces = (matrix._rows(slice(start, min(start + step, end))) for start in range(matrix.first_row, end, step))
        sums = torch.cat([functional.linear(x, piece) for piece in pieces], dim=-1)
        return sums if bias is None else sums + bias

    def _rows(self, rows: slice | Tensor) -> Tensor:
        held = self.held
        if isinstance(held, Tensor):
            return held.flatten(0, -2)[rows].float()
        codes = held.codes[rows]
        scales = held.scales[:, rows]
        zeros = None if held.zeros is None else held.zeros[:, rows]
        part = replace(held, shape=torch.Size([len(codes), held.shape[-1]]), codes=codes, scales=scales, zeros=zeros)
        return part.unpack().dequantize().to(self.decodes_to).float()
