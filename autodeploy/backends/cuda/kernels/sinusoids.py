"""The Triton kernel for the cosines and sines of positions."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_TURN = tl.constexpr(2 * math.pi)


@triton.jit
def _sine_of_turns(turns: tl.tensor) -> tl.tensor:
    """Computes sin(2 pi turns) of float64 turns. The library's sine would need a stack for its large arguments."""
    turns -= tl.floor(turns + 0.25)
    x = tl.minimum(turns, 0.5 - turns).to(tl.float32) * _TURN  # From -pi/2 to pi/2.
    series = tl.full(x.shape, 1, tl.float32)
    for power in tl.static_range(13, 1, -2):
        series = 1 - series * x * x * (1 / (power * (power - 1)))
    return series * x


@triton.jit
def _sinusoids_kernel(
    out: tl.tensor, positions: tl.tensor, positions_stride: tl.tensor, axes: tl.tensor, is_sine: tl.tensor,
    frequencies: tl.tensor, scales: tl.tensor, long_frequencies: tl.tensor, long_scales: tl.tensor,
    exponents: tl.tensor,
    AXES: tl.constexpr, WIDTH: tl.constexpr, SHIFT: tl.constexpr, ORIGINAL_LENGTH: tl.constexpr, FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and tile of columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    positions += token * positions_stride
    frequency = tl.load(frequencies + columns, inside, 0)
    scale = tl.load(scales + columns, inside, 0)
    if long_frequencies is not None:
        excess = tl.maximum(0, tl.load(positions + AXES - 1) + 1 - ORIGINAL_LENGTH)
        long_frequency = tl.load(long_frequencies + columns, inside, 0)
        if exponents is not None:
            stretch = 1 + tl.full([BLOCK], FACTOR / ORIGINAL_LENGTH, tl.float64) * excess.to(tl.float64)
            growth = tl.exp(tl.log(stretch) * tl.load(exponents + columns, inside, 0).to(tl.float64))
            long_frequency = (long_frequency.to(tl.float64) * growth).to(tl.float32)
        frequency = tl.where(excess > 0, long_frequency, frequency)
        scale = tl.where(excess > 0, tl.load(long_scales + columns, inside, 0), scale)
    angles = (tl.load(positions + tl.load(axes + columns, inside, 0)) + SHIFT).to(tl.float32) * frequency
    phases = tl.where(tl.load(is_sine + columns, inside, 0) != 0, 0.0, 0.25)
    turns = angles.to(tl.float64) * tl.full([BLOCK], 1 / _TURN, tl.float64) + phases.to(tl.float64)
    tl.store(out + token * WIDTH + columns, _sine_of_turns(turns) * scale, inside)


def sinusoids(
    positions: Tensor,
    axes: Tensor,
    is_sine: Tensor,
    frequencies: Tensor,
    scales: Tensor,
    shift: int = 0,
    original_length: int | None = None,
    long_frequencies: Tensor | None = None,
    long_scales: Tensor | None = None,
    factor: float | None = None,
    exponents: Tensor | None = None,
) -> Tensor:
    """Launches the kernel. The arguments are those of the op."""
    width = len(frequencies)
    out = positions.new_empty(len(positions), width, dtype=torch.float32)
    _sinusoids_kernel[len(positions), triton.cdiv(width, 128)](
        out, positions, positions.stride(0), axes, is_sine,
        frequencies, scales, long_frequencies, long_scales, exponents,
        AXES=positions.shape[1],
        WIDTH=width,
        SHIFT=shift,
        ORIGINAL_LENGTH=original_length,
        FACTOR=factor,
        BLOCK=128,
    )  # fmt: skip
    return out
