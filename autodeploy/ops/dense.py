"""Matmuls, norms and element-wise ops. A weight may be stored in a narrower type than the rows it is applied to."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.ops.lora import LoraWeights, apply_lora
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
    """Looks up one row of `table` for each id.

    With `first`, the table is one rank's shard, which starts at that id. All other ids give zeros.
    """
    if first is not None:
        local_ids = ids - first
        rows = local_ids.clamp(0, table.shape[0] - 1)
        return embedding(table, rows).masked_fill(rows != local_ids, 0)
    if isinstance(table, QuantizedWeight):
        return table.select(0, ids[:, 0]).dequantize()
    return table.index_select(0, ids[:, 0])


def activate(x: Tensor, activation: str | None) -> Tensor:
    """Applies one of `ACTIVATIONS`, or none."""
    if activation is None:
        return x
    return ACTIVATIONS[activation](x)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    adapters: Mapping[int, LoraWeights] | None = None,
    batch: Batch | None = None,
    on_logit_rows: bool = False,
) -> Tensor:
    """Computes activation(x @ weight.T + bias), with each token's LoRA adapter.

    Args:
        x: [tokens, inputs]. For an int4 or int8 weight, a kernel may round each block of a row to 8 bits.
        weight: [outputs, inputs].
        bias: [outputs].
        activation: A key of `ACTIVATIONS`.
        adapters: This matrix's LoRA weights, by slot.
        batch: Says which LoRA slot each token takes.
        on_logit_rows: `x` has only the tokens that `select_rows` kept.
    """
    if isinstance(weight, QuantizedWeight):
        weight = weight.dequantize()
    weight = weight.to(x.dtype)
    if bias is not None:
        bias = bias.to(x.dtype)
    if not adapters or batch is None:
        return activate(functional.linear(x, weight, bias), activation)
    slots = batch.adapter_slots
    if on_logit_rows:
        slots = slots[batch.logit_rows]
    out = apply_lora(functional.linear(x, weight), x, adapters, slots)
    if bias is not None:
        out = out + bias
    return activate(out, activation)


def gated_linear(
    x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, activation: str | None, **lora: Any
) -> Tensor:
    """Computes activation(gate) * up, where `weight` holds the gate's rows and then the up projection's."""
    gate, up = linear(x, weight, bias, **lora).chunk(2, dim=-1)
    return activate(gate, activation) * up


def norm(
    x: Tensor, group: int, eps: float, centered: bool, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """RMS norm, or layer norm when `centered`, of each `group` values. `weight` and `bias` span the whole row."""
    groups = x.float().unflatten(1, (-1, group))
    if centered:
        groups = groups - groups.mean(-1, keepdim=True)
    out = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(1)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    return out.to(x.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor,
    group: int,
    eps: float,
    centered: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Fused residual add and norm. Each row holds norm(x + residual), then x + residual."""
    total = x + residual
    return torch.cat([norm(total, group, eps, centered, weight, bias), total], dim=1)


def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """Limits each value to the bounds that are given."""
    return x.clamp(low, high)


def _broadcast(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, repeat: int) -> Tensor:
    """Applies a binary op where `y` is narrower than `x`.

    `y` has a row for each token, or is one constant row. Each of its values serves `repeat` columns, cyclically.
    """
    return function(x.unflatten(1, (-1, y.shape[-1], repeat)), y[..., None, :, None]).flatten(1).to(x.dtype)


def add(x: Tensor, y: Tensor, repeat: int = 1) -> Tensor:
    """Computes x + y, with `y` broadcast as in `_broadcast`."""
    return _broadcast(torch.add, x, y, repeat)


def mul(x: Tensor, y: Tensor, repeat: int = 1) -> Tensor:
    """Computes x * y, with `y` broadcast as in `_broadcast`."""
    return _broadcast(torch.mul, x, y, repeat)
