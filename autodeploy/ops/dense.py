"""Products, norms and element-wise ops. A weight may be stored narrower than the rows that it is applied to."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.ops.lora import LoraWeights, adapt
from autodeploy.ops.state import Batch
from autodeploy.quantization.quantized_weight import QuantizedWeight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
}


def embedding(table: Tensor | QuantizedWeight, ids: Tensor, first: int | None = None) -> Tensor:
    """With `first`, the table is one rank's rows, from that id on. All other ids give zeros."""
    if first is None:
        return (
            table.select(0, ids[:, 0]).dequantize()
            if isinstance(table, QuantizedWeight)
            else table.index_select(0, ids[:, 0])
        )
    own = ids - first
    rows = own.clamp(0, table.shape[0] - 1)
    return embedding(table, rows).masked_fill(rows != own, 0)


def activate(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    adapters: Mapping[int, LoraWeights] | None = None,
    batch: Batch | None = None,
    on_logit_rows: bool = False,
) -> Tensor:
    """`weight` is [outputs, inputs]. `adapters` are by slot, and `batch` says which slot each token takes.

    For integer codes, a kernel may round each block of a row of `x` to 8 bits.
    """
    matrix = (weight.dequantize() if isinstance(weight, QuantizedWeight) else weight).to(x.dtype)
    if not adapters or batch is None:
        return activate(functional.linear(x, matrix, None if bias is None else bias.to(x.dtype)), activation)
    slots = batch.adapter_slots[batch.logit_rows] if on_logit_rows else batch.adapter_slots
    sums = adapt(functional.linear(x, matrix), x, adapters, slots)
    return activate(sums if bias is None else sums + bias.to(x.dtype), activation)


def gated_linear(
    x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, activation: str | None, **adapting: Any
) -> Tensor:
    """activation(gate) * up, where `weight` holds the gate's rows and then the up projection's."""
    gate, up = linear(x, weight, bias, **adapting).chunk(2, dim=-1)
    return activate(gate, activation) * up


def norm(
    x: Tensor, group: int, eps: float, centered: bool, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """RMS norm, or layer norm when `centered`, of each `group` values. `weight` and `bias` span the whole row."""
    groups = x.float().unflatten(1, (-1, group))
    if centered:
        groups = groups - groups.mean(-1, keepdim=True)
    out = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(1)
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(x.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor,
    group: int,
    eps: float,
    centered: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Each row holds norm(x + residual), then x + residual."""
    total = x + residual
    return torch.cat([norm(total, group, eps, centered, weight, bias), total], dim=1)


def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    return x.clamp(low, high)


def _broadcast(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, repeat: int) -> Tensor:
    """`y` has a row for each token, or is one constant row. Each value serves `repeat` columns, round and round."""
    return function(x.unflatten(1, (-1, y.shape[-1], repeat)), y[..., None, :, None]).flatten(1).to(x.dtype)


def add(x: Tensor, y: Tensor, repeat: int = 1) -> Tensor:
    return _broadcast(torch.add, x, y, repeat)


def mul(x: Tensor, y: Tensor, repeat: int = 1) -> Tensor:
    return _broadcast(torch.mul, x, y, repeat)
