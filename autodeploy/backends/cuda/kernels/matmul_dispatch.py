"""Chooses the kernels for a matmul or an embedding lookup, by whether its weight is quantized and it takes LoRA."""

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
    """A matmul launcher that quantizes its activations to FP8.

    That moves its outputs by about 3% of their root mean square.
    """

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
    """Runs the op `linear` or `gated_linear`. Weights in floats go to cuBLAS, and quantized ones to `matmul`."""
    if adapters and batch:
        sums = linear(x, weight, bias, matmul=matmul)
        return activate(add_lora(sums, x, bias, adapters, batch, on_logit_rows), activation, gated)
    if isinstance(weight, GpuQuantizedWeight):
        return matmul(x, weight, bias, activation, gated)
    return activate(dense.linear(x, weight, bias), activation, gated)


def embedding(
    table: Tensor | GpuQuantizedWeight, ids: Tensor, first: int | None = None, *, dtype: torch.dtype
) -> Tensor:
    """Runs the op `embedding`. Rows of a quantized table are dequantized to `dtype`."""
    if isinstance(table, GpuQuantizedWeight):
        return quantized.embedding(table, ids, first, dtype=dtype)
    return dense.embedding(table, ids, first)


def _fp8_or_weight_only(gpu: Gpu, x: Tensor, weight: GpuQuantizedWeight, *rest: Any) -> Tensor:
    if fp8_matmul.supports(gpu, weight):
        return fp8_matmul.linear(x, weight, *rest)
    return weight_only.linear(gpu, x, weight, *rest)


def _linear_launchers(
    gpu: Gpu, dtype: torch.dtype, matrices: Sequence[GpuQuantizedWeight], gated: bool
) -> list[Callable[..., Any]]:
    """The launchers of `linear` or `gated_linear` for these quantized weights, the fastest first."""
    plain = partial(linear, gated=gated)
    if not matrices or dtype == torch.float32:
        return [plain]
    tuned = partial(plain, matmul=partial(weight_only.linear, gpu))
    if not any(fp8_matmul.supports(gpu, matrix) for matrix in matrices):
        return [tuned, plain]
    fp8 = Fp8Launcher(linear, gated=gated, matmul=partial(_fp8_or_weight_only, gpu))
    fp8.exact = tuned
    return [fp8, tuned, plain]


def candidates(
    gpu: Gpu, dtype: torch.dtype, matrices: Sequence[GpuQuantizedWeight] = ()
) -> dict[str, list[Callable[..., Any]]]:
    """The launchers of the matmul and embedding ops. `matrices` are the plan's quantized weights."""
    return {
        "embedding": [partial(embedding, dtype=dtype)],
        "linear": _linear_launchers(gpu, dtype, matrices, gated=False),
        "gated_linear": _linear_launchers(gpu, dtype, matrices, gated=True),
    }
