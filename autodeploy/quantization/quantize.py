"""Quantizes a matrix to int4 or int8, with a float16 scale for each group of a row's inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.errors import CheckpointError
from autodeploy.quantization.quantized_weight import BITS, Kind, QuantizedWeight

GROUP_SIZE = {"int4": 32, "int8": 64}
# With few codes it pays to clip a group's peak, or to leave a code unused. The peak is tried at these multiples of the
# lowest code, since that reaches further than the highest.
_PEAK_FACTORS = {"int4": (1, 1.04, 0.96, 1.08, 0.92, 1.125, 0.875, 1.17, -0.875, -0.93), "int8": (127 / 128,)}
_CHUNK = 1 << 18  # Values that are searched at once. They stay in a CPU's cache.


def quantized(matrix: Tensor, kind: Kind, device: torch.device | str = "cpu") -> QuantizedWeight:
    """Quantizes a matrix by rounding to the nearest code.

    Args:
        matrix: [..., outputs, inputs].
        kind: "int4" or "int8".
        device: Where the work is done. The result is on the host.

    Raises:
        CheckpointError: A value is not finite, or too large for a float16 scale.
    """
    size = GROUP_SIZE[kind]
    depth = matrix.shape[-1]
    groups = functional.pad(matrix, (0, -depth % size)).reshape(-1, size)
    chunk = _CHUNK // size
    if torch.device(device).type != "cpu":
        chunk *= 128
    codes = torch.empty(groups.shape, dtype=torch.int8)
    scales = torch.empty(len(groups), dtype=torch.float16)
    for start in range(0, len(groups), chunk):
        part = slice(start, start + chunk)
        part_codes, part_scales = _quantize_groups(groups[part].to(device, torch.float32), kind)
        codes[part].copy_(part_codes)
        scales[part].copy_(part_scales)
    if not scales.isfinite().all():
        raise CheckpointError("A weight is too large to quantize, or is not a number. It is probably damaged.")
    rows = matrix.shape[:-1]
    codes = codes.view(*rows, -1)[..., :depth]
    return QuantizedWeight(kind, codes, scales.view(*rows, -1), torch.arange(depth) // size)


def _quantize_groups(values: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Returns the codes of each row of `values`, and its scale: that of the least squared error among those tried."""
    lowest = -(1 << BITS[kind] - 1)

    def codes_at(scales: Tensor) -> Tensor:
        return (values / scales.where(scales != 0, 1).unsqueeze(1)).round_().clamp_(lowest, -lowest - 1)

    low = values.amin(1)
    high = values.amax(1)
    peaks = low.where(-low > high, high)
    best = peaks / lowest
    best_gain = torch.zeros_like(peaks)
    for factor in _PEAK_FACTORS[kind]:
        codes = codes_at(peaks / (lowest * factor))
        overlap = (codes * values).sum(1)
        scales = overlap / codes.square_().sum(1).clamp_(min=1)
        gain = scales * overlap  # The squared error is that of the values alone, less this.
        best = scales.where(gain > best_gain, best)
        best_gain = torch.maximum(gain, best_gain)
    best = best.half().float()
    return codes_at(best), best
