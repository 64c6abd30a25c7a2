"""Simulates the rounding of a narrow type, in a computation that goes on in float32."""

import torch
from torch import Tensor


def rounded(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Rounds `x` as `dtype` would, and returns it in float32.

    Each `scale` between two powers of two gives other rounding errors, of the same size.
    """
    return (x * scale).to(dtype).float() / scale
