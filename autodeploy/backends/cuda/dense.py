"""Triton kernels for norms and activations. They compute in float32. Products go to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.ops import dense


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _activate_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, x + row * x_stride + columns
    value = tl.load(source, inside, 0).to(tl.float32)
    if ACTIVATION == "silu":
        value *= tl.sigmoid(value)
    elif ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067812)
    elif ACTIVATION == "gelu_tanh":
        value *= tl.sigmoid(1.5957691216 * (value + 0.044715 * value * value * value))
    elif ACTIVATION == "relu":
        value = tl.where(value < 0, 0, value)
    elif ACTIVATION == "sigmoid":
        value = tl.sigmoid(value)
    else:
        tl.static_assert(ACTIVATION == "tanh")
        value = tanh(value)
    if GATED:
        value *= tl.load(source + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, value, inside)


def activate(x: Tensor, activation: str | None, gated: bool = False) -> Tensor:
    if activation is None:
        return x
    out = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
    grid = len(x), triton.cdiv(out.shape[1], 1024)
    _activate_kernel[grid](out, x, x.stride(0), WIDTH=out.shape[1], ACTIVATION=activation, GATED=gated, BLOCK=1024)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return activate(dense.linear(x, weight, bias), activation)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return activate(dense.linear(x, weight, bias), activation, gated=True)


@triton.jit
def _norm_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, CENTERED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each group of each row."""
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, BLOCK)
    value = tl.load(x + row * x_stride + columns, inside, 0).to(tl.float32)
    if residual is not None:
        out += row * 2 * WIDTH
        value += tl.load(residual + row * residual_stride + columns, inside, 0).to(tl.float32)
        tl.store(out + WIDTH + columns, value, inside)
    else:
        out += row * WIDTH
    if CENTERED:
        value = tl.where(inside, value - tl.sum(value) / GROUP, 0)
    value *= tl.rsqrt(tl.sum(value * value) / GROUP + eps)
    if weight is not None:
        value *= tl.load(weight + columns, inside, 0)
    if bias is not None:
        value += tl.load(bias + columns, inside, 0)
    tl.store(out + columns, value, inside)


def norm(
    x: Tensor,
    group: int,
    eps: float,
    centered: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """With a residual, this is `add_norm`."""
    width, block = x.shape[1], triton.next_power_of_2(group)
    out = torch.empty(len(x), width if residual is None else 2 * width, dtype=x.dtype, device=x.device)
    _norm_kernel[len(x), width // group](
        *(out, x, x.stride(0), residual, 0 if residual is None else residual.stride(0), weight, bias, float(eps)),
        WIDTH=width,
        GROUP=group,
        CENTERED=centered,
        BLOCK=block,
        num_warps=max(1, min(16, block // 512)),
    )
    return out
