"""Chooses the tile sizes of attention, from the shape of the heads and the resources of the GPU."""

from dataclasses import dataclass
from functools import cache

import torch

from autodeploy.backends.cuda.gpu import Gpu


def _padded(size: int) -> int:
    """The next size that a dot takes: a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class HeadShape:
    """The shape and the types of one layer's attention heads.

    The sides of a tile are powers of two. So a key may be loaded in two parts, a front and a tail: 576 is 512 and 64.
    """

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
        half = _padded(self.key_dim) // 2
        if _padded(self.key_dim - half) < half:
            return half
        return self.key_dim

    @property
    def padded_front_dim(self) -> int:
        return _padded(self.front_dim)

    @property
    def padded_tail_dim(self) -> int:
        if self.key_dim > self.front_dim:
            return _padded(self.key_dim - self.front_dim)
        return 0

    @property
    def padded_value_dim(self) -> int:
        return _padded(self.value_dim)


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options for one launch of the attention kernel."""

    rows: int  # Of a tile of queries.
    keys: int  # Of a key tile, which is one iteration of the kernel's loop.
    warps: int
    stages: int
    one_loop: bool  # Else the key tiles that need no mask have a loop of their own, and the pipeline fills twice.
    programs: int  # The number that keeps the GPU busy. Long contexts are split to reach it.

    @property
    def min_split_keys(self) -> int:
        """The fewest keys that are worth a split, which writes a float32 result for each row."""
        return max(128, 4 * self.rows)


@dataclass(frozen=True)
class _Device:
    """What a tiling depends on. Unlike a `Gpu`, it can be the key of a cache."""

    multiprocessors: int
    shared_memory: int
    has_wgmma: bool  # Or Blackwell's successor to it. Triton uses them for 16-bit tiles of 64 rows or more.


def _shared_bytes(heads: HeadShape, device: _Device, rows: int, keys: int, stages: int) -> int:
    """An upper bound on the shared memory of a program: queries, key tiles in flight, weights and room to reduce."""
    key_width = heads.padded_front_dim + heads.padded_tail_dim
    key_tile = keys * key_width
    if not heads.is_latent:
        key_tile += keys * heads.padded_value_dim
    is_converted = heads.cache_dtype != heads.dtype
    is_read_in_place = device.has_wgmma and rows >= 64 and not is_converted  # Else registers hold the last stage.
    buffers = stages if is_read_in_place else max(1, stages - 1)
    num_activations = rows * key_width + rows * keys
    if is_converted:
        num_activations += key_tile
    return buffers * key_tile * heads.cache_dtype.itemsize + num_activations * heads.dtype.itemsize + 2048


def _largest_sizes_that_fit(
    heads: HeadShape, device: _Device, max_rows: int, keys: int, stages: int
) -> tuple[int, int, int]:
    """The rows, keys and stages. Stages are given up first, then keys, then rows."""
    for rows in (128, 64, 32, 16):
        if rows > max_rows:
            continue
        for sizes in ((rows, keys, stages), (rows, keys, 2), (rows, 16, 2)):
            if _shared_bytes(heads, device, *sizes) <= device.shared_memory:
                return sizes
    return 16, 16, 1


def _fit_tiling(heads: HeadShape, device: _Device, rows: int, keys: int, stages: int) -> Tiling:
    """A tiling of these sizes, or of the next smaller ones that fit in shared memory."""
    rows, keys, stages = _largest_sizes_that_fit(heads, device, rows, keys, stages)
    is_large = rows * heads.padded_value_dim >= 16384 or (rows == 128 and not device.has_wgmma)
    warps = 4
    if is_large or heads.dtype == torch.float32:  # With fewer warps, registers would spill.
        warps = 8
    resident = device.shared_memory // _shared_bytes(heads, device, rows, keys, stages)
    programs = device.multiprocessors * max(2, min(resident, 4))
    return Tiling(rows, keys, warps, stages, one_loop=rows < 16 * warps, programs=programs)


@cache
def _tilings(heads: HeadShape, device: _Device, max_rows: int, stages: int) -> tuple[Tiling, Tiling]:
    """The tilings for decodes and for prompts. They are the same if one token's query heads fill a large tile."""
    widest = max(heads.padded_front_dim, heads.padded_value_dim)
    if heads.dtype == torch.float32:  # Exact matmuls use no tensor cores, and many registers.
        rows = decode_keys = 32 if widest <= 128 else 16
        keys = 16
    else:
        # Accumulators take half of the 65,536 registers. mma.sync needs more for its operands, which wgmma does not.
        accumulators = 32768 if device.has_wgmma else 16384
        rows = max(16, accumulators // widest)
        keys = 64 if 256 * widest <= accumulators else 32
        decode_keys = 64 if widest <= 128 else 32
    prompts = _fit_tiling(heads, device, min(rows, max_rows), keys, stages)
    if _padded(heads.group) >= min(64, prompts.rows):
        return prompts, prompts
    decodes = _fit_tiling(heads, device, _padded(heads.group), decode_keys, stages)
    return decodes, prompts


def tuned_tilings(heads: HeadShape, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """The fastest tilings, for decodes and for prompts.

    Triton starts a copy at the end of an iteration, so it takes three pipeline stages to hide one.
    """
    device = _Device(gpu.multiprocessors, gpu.shared_memory, has_wgmma=gpu.capability[0] in (9, 10))
    return _tilings(heads, device, max_rows=128, stages=3)


def plain_tilings(heads: HeadShape, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """The fallback tilings, for decodes and for prompts.

    They have too few rows for wgmma, which some versions of ptxas compile wrongly, and fit any GPU since Ampere.
    """
    device = _Device(gpu.multiprocessors, min(gpu.shared_memory, 99 * 1024), has_wgmma=False)
    return _tilings(heads, device, max_rows=32, stages=2)
