"""Quantizes a matrix to int4 or int8, with a float16 scale for each group of a row's inputs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.errors import CheckpointError
from autodeploy.quantization import levels
from autodeploy.quantization.quantized_weight import BITS, Kind, QuantizedWeight

GROUP_SIZE = {"int4": 32, "int4_nl": 32, "int8": 64}
# With few codes it pays to clip a group's peak, or to leave a code unused. The peak is tried at these multiples of the
# lowest level, since that reaches further than the highest.
PEAK_FACTORS = {
    "int4": (1, 1.04, 0.96, 1.08, 0.92, 1.125, 0.875, 1.17, -0.875, -0.93),
    "int4_nl": (1, 1.06, 0.96, -0.86, -0.82),
    "int8": (127 / 128,),
}
_CHUNK = 1 << 19  # Values that are searched at once. They stay in a CPU's cache.
_DAMPING = 0.4  # Added to each input's mean square, in units of their mean: other texts excite other inputs.

RoundGroups = Callable[[Tensor, Tensor, Tensor, Kind], tuple[Tensor, Tensor]]  # `round_groups`, or a kernel for it.


def round_groups(values: Tensor, gains: Tensor, importance: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Gives each group the scale with the least weighted squared error among those tried, and rounds to it.

    Args:
        values: [rows, groups, group size], of any float type.
        gains: [groups, group size], in float32. Each row is multiplied by them first. The work is done on their device.
        importance: Like `gains`. The weight of each value's squared error.
        kind: One of `GROUP_SIZE`.

    Returns:
        The int8 codes in the shape of `values`, and the float16 scales as [rows, groups], on the device of `values`.
    """
    rows_at_once = max(1, _CHUNK // gains.numel() // 16) * 16
    if not gains.is_cpu:
        rows_at_once *= 64
    codes = torch.empty_like(values, dtype=torch.int8, memory_format=torch.contiguous_format)
    scales = values.new_empty(values.shape[:2], dtype=torch.float16)
    for start in range(0, len(values), rows_at_once):
        part = slice(start, start + rows_at_once)
        codes[part], scales[part] = _round_chunk(values[part].to(gains.device).float() * gains, importance, kind)
    return codes, scales


def lowest_level(kind: Kind) -> int:
    """Returns the value that the lowest code stands for, in units of its scale."""
    if kind == "int4_nl":
        return levels.LEVELS[0]
    return -(1 << BITS[kind] - 1)


def _round_chunk(values: Tensor, importance: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    lowest = lowest_level(kind)

    def codes_at(scales: Tensor) -> Tensor:
        scaled = values / scales.where(scales != 0, 1).unsqueeze(-1)
        if kind == "int4_nl":
            return levels.codes_near(scaled)
        return scaled.round_().clamp_(lowest, -lowest - 1)

    low = values.amin(-1)
    high = values.amax(-1)
    peaks = low.where(-low > high, high)
    best = peaks / lowest
    best_gain = torch.zeros_like(peaks)
    for factor in PEAK_FACTORS[kind]:
        rounded = codes_at(peaks / (lowest * factor))
        if kind == "int4_nl":
            rounded = levels.levels_of(rounded)
        weighted = rounded * importance
        overlap = (weighted * values).sum(-1)
        scales = overlap / weighted.mul_(rounded).sum(-1).clamp_(min=1e-20)
        gain = scales * overlap  # The squared error is that of the values alone, less this.
        best = scales.where(gain > best_gain, best)
        best_gain = torch.maximum(gain, best_gain)
    best = best.half()
    return codes_at(best.float()).to(torch.int8), best


def input_scales_for(mean_squares: Tensor) -> Tensor:
    """Returns the `input_scales` of a matrix whose inputs have these mean squares. Loud inputs get finer steps.

    The scales are powers of 2^(1/8), so that the last bits of `mean_squares` hardly ever change them.
    """
    relative = (mean_squares / mean_squares.mean()).nan_to_num(nan=1) + _DAMPING
    return torch.exp2(-(2 * relative.log2()).round() / 8)


def in_groups(x: Tensor, size: int) -> Tensor:
    """Splits the last axis into groups of this size, and pads the last with zeros."""
    if x.shape[-1] % size:
        x = functional.pad(x, (0, -x.shape[-1] % size))
    return x.unflatten(-1, (-1, size))


def quantized(
    matrix: Tensor,
    kind: Kind,
    device: torch.device | str = "cpu",
    input_scales: Tensor | None = None,
    round_with: RoundGroups = round_groups,
) -> QuantizedWeight:
    """Quantizes a matrix by rounding to the nearest code.

    Args:
        matrix: [..., outputs, inputs].
        kind: One of `GROUP_SIZE`.
        device: Where the work is done. The result is on the host.
        input_scales: The result of `input_scales_for`. Without it, all inputs count the same.
        round_with: Computes `round_groups` on that device.

    Raises:
        CheckpointError: A value is not finite, or too large for a float16 scale.
    """
    size = GROUP_SIZE[kind]
    depth = matrix.shape[-1]
    rows = matrix.flatten(0, -2)
    gains = torch.ones(depth, device=device)
    if input_scales is not None:
        gains /= input_scales.to(device)
    gains = in_groups(gains, size)
    importance = gains.square()  # It is the mean square of a scaled input.
    codes, scales = round_with(in_groups(rows, size), gains, importance, kind)
    check_scales(scales)
    codes = codes.view(*matrix.shape[:-1], -1)[..., :depth]
    scales = scales.view(*matrix.shape[:-1], -1)
    return QuantizedWeight(kind, codes, scales, torch.arange(depth) // size, input_scales=input_scales)


def check_scales(scales: Tensor) -> None:
    """Raises `CheckpointError` unless all scales are finite."""
    if not scales.isfinite().all():
        raise CheckpointError("A weight is too large to quantize, or is not a number. It is probably damaged.")
