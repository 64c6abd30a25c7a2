"""Triton kernels for the ops that carry a state. Each entry of a state is read and written by one program alone.

Rows that pad a step all name the spare slot. They are at position 0, so they write it but never read it.
A sequence with no tokens touches nothing.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.dense import activated, strided
from autodeploy.backends.cuda.tiles import count_tiles, find_tile
from autodeploy.ops.state import Batch


@triton.jit
def _load_inputs(
    x: tl.tensor, x_stride: tl.tensor, state: tl.tensor, position: tl.tensor, rows: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows count from the sequence's first token in this step, at `position`. Those before it are in the state."""
    before = tl.load(state + (rows + TAPS - 1) * WIDTH, inside & (rows < 0) & (position + rows >= 0), 0)
    return before + tl.load(x + rows.to(tl.int64) * x_stride, inside & (rows >= 0), 0).to(tl.float32)


@triton.jit(do_not_specialize=["num_sequences"])
def _conv_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_slots: tl.tensor, num_sequences: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr, ONLY_DECODES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of tokens and block of columns. Only a sequence's first tile touches its state."""
    sequence, first_token, count, first_row = find_tile(
        tl.program_id(0), query_starts, num_sequences, 1, BLOCK_ROWS, ONLY_DECODES
    )
    if first_row >= count:
        return
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    inside, position = (rows < count) & (columns < WIDTH), tl.load(context_lengths + sequence) - count
    inputs = x + first_token.to(tl.int64) * x_stride + columns
    kept = state + tl.load(state_slots + sequence).to(tl.int64) * ((TAPS - 1) * WIDTH) + columns
    sums = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for tap in tl.range(TAPS, loop_unroll_factor=4):
        values = _load_inputs(inputs, x_stride, kept, position, rows + tap - (TAPS - 1), inside, WIDTH, TAPS)
        sums += values * tl.load(weight + tap * WIDTH + columns, columns < WIDTH, 0)
    if bias is not None:
        sums += tl.load(bias + columns, columns < WIDTH, 0)
    tl.store(out + (first_token + rows).to(tl.int64) * WIDTH + columns, activated(sums, ACTIVATION), inside)
    if first_row == 0:
        taps = tl.arange(0, BLOCK_TAPS)[:, None]
        is_kept = (taps < TAPS - 1) & (columns < WIDTH)
        last = _load_inputs(inputs, x_stride, kept, position, count + taps - (TAPS - 1), is_kept, WIDTH, TAPS)
        tl.debug_barrier()  # Entries move between threads, so all must have read before any writes.
        tl.store(kept + taps * WIDTH, last, is_kept)


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, batch: Batch, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    (taps, width), sequences, out = weight.shape, len(batch.context_lengths), x.new_empty(x.shape)
    block_taps = triton.next_power_of_2(max(1, taps - 1))
    rows, columns = (1, 256) if len(x) == sequences else (max(16, block_taps), 128)
    _conv_kernel[count_tiles(len(x), sequences, 1, rows), triton.cdiv(width, columns)](
        *(out, x, x.stride(0), weight, bias, state),
        *(batch.query_starts, batch.context_lengths, batch.state_slots, sequences),
        WIDTH=width,
        TAPS=taps,
        ACTIVATION=activation,
        ONLY_DECODES=len(x) == sequences,
        BLOCK_ROWS=rows,
        BLOCK_TAPS=block_taps,
        BLOCK_WIDTH=columns,
    )
    return out


@triton.jit
def _scan_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, decay: tl.tensor, decay_stride: tl.tensor,
    beta: tl.tensor, beta_stride: tl.tensor, rates: tl.tensor, state: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_slots: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of value columns, head and sequence. Its part of the state stays in registers."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(query_starts + sequence).to(tl.int64), tl.load(query_starts + sequence + 1).to(tl.int64)
    if start == stop:
        return
    key_dims = tl.arange(0, BLOCK_KEY_DIM)[:, None]
    value_dims = tl.program_id(0) * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    entries = (head * KEY_DIM + key_dims) * VALUE_DIM + value_dims
    kept = state + tl.load(state_slots + sequence).to(tl.int64) * (HEADS * KEY_DIM * VALUE_DIM) + entries
    kept_keys = tl.where(tl.load(context_lengths + sequence) > stop - start, KEY_DIM, 0)
    memory = tl.load(kept, (key_dims < kept_keys) & is_value, 0)

    key_columns, value_columns = head // GROUP * KEY_DIM + key_dims, head * VALUE_DIM + value_dims
    if rates is not None:
        own_rates = tl.load(rates + entries, is_key & is_value, 0)
        decay_columns, is_decay = value_columns, is_value
    elif DECAY_PER_KEY:
        decay_columns, is_decay = head * KEY_DIM + key_dims, is_key
    else:
        decay_columns, is_decay = head, head < HEADS
    next_query = tl.load(query + start * query_stride + key_columns, is_key, 0)
    next_key = tl.load(key + start * key_stride + key_columns, is_key, 0)
    next_value = tl.load(value + start * value_stride + value_columns, is_value, 0)
    next_decay = tl.load(decay + start * decay_stride + decay_columns, is_decay, 0)
    if beta is not None:
        next_beta = tl.load(beta + start * beta_stride + head)
    for token in range(start, stop):
        queries, keys = next_query.to(tl.float32), next_key.to(tl.float32)
        written, exponents = next_value.to(tl.float32), next_decay.to(tl.float32)
        ahead = tl.minimum(token + 1, stop - 1)  # The next token's loads are under way while this one is computed.
        next_query = tl.load(query + ahead * query_stride + key_columns, is_key, 0)
        next_key = tl.load(key + ahead * key_stride + key_columns, is_key, 0)
        next_value = tl.load(value + ahead * value_stride + value_columns, is_value, 0)
        next_decay = tl.load(decay + ahead * decay_stride + decay_columns, is_decay, 0)
        if rates is not None:
            exponents *= own_rates
        memory *= tl.exp(exponents)
        if beta is not None:
            share = next_beta.to(tl.float32)
            next_beta = tl.load(beta + ahead * beta_stride + head)
            written = share * (written - tl.sum(keys * memory, 0, keep_dims=True))
        memory += keys * written
        result = tl.sum(queries * memory, 0, keep_dims=True)
        tl.store(out + token * (HEADS * VALUE_DIM) + value_columns, result, is_value)
    tl.store(kept, memory, is_key & is_value)


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    state: Tensor,
    batch: Batch,
    beta: Tensor | None = None,
    rates: Tensor | None = None,
) -> Tensor:
    (_, heads, key_dim, value_dim), out = state.shape, value.new_empty(value.shape)
    # Tokens go one by one, so the work is spread thin: 32 entries to a thread, in one warp where they fit.
    key_block = triton.next_power_of_2(key_dim)
    value_block = max(8, min(32, 1024 // key_block))
    _scan_kernel[triton.cdiv(value_dim, value_block), heads, len(batch.context_lengths)](
        *(out, *strided(query, key, value, decay, beta), rates, state),
        *(batch.query_starts, batch.context_lengths, batch.state_slots),
        HEADS=heads,
        GROUP=heads * key_dim // key.shape[1],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        DECAY_PER_KEY=decay.shape[1] > heads,
        BLOCK_KEY_DIM=key_block,
        BLOCK_VALUE_DIM=value_block,
        num_warps=max(1, min(16, key_block * value_block // 1024)),
    )
    return out


def candidates() -> dict[str, list[Callable[..., Any]]]:
    return {"causal_conv": [causal_conv], "scan": [scan]}
