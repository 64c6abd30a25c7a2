"""Converts int4 codes between one to a byte and two to a byte.

It works on whole words and on a few at a time, because fresh memory and strided bytes cost more than the arithmetic.
"""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.utils.tensors import empty_bytes

_CHUNK = 1 << 19  # Pairs of codes.


def pack_nibbles(codes: Tensor) -> Tensor:
    """Returns a byte for each two int8 codes along the last axis. It has 8 added to each, and the first is low."""
    if codes.shape[-1] % 2:
        codes = functional.pad(codes, (0, 1), value=-8)
    pairs = codes.contiguous().view(torch.int16)
    packed = empty_bytes(*pairs.shape).view(torch.uint8)
    for source, target in zip(pairs.view(-1).split(_CHUNK), packed.view(-1).split(_CHUNK), strict=True):
        nibbles = (source & 0x0F0F).bitwise_xor_(0x0808)
        target.copy_(nibbles.bitwise_or_(nibbles >> 4))
    return packed


def unpack_nibbles(packed: Tensor) -> Tensor:
    """The inverse of `pack_nibbles`. The last axis of the result always has an even size."""
    pairs = empty_bytes(*packed.shape[:-1], 2 * packed.shape[-1]).view(torch.int16)
    for source, target in zip(packed.reshape(-1).split(_CHUNK), pairs.view(-1).split(_CHUNK), strict=True):
        target.copy_(source)
        target.bitwise_or_(target << 4).bitwise_and_(0x0F0F)
        target.view(torch.int8).sub_(8)
    return pairs.view(torch.int8)
