"""Triton kernels for norms, activations and gathers. They compute in float32."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor


def strided(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Lists each tensor and then its stride between rows, as kernels take them. Columns always have a stride of one."""
    arguments: list[Tensor | int | None] = []
    for tensor in tensors:
        if tensor is None:
            arguments += (None, 0)
        else:
            arguments += (tensor, tensor.stride(0))
    return arguments


def output_width(width: int, gated: bool) -> int:
    """The columns that are left of so many after the activation. A gate takes up half of them."""
    return width // 2 if gated else width


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def apply_activation(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applies the activation function of this name, or none for None."""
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
    elif ACTIVATION == "tanh":
        value = _tanh(value)
    elif ACTIVATION == "softplus":
        small = tl.exp(-tl.abs(value))  # Adding it to 1 would round its digits away, so a series stands in near 0.
        logarithm = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        value = tl.where(value < 0, 0, value) + logarithm
    else:
        tl.static_assert(ACTIVATION is None)
    return value


@triton.jit
def _activate_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = x + row * x_stride + columns
    value = apply_activation(tl.load(source, inside, 0).to(tl.float32), ACTIVATION)
    if GATED:
        value *= tl.load(source + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, value, inside)


def activate(x: Tensor, activation: str | None, gated: bool = False) -> Tensor:
    """Applies an activation function. If `gated`, the first half of each row is activated and multiplies the second."""
    if activation is None and not gated:
        return x
    width = output_width(x.shape[1], gated)
    out = x.new_empty(len(x), width)
    grid = len(x), triton.cdiv(width, 1024)
    _activate_kernel[grid](out, x, x.stride(0), WIDTH=width, ACTIVATION=activation, GATED=gated, BLOCK=1024)
    return out


def broadcast(function: Callable[..., Tensor], x: Tensor, y: Tensor, repeat: int = 1) -> Tensor:
    """Runs `add` or `mul` in one launch, which also rounds the result where `y` has a wider type than `x`."""
    out = x.new_empty(x.shape)
    shape = (-1, y.shape[-1], repeat)
    function(x.unflatten(1, shape), y[..., None, :, None], out=out.unflatten(1, shape))
    return out


@triton.jit
def _gather_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, y: tl.tensor, y_stride: tl.tensor, index: tl.tensor,
    WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sources = tl.load(index + columns, inside, 0)
    value = tl.load(x + row * x_stride + sources, inside & (sources < X_WIDTH), 0)
    if y is not None:
        other = tl.load(y + row * y_stride + sources - X_WIDTH, inside & (sources >= X_WIDTH), 0)
        value = tl.where(sources < X_WIDTH, value, other.to(value.dtype))
    tl.store(out + row * WIDTH + columns, value, inside)


def gather(x: Tensor, y: Tensor | None, index: Tensor) -> Tensor:
    """Takes the columns `index` of `x`, or of `x` and `y` side by side."""
    out = x.new_empty(len(x), len(index))
    _gather_kernel[len(x), triton.cdiv(len(index), 512)](out, *strided(x, y), index, len(index), x.shape[1], 512)
    return out


@triton.jit
def _norm_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, CENTERED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """RMS norm, or layer norm if CENTERED, with one program for each group of columns of each row."""
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < GROUP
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
    """Launches the op `norm`, or `add_norm` if there is a residual.

    With a residual, each row of the result has the normalized sum and then the sum itself.
    """
    width = x.shape[1]
    padded_group = triton.next_power_of_2(group)
    out_width = width if residual is None else 2 * width
    out = torch.empty(len(x), out_width, dtype=x.dtype, device=x.device)
    _norm_kernel[len(x), width // group](
        out, *strided(x, residual), weight, bias, float(eps),
        WIDTH=width,
        GROUP=group,
        CENTERED=centered,
        BLOCK=padded_group,
        num_warps=max(1, min(16, padded_group // 512)),
    )  # fmt: skip
    return out
