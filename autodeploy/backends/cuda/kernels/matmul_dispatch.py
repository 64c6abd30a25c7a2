"""Chooses the kernels for a product or a lookup: by whether its matrix is quantized, and whether it takes adapters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels import fp8_matmul, quantized, weight_only
from autodeploy.backends.cuda.kernels.dense import activate
from autodeploy.backends.cuda.kernels.lora import LoraTable, add_lora
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.ops import dense
from autodeploy.ops.state import Batch

Matmul = Callable[[Tensor, GpuQuantizedWeight, Tensor | None, str | None, bool], Tensor]


class Fp8Launcher(partial[Tensor]):
    """A launcher that rounds its inputs to FP8. That moves its outputs by about 3% of their root mean square."""

    rounds_inputs = True
    exact: Callable[..., Tensor]  # It takes this one's place in a step that runs with `exact`.


def linear(
    x: Tensor,
    weight: Tensor | GpuQuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    adapters: LoraTable | None = None,
    batch: Batch | None = None,
    on_logit_rows: bool = False,
    gated: bool = False,
    matmul: Matmul = quantized.linear,
) -> Tensor:
    if adapters and batch:
        sums = linear(x, weight, bias, matmul=matmul)
        return activate(add_lora(sums, x, bias, adapters, batch, on_logit_rows), activation, gated)
    if isinstance(weight, GpuQuantizedWeight):
        return matmul(x, weight, bias, activation, gated)
    return activate(dense.linear(x, weight, bias), activation, gated)


def embedding(
    table: Tensor | GpuQuantizedWeight, ids: Tensor, first: int | None = None, *, dtype: torch.dtype
) -> Tensor:
    if isinstance(table, GpuQuantizedWeight):
        return quantized.embedding(table, ids, first, dtype=dtype)
    return dense.embedding(table, ids, first)


def _rounded(gpu: Gpu, x: Tensor, weight: GpuQuantizedWeight, *rest: Any) -> Tensor:
    return (
        fp8_matmul.linear(x, weight, *rest)
        if fp8_matmul.supports(gpu, weight)
        else weight_only.linear(gpu, x, weight, *rest)
    )


def _matmuls(
    gpu: Gpu, dtype: torch.dtype, matrices: Sequence[GpuQuantizedWeight], gated: bool
) -> list[Callable[..., Any]]:
    plain = partial(linear, gated=gated)
    if not matrices or dtype == torch.float32:
        return [plain]
    tuned = partial(plain, matmul=partial(weight_only.linear, gpu))
    if not any(fp8_matmul.supports(gpu, matrix) for matrix in matrices):
        return [tuned, plain]
    rounding = Fp8Launcher(linear, gated=gated, matmul=partial(_rounded, gpu))
    rounding.exact = tuned
    return [rounding, tuned, plain]


def candidates(
    gpu: Gpu, dtype: torch.dtype, matrices: Sequence[GpuQuantizedWeight] = ()
) -> dict[str, list[Callable[..., Any]]]:
    return {
        "embedding": [partial(embedding, dtype=dtype)],
        "linear": _matmuls(gpu, dtype, matrices, gated=False),
        "gated_linear": _matmuls(gpu, dtype, matrices, gated=True),
    }
