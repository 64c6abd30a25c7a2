"""The Triton kernel for rotary position embedding, alone or on the way into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache

_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 of this size has no bits after the point.


@triton.jit
def _load_turned(
    source: tl.tensor, inside: tl.tensor, dims: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`source` points at the start of each head, and `cos` and `sin` at the token's row."""
    value = tl.load(source + dims, inside, 0).to(tl.float32)
    if ROTARY_DIM > 0:
        turns = dims < ROTARY_DIM
        if INTERLEAVED:
            is_first = dims % 2 == 0
            partners = dims ^ 1
        else:
            is_first = dims < ROTARY_DIM // 2
            partners = (dims + ROTARY_DIM // 2) % ROTARY_DIM
        partner = tl.load(source + partners, inside & turns, 0).to(tl.float32)
        cosines = tl.load(cos + dims, turns, 1).to(tl.float32)
        sines = tl.load(sin + dims, turns, 0).to(tl.float32)
        value = value * cosines + tl.where(is_first, -partner, partner) * sines
    return value


@triton.jit
def _store_heads(
    stored: tl.tensor, scales: tl.tensor, places: tl.tensor, is_head: tl.tensor, dims: tl.tensor, value: tl.tensor,
    START: tl.constexpr, STOP: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The dims from START to STOP. With `scales`, as int8."""
    is_stored = (dims >= START) & (dims < STOP)
    if scales is not None:
        value = tl.where(is_stored, value, 0)
        largest = tl.max(tl.abs(value), 1, keep_dims=True)
        tl.store(scales + places, largest / 127, is_head)
        value = (value * (127 / tl.maximum(largest, 1e-30)) + _ROUNDER) - _ROUNDER
    tl.store(stored + places * STRIDE + dims, value, is_head & is_stored)


@triton.jit
def _rope_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    cos: tl.tensor, cos_stride: tl.tensor, sin: tl.tensor, sin_stride: tl.tensor,
    key: tl.tensor, key_stride: tl.tensor, value: tl.tensor, value_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SHARED_DIM: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and block of heads. A key's first SHARED_DIM are stored only as its value."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    if ROTARY_DIM > 0:
        cos += token * cos_stride
        sin += token * sin_stride
        inside = (heads < HEADS) & (dims < KEY_DIM)
        turned = _load_turned(
            query + token * query_stride + heads * KEY_DIM, inside, dims, cos, sin, ROTARY_DIM, INTERLEAVED
        )
        tl.store(out + (token * HEADS + heads) * KEY_DIM + dims, turned, inside)
    if KV_HEADS > 0:
        slot = tl.load(slots + token).to(tl.int64)
        places = (slot // KV_BLOCK_SIZE * KV_HEADS + heads) * KV_BLOCK_SIZE + slot % KV_BLOCK_SIZE
        inside = (heads < KV_HEADS) & (dims < KEY_DIM)
        turned = _load_turned(
            key + token * key_stride + heads * KEY_DIM, inside, dims, cos, sin, ROTARY_DIM, INTERLEAVED
        )
        _store_heads(keys, key_scales, places, heads < KV_HEADS, dims, turned, SHARED_DIM, KEY_DIM, KEY_DIM)
        inside = (heads < KV_HEADS) & (dims < VALUE_DIM)
        plain = tl.load(value + token * value_stride + heads * VALUE_DIM + dims, inside, 0)
        stride: tl.constexpr = KEY_DIM if SHARED_DIM else VALUE_DIM
        _store_heads(values, value_scales, places, heads < KV_HEADS, dims, plain.to(tl.float32), 0, VALUE_DIM, stride)


def _launch(
    query: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    head_dim: int,
    interleaved: bool,
    stored: tuple[Tensor, Tensor, PagedCache, Batch] | None = None,
) -> Tensor:
    """Queries that do not turn are not copied."""
    out, heads = (query, 0) if cos is None else (query.new_empty(query.shape), query.shape[1] // head_dim)
    operands = [*strided(None, None), *[None] * 5]
    (kv_heads, block_size, value_dim, shared_dim) = (0, 0, 0, 0)
    if stored:
        key, value, cache, batch = stored
        operands = [*strided(key, value), cache.keys, cache.values, cache.key_scales, cache.value_scales, batch.slots]
        kv_heads, block_size, value_dim = cache.values.shape[1:]
        shared_dim = value_dim if isinstance(cache, LatentCache) else 0
    block_dim = triton.next_power_of_2(max(head_dim, value_dim))
    block_heads = max(1, min(8, 2048 // block_dim))
    _rope_kernel[len(query), triton.cdiv(max(heads, kv_heads), block_heads)](
        *(out, *strided(query, cos, sin), *operands),
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY_DIM=head_dim,
        VALUE_DIM=value_dim,
        SHARED_DIM=shared_dim,
        KV_BLOCK_SIZE=block_size,
        ROTARY_DIM=0 if cos is None else cos.shape[1],
        INTERLEAVED=interleaved,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
    )
    return out


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, interleaved: bool) -> Tensor:
    return _launch(x, cos, sin, head_dim, interleaved)


def write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    batch: Batch,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    return _launch(query, cos, sin, cache.keys.shape[3], interleaved, (key, value, cache, batch))
