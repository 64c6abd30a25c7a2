"""The ops that carry a state: the convolution's Triton kernel, and the choice among the scan's.

Rows that pad a step all name the spare slot. They are at position 0, so they write it but never read it.
A sequence with no tokens touches nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels.chunked_scan import LONGEST_UNCHUNKED, can_chunk, in_chunks
from autodeploy.backends.cuda.kernels.dense import activated
from autodeploy.backends.cuda.kernels.tiles import count_tiles, find_tile
from autodeploy.backends.cuda.kernels.token_scan import SEGMENT, ScanOperands, in_segments, token_by_token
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
        tl.program_id(0), query_starts, num_sequences, BLOCK_ROWS, ONLY_DECODES
    )
    if first_row >= count:
        return
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (rows < count) & (columns < WIDTH)
    position = tl.load(context_lengths + sequence) - count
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
    _conv_kernel[count_tiles(len(x), sequences, rows), triton.cdiv(width, columns)](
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


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    state: Tensor,
    batch: Batch,
    beta: Tensor | None = None,
    rates: Tensor | None = None,
    *,
    parallel: bool = True,
    has_wgmma: bool = False,
) -> Tensor:
    """If `parallel`, long sequences are left to kernels that work on many of their tokens at once."""
    operands = ScanOperands(value.new_empty(value.shape), query, key, value, decay, beta, rates, state, batch)
    has_prompts = len(value) != len(batch.context_lengths)
    if parallel and can_chunk(operands):
        token_by_token(operands, LONGEST_UNCHUNKED)
        if has_prompts and len(value) > LONGEST_UNCHUNKED:
            in_chunks(operands, has_wgmma)
    elif parallel and rates is not None and beta is None:
        token_by_token(operands, SEGMENT)
        if has_prompts and len(value) > SEGMENT:
            in_segments(operands)
    else:
        token_by_token(operands)
    return operands.out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    scans = partial(scan, has_wgmma=gpu.capability == (9, 0)), partial(scan, parallel=False)
    return {"causal_conv": [causal_conv], "scan": [*scans]}
