"""Chooses the kernels for a product or a lookup: by whether its matrix is quantized, and whether it takes adapters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cuda import coded
from autodeploy.backends.cuda.adapters import Table, adapt
from autodeploy.backends.cuda.coded import Packed
from autodeploy.backends.cuda.dense import activate
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.ops import dense
from autodeploy.ops.state import Batch


class Rounding(partial[Tensor]):
    """A launcher that rounds its inputs to FP8. That moves its outputs by about 3% of their root mean square."""

    rounds_inputs = True
    exact: Callable[..., Tensor]  # It takes this one's place while `Program.may_round_inputs` is off.


def linear(
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None = None,
    activation: str | None = None,
    adapters: Table | None = None,
    batch: Batch | None = None,
    on_logit_rows: bool = False,
    gated: bool = False,
) -> Tensor:
    if adapters and batch:
        return activate(adapt(linear(x, weight, bias), x, bias, adapters, batch, on_logit_rows), activation, gated)
    if isinstance(weight, Packed):
        return coded.linear(x, weight, bias, activation, gated)
    return activate(dense.linear(x, weight, bias), activation, gated)


def embedding(table: Tensor | Packed, ids: Tensor, first: int | None = None, *, dtype: torch.dtype) -> Tensor:
    if isinstance(table, Packed):
        return coded.embedding(table, ids, first, dtype=dtype)
    return dense.embedding(table, ids, first)


def candidates(gpu: Gpu, dtype: torch.dtype, matrices: Sequence[Packed] = ()) -> dict[str, list[Callable[..., Any]]]:
    return {
        "embedding": [partial(embedding, dtype=dtype)],
        "linear": [linear],
        "gated_linear": [partial(linear, gated=True)],
    }
