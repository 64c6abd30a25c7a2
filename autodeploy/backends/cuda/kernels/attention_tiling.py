"""The sizes of attention's tiles, from the shape of the heads and from what the device has."""

from dataclasses import dataclass
from functools import cache

import torch

from autodeploy.backends.cuda.gpu import Gpu


def _block(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class HeadShape:
    """Blocks are powers of two, so a key may be cut into a front and a tail: 576 is 512 and 64."""

    group: int  # The query heads for each KV head.
    key_dim: int
    value_dim: int
    is_latent: bool  # The value is the key's front.
    dtype: torch.dtype
    cache_dtype: torch.dtype

    @property
    def front_dim(self) -> int:
        if self.is_latent:
            return self.value_dim
        half = _block(self.key_dim) // 2
        return half if _block(self.key_dim - half) < half else self.key_dim

    @property
    def front_block(self) -> int:
        return _block(self.front_dim)

    @property
    def tail_block(self) -> int:
        return _block(self.key_dim - self.front_dim) if self.key_dim > self.front_dim else 0

    @property
    def value_block(self) -> int:
        return _block(self.value_dim)


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int  # In a block, which is one turn of the kernel's loop.
    warps: int
    stages: int
    one_loop: bool  # Else the blocks that need no mask have a loop of their own, and the pipeline fills twice.
    programs: int  # As many as keep the device busy. Splitting aims at that.

    @property
    def split_keys(self) -> int:
        """The fewest that are worth a split, which writes a float32 result for each row."""
        return max(128, 4 * self.rows)


@dataclass(frozen=True)
class _Device:
    multiprocessors: int
    shared_memory: int
    has_wgmma: bool  # Or Blackwell's successor to it. Triton uses them for 16-bit tiles of 64 rows or more.


def _shared_bytes(heads: HeadShape, device: _Device, rows: int, keys: int, stages: int) -> int:
    """An upper bound on what Triton allocates: the queries, the blocks in flight, the weights and room to reduce."""
    key_width = heads.front_block + heads.tail_block
    block = keys * (key_width if heads.is_latent else key_width + heads.value_block)
    is_converted = heads.cache_dtype != heads.dtype
    is_read_in_place = device.has_wgmma and rows >= 64 and not is_converted  # Else registers hold the last stage.
    buffers = stages if is_read_in_place else max(1, stages - 1)
    in_dtype = rows * key_width + rows * keys + (block if is_converted else 0)
    return buffers * block * heads.cache_dtype.itemsize + in_dtype * heads.dtype.itemsize + 2048


def _fitted(heads: HeadShape, device: _Device, rows: int, keys: int, stages: int) -> Tiling:
    """These sizes, or the next smaller that fit. Stages go first, then keys, then rows."""
    choices = [
        (fewer_rows, *rest)
        for fewer_rows in (128, 64, 32, 16)
        if fewer_rows <= rows
        for rest in ((keys, stages), (keys, 2), (16, 2))
    ]
    rows, keys, stages = next(
        (sizes for sizes in choices if _shared_bytes(heads, device, *sizes) <= device.shared_memory), (16, 16, 1)
    )
    is_large = rows * heads.value_block >= 16384 or (rows == 128 and not device.has_wgmma)
    warps = 8 if is_large or heads.dtype == torch.float32 else 4  # With fewer, registers would spill.
    resident = device.shared_memory // _shared_bytes(heads, device, rows, keys, stages)
    programs = device.multiprocessors * max(2, min(resident, 4))
    return Tiling(rows, keys, warps, stages, one_loop=rows < 16 * warps, programs=programs)


@cache
def _tilings(heads: HeadShape, device: _Device, most_rows: int, stages: int) -> tuple[Tiling, Tiling]:
    widest = max(heads.front_block, heads.value_block)
    if heads.dtype == torch.float32:  # Exact products use no tensor cores, and many registers.
        rows = 32 if widest <= 128 else 16
        keys = 16
        decode_keys = 32 if widest <= 128 else 16
    else:  # Of the 65,536 registers, the sums take half. mma.sync needs more for its operands, which wgmma does not.
        sums = 32768 if device.has_wgmma else 16384
        rows = max(16, sums // widest)
        keys = 64 if 256 * widest <= sums else 32
        decode_keys = 64 if widest <= 128 else 32
    prompts = _fitted(heads, device, min(rows, most_rows), keys, stages)
    if _block(heads.group) >= min(64, prompts.rows):
        return prompts, prompts
    return _fitted(heads, device, _block(heads.group), decode_keys, stages), prompts


def tuned_tilings(heads: HeadShape, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """For decodes and for prompts. Triton starts a copy at the end of a turn, so it takes three stages to hide one."""
    device = _Device(gpu.multiprocessors, gpu.shared_memory, has_wgmma=gpu.capability[0] in (9, 10))
    return _tilings(heads, device, most_rows=128, stages=3)


def plain_tilings(heads: HeadShape, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """Too low for wgmma, which some versions of ptxas compile wrongly, and small enough for any GPU since Ampere."""
    device = _Device(gpu.multiprocessors, min(gpu.shared_memory, 99 * 1024), has_wgmma=False)
    return _tilings(heads, device, most_rows=32, stages=2)
