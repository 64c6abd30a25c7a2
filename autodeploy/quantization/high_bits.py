"""Packs what codes of 5 and 6 bits have above their low four bits."""

import torch
from torch import Tensor
from torch.nn import functional


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits - 4, dtype=torch.uint8, device=device)


def pack_high_bits(codes: Tensor, bits: int) -> Tensor:
    """Returns the high bits of int8 codes, made unsigned, in bytes along the last axis. The first code is lowest."""
    shifts = _shifts(bits, codes.device)
    high = (codes + 2 ** (bits - 1)).view(torch.uint8) >> 4
    high = functional.pad(high, (0, -high.shape[-1] % len(shifts)))
    return (high.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def with_high_bits(low: Tensor, packed: Tensor, bits: int) -> Tensor:
    """Returns the int8 codes that have the low four bits of `low`, and the high bits from `pack_high_bits`."""
    high = (packed.unsqueeze(-1) >> _shifts(bits, packed.device)).flatten(-2)[..., : low.shape[-1]]
    unsigned = (high.view(torch.int8) << 4 | low & 15) & (2**bits - 1)
    return unsigned - 2 ** (bits - 1)
