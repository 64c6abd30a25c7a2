"""Lets the ops' definitions use a weight matrix in float32, with only a few of its rows converted at a time."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight

_WIDENED_AT_ONCE = 2**24  # Weights, which then take 64 MiB.


@dataclass
class Float32Matrix:
    """A float32 view of a 16-bit or quantized weight.

    It has as much of a tensor's interface as the definitions of matmuls and embedding lookups use.
    """

    weight: Tensor | GpuQuantizedWeight
    shape: torch.Size
    dequantized_dtype: torch.dtype  # Quantized weights pass through this type.
    first_row: int = 0  # The matrices of experts are the rows of one.

    def __getitem__(self, expert: int) -> Self:
        return replace(self, shape=self.shape[1:], first_row=expert * self.shape[1])

    def to(self, dtype: torch.dtype) -> Self:
        return self

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self._rows(index)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear:
            return NotImplemented
        return cls._linear(*args, **kwargs or {})

    @staticmethod
    def _linear(x: Tensor, matrix: "Float32Matrix", bias: Tensor | None = None) -> Tensor:
        height, depth = matrix.shape
        rows_at_once = max(1, _WIDENED_AT_ONCE // depth)
        end = matrix.first_row + height
        parts = []
        for start in range(matrix.first_row, end, rows_at_once):
            rows = slice(start, min(start + rows_at_once, end))
            parts.append(functional.linear(x, matrix._rows(rows)))
        sums = torch.cat(parts, dim=-1)
        if bias is None:
            return sums
        return sums + bias

    def _rows(self, rows: slice | Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, Tensor):
            return weight.flatten(0, -2)[rows].float()
        codes = weight.codes[rows]
        by_group = {name: getattr(weight, name) for name in ("scales", "zeros", "sub_scales")}
        by_group = {name: x[:, rows] for name, x in by_group.items() if x is not None}
        part = replace(weight, shape=torch.Size([len(codes), weight.shape[-1]]), codes=codes, **by_group)
        return part.unpack().dequantize().to(self.dequantized_dtype).float()
