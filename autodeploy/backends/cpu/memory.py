"""Memory for the kernels, and the layouts that they read."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cache_size import head_bytes
from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.program import Limits, aligned
from autodeploy.ops.state import PagedCache
from autodeploy.plan import CacheSpec
from autodeploy.quantization.quantized_weight import QuantizedWeight

_BLOCK_BYTES = 256 << 20


class Arena:
    """Hands out zeroed tensors, side by side on huge pages. The system commits a page when it is first touched."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self.blocks: list[Tensor] = []
        self.used = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            block = mmap.mmap(-1, max(aligned(size + 1, 64), _BLOCK_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):  # Not every system has them.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(block, dtype=torch.uint8)
            self.blocks.append(self._free)
        taken = self._free[:size]
        self._free = self._free[aligned(size, 64) :]
        self.used += size
        return taken.view(dtype).view(shape)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.take(tuple(tensor.shape), dtype or tensor.dtype).copy_(tensor)


def in_panels(matrix: Tensor, panel_width: int, gated: bool) -> Tensor:
    """[..., outputs, depth] as [..., panel, half, lane, depth], padded with zeros. Gated: gate, then up."""
    lanes = panel_width // 2
    parts = matrix.unflatten(-2, (2 if gated else 1, -1))
    if padding := -parts.shape[-2] % (lanes if gated else panel_width):
        parts = functional.pad(parts, (0, 0, 0, padding))
    if gated:
        return parts.unflatten(-2, (-1, lanes)).transpose(-4, -3)
    return parts.squeeze(-3).unflatten(-2, (-1, 2, lanes))


def pack(arena: Arena, weight: Tensor, panel_width: int, gated: bool) -> Tensor:
    """The `Panels` layout of program.h."""
    panels = in_panels(weight, panel_width, gated)
    return arena.copy(panels.transpose(-3, -1) if weight.dtype == torch.bfloat16 else panels.movedim(-1, -3))


def pack_as_integers(arena: Arena, weight: Tensor, library: Library, gated: bool) -> Tensor:
    """A bfloat16 matrix in the layout of matmul_int16.c, as [..., panel, byte]."""
    if padding := -weight.shape[-1] % library.c.PACKED_BLOCK:
        weight = functional.pad(weight, (0, padding))
    panels = in_panels(weight, library.panel_width, gated).contiguous()
    depth = weight.shape[-1]
    packed = arena.take((*panels.shape[:-3], library.c.ad_packed_panel_bytes(depth)), torch.uint8)
    source, target = (ffi.cast("void *", tensor.data_ptr()) for tensor in (panels, packed))
    library.c.ad_pack(source, math.prod(packed.shape[:-1]), depth, target)
    return packed


def pack_coded(arena: Arena, blocks: QuantizedWeight, panel_width: int, gated: bool) -> tuple[Tensor, torch.dtype]:
    """The same for a matrix that is `in_blocks`, as [..., panel, group, byte], with the type of its scales."""

    def by_group(x: Tensor) -> Tensor:
        """[..., panel, group, entry of the group, column]"""
        return in_panels(x, panel_width, gated).flatten(-3, -2).mT.unflatten(-2, (blocks.scales.shape[-1], -1))

    codes = by_group(blocks.codes)
    if blocks.kind != "fp8":
        codes = codes.unflatten(-2, (-1, 4)).mT
    if blocks.kind == "int4":
        low, high = (codes + 8).view(torch.uint8).unflatten(-3, (-1, 2)).unbind(-3)
        codes = low | high << 4
    scales = (
        blocks.scales.half() if blocks.scales.half().float().equal(blocks.scales.float()) else blocks.scales.float()
    )
    heads = [by_group(scales), *([] if blocks.zeros is None else [by_group(blocks.zeros.half())])]
    parts = [x.flatten(blocks.codes.ndim).contiguous().view(torch.uint8) for x in (*heads, codes)]
    packed = arena.take((*parts[0].shape[:-1], sum(x.shape[-1] for x in parts)), torch.uint8)
    return torch.cat(parts, dim=-1, out=packed), scales.dtype


def allocate_caches(arena: Arena, specs: list[CacheSpec], limits: Limits) -> list[PagedCache]:
    """The `Cache` layout of program.h. A block holds all layers, so the blocks in use are one stretch of memory.

    In int16 the tensors give the sizes and the strides of blocks and heads, and no more.
    """
    size = limits.block_size
    dtype = limits.cache_dtype
    widths = [spec.heads * head_bytes(spec, dtype) * size // dtype.itemsize for spec in specs]
    caches = []
    for spec, layer in zip(
        specs, arena.take((limits.num_blocks, sum(widths)), dtype).split(widths, dim=1), strict=True
    ):
        borders = [spec.key_dim * size, (spec.key_dim + aligned(spec.value_dim)) * size]
        keys, values, rest = layer.unflatten(1, (spec.heads, -1)).tensor_split(borders, dim=2)
        keys = keys.unflatten(2, (-1, size)).mT
        values = values.unflatten(2, (size, -1))[..., : spec.value_dim]
        caches.append(PagedCache(keys, values, *(rest.view(torch.float32).chunk(2, dim=2) if rest.numel() else ())))
    return caches
