"""Memory for the kernels, and the layouts that they read."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cache_size import head_bytes
from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.program import Limits, aligned
from autodeploy.ops.state import PagedCache
from autodeploy.plan import CacheSpec
from autodeploy.utils.pages import discard_pages, zeroed_pages

_MAPPING_BYTES = 256 << 20


class Arena:
    """Hands out zeroed tensors, side by side on huge pages. The system commits a page when it is first touched."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self.blocks: list[Tensor] = []
        self.used = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """A new tensor of zeros, aligned to 64 bytes."""
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            num_bytes = max(aligned(size + 1, 64), _MAPPING_BYTES)
            self._free = torch.frombuffer(zeroed_pages(num_bytes), dtype=torch.uint8)
            self.blocks.append(self._free)
        taken = self._free[:size]
        self._free = self._free[aligned(size, 64) :]
        self.used += size
        return taken.view(dtype).view(shape)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy of a tensor, in `dtype` if that is given."""
        return self.take(tuple(tensor.shape), dtype or tensor.dtype).copy_(tensor)

    def discard(self) -> None:
        """Returns its pages to the system. Its tensors stay valid, and lose their values."""
        for block in self.blocks:
            discard_pages(block.data_ptr(), block.nbytes)


def in_panels(matrix: Tensor, panel_width: int, gated: bool) -> Tensor:
    """Reshapes [..., outputs, depth] to [..., panel, half, lane, depth], with the last panel padded by zeros.

    A gated matrix has the gate's rows and then the up projection's. Each of its panels has one half from each.
    """
    lanes = panel_width // 2
    if gated:
        parts = _pad_rows(matrix.unflatten(-2, (2, -1)), lanes)
        return parts.unflatten(-2, (-1, lanes)).transpose(-4, -3)
    return _pad_rows(matrix, panel_width).unflatten(-2, (-1, 2, lanes))


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    padding = -matrix.shape[-2] % multiple
    if not padding:
        return matrix
    return functional.pad(matrix, (0, 0, 0, padding))


def pack_floats(arena: Arena, weight: Tensor, panel_width: int, gated: bool) -> Tensor:
    """Copies a float matrix into the `Panels` layout of program.h."""
    panels = in_panels(weight, panel_width, gated)
    if weight.dtype == torch.bfloat16:
        return arena.copy(panels.transpose(-3, -1))  # The two halves are interleaved.
    return arena.copy(panels.movedim(-1, -3))


def pack_int16(arena: Arena, weight: Tensor, library: Library, gated: bool) -> Tensor:
    """Converts a bfloat16 matrix to the PACKED layout of matmul_int16.c, as [..., panel, byte]."""
    padding = -weight.shape[-1] % library.c.PACKED_BLOCK
    if padding:
        weight = functional.pad(weight, (0, padding))
    panels = in_panels(weight, library.panel_width, gated).contiguous()
    depth = weight.shape[-1]
    packed = arena.take((*panels.shape[:-3], library.c.ad_packed_panel_bytes(depth)), torch.uint8)
    source = ffi.cast("void *", panels.data_ptr())
    target = ffi.cast("void *", packed.data_ptr())
    library.c.ad_pack(source, math.prod(packed.shape[:-1]), depth, target)
    return packed


def allocate_caches(arena: Arena, specs: list[CacheSpec], limits: Limits) -> list[PagedCache]:
    """Allocates each layer's KV cache in the `Cache` layout of program.h.

    A block holds all layers, so the blocks in use are one contiguous range of memory. In int16 the tensors give the
    sizes and the strides of blocks and heads, but their entries are not in the order that they suggest.
    """
    size = limits.block_size
    dtype = limits.cache_dtype
    widths = [_block_width(spec, dtype, size) for spec in specs]
    layers = arena.take((limits.num_blocks, sum(widths)), dtype).split(widths, dim=1)
    return [_lay_out(layer, spec, size) for spec, layer in zip(specs, layers, strict=True)]


def view_cache_as(cache: PagedCache, spec: CacheSpec) -> PagedCache:
    """Lays a cache of a shape that is no larger over the front of each block of a layer's."""
    keys = cache.keys
    num_blocks, _, size, _ = keys.shape
    width = _block_width(spec, keys.dtype, size)
    return _lay_out(keys.as_strided((num_blocks, width), (keys.stride(0), 1)), spec, size)


def _block_width(spec: CacheSpec, dtype: torch.dtype, size: int) -> int:
    """The values of type `dtype` that one layer takes in a block of `size` tokens."""
    return spec.heads * head_bytes(spec, dtype) * size // dtype.itemsize


def _lay_out(layer: Tensor, spec: CacheSpec, size: int) -> PagedCache:
    """Divides each row of `layer` into the heads of a block of `size` tokens."""
    borders = [spec.key_dim * size, (spec.key_dim + aligned(spec.value_dim)) * size]
    keys, values, scales = layer.unflatten(1, (spec.heads, -1)).tensor_split(borders, dim=2)
    keys = keys.unflatten(2, (-1, size)).mT
    values = values.unflatten(2, (size, aligned(spec.value_dim)))[..., : spec.value_dim]
    cache = PagedCache(keys, values)
    if scales.numel():
        cache.key_scales, cache.value_scales = scales.view(torch.float32).chunk(2, dim=2)
    return cache
