"""The Triton kernel for rotary position embedding (RoPE), alone or fused with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache

_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 of this size has no bits after the point.


@triton.jit
def _load_rotated(
    source: tl.tensor, inside: tl.tensor, dims: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads heads and applies RoPE.

    `source` points at the start of each head, and `cos` and `sin` at the token's row.
    """
    value = tl.load(source + dims, inside, 0).to(tl.float32)
    if ROTARY_DIM > 0:
        is_rotary = dims < ROTARY_DIM
        if INTERLEAVED:
            is_first = dims % 2 == 0
            partners = dims ^ 1
        else:
            is_first = dims < ROTARY_DIM // 2
            partners = (dims + ROTARY_DIM // 2) % ROTARY_DIM
        partner = tl.load(source + partners, inside & is_rotary, 0).to(tl.float32)
        cosines = tl.load(cos + dims, is_rotary, 1).to(tl.float32)
        sines = tl.load(sin + dims, is_rotary, 0).to(tl.float32)
        value = value * cosines + tl.where(is_first, -partner, partner) * sines
    return value


@triton.jit
def _store_heads(
    stored: tl.tensor, scales: tl.tensor, cache_rows: tl.tensor, is_head: tl.tensor, dims: tl.tensor, value: tl.tensor,
    START: tl.constexpr, STOP: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the dims from START to STOP in the KV cache. With `scales`, it quantizes them to int8."""
    is_stored = (dims >= START) & (dims < STOP)
    if scales is not None:
        value = tl.where(is_stored, value, 0)
        largest = tl.max(tl.abs(value), 1, keep_dims=True)
        tl.store(scales + cache_rows, largest / 127, is_head)
        value = (value * (127 / tl.maximum(largest, 1e-30)) + _ROUNDER) - _ROUNDER
    tl.store(stored + cache_rows * STRIDE + dims, value, is_head & is_stored)


@triton.jit
def _rope_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    cos: tl.tensor, cos_stride: tl.tensor, sin: tl.tensor, sin_stride: tl.tensor,
    key: tl.tensor, key_stride: tl.tensor, value: tl.tensor, value_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SHARED_DIM: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    STORED_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates queries and keys and writes the KV cache, with one program for each token and tile of heads.

    A ROTARY_DIM of 0 turns the rotation off, and KV_HEADS of 0 the write. The first SHARED_DIM dims of a key are stored
    only as its value.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    if ROTARY_DIM > 0:
        cos += token * cos_stride
        sin += token * sin_stride
        inside = (heads < HEADS) & (dims < KEY_DIM)
        rotated = _load_rotated(
            query + token * query_stride + heads * KEY_DIM, inside, dims, cos, sin, ROTARY_DIM, INTERLEAVED
        )
        tl.store(out + (token * HEADS + heads) * KEY_DIM + dims, rotated, inside)
    if KV_HEADS > 0:
        slot = tl.load(slots + token).to(tl.int64)
        cache_rows = (slot // KV_BLOCK_SIZE * STORED_HEADS + heads) * KV_BLOCK_SIZE + slot % KV_BLOCK_SIZE
        inside = (heads < KV_HEADS) & (dims < KEY_DIM)
        rotated = _load_rotated(
            key + token * key_stride + heads * KEY_DIM, inside, dims, cos, sin, ROTARY_DIM, INTERLEAVED
        )
        _store_heads(keys, key_scales, cache_rows, heads < KV_HEADS, dims, rotated, SHARED_DIM, KEY_DIM, KEY_DIM)
    if VALUE_DIM > 0:
        inside = (heads < KV_HEADS) & (dims < VALUE_DIM)
        value_heads = tl.load(value + token * value_stride + heads * VALUE_DIM + dims, inside, 0)
        stride: tl.constexpr = KEY_DIM if SHARED_DIM else VALUE_DIM
        _store_heads(
            values, value_scales, cache_rows, heads < KV_HEADS, dims, value_heads.to(tl.float32), 0, VALUE_DIM, stride
        )


def _launch(
    query: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    head_dim: int,
    interleaved: bool,
    stored: tuple[Tensor, Tensor | None, PagedCache, Batch] | None = None,
) -> Tensor:
    """Launches the kernel. `stored` has the keys, the values and where to write them, if the cache is to be written."""
    if cos is None:  # Queries that are not rotated are not copied.
        out = query
        heads = rotary_dim = 0
    else:
        out = query.new_empty(query.shape)
        heads = query.shape[1] // head_dim
        rotary_dim = cos.shape[1]

    kv_heads = stored_heads = block_size = value_dim = shared_dim = 0
    if stored:
        key, value, cache, batch = stored
        values = None if value is None else cache.values
        operands = [*strided(key, value), cache.keys, values, cache.key_scales, cache.value_scales, batch.slots]
        kv_heads, block_size, value_dim = cache.values.shape[1:]
        stored_heads = cache.stored_heads
        if isinstance(cache, LatentCache):
            shared_dim = value_dim
    else:
        operands = [*strided(None, None), None, None, None, None, None]

    padded_dim = triton.next_power_of_2(max(head_dim, value_dim))
    tile_heads = max(1, min(8, 2048 // padded_dim))
    _rope_kernel[len(query), triton.cdiv(max(heads, kv_heads), tile_heads)](
        out, *strided(query, cos, sin), *operands,
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY_DIM=head_dim,
        VALUE_DIM=value_dim,
        SHARED_DIM=shared_dim,
        KV_BLOCK_SIZE=block_size,
        ROTARY_DIM=rotary_dim,
        INTERLEAVED=interleaved,
        STORED_HEADS=stored_heads,
        BLOCK_HEADS=tile_heads,
        BLOCK_DIM=padded_dim,
    )  # fmt: skip
    return out


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, interleaved: bool) -> Tensor:
    """Applies RoPE to each head of `x`."""
    return _launch(x, cos, sin, head_dim, interleaved)


def write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: PagedCache,
    batch: Batch,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Writes keys and values to the KV cache, and returns the queries. With `cos` and `sin`, it applies RoPE first."""
    return _launch(query, cos, sin, cache.keys.shape[3], interleaved, (key, value, cache, batch))
