"""The ops that carry a recurrent state: the Triton kernel for the convolution, and the choice of kernels for a scan.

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
from autodeploy.backends.cuda.kernels.chunked_scan import MAX_UNCHUNKED_TOKENS, can_chunk, scan_in_chunks
from autodeploy.backends.cuda.kernels.dense import apply_activation
from autodeploy.backends.cuda.kernels.tiles import count_tiles, find_tile
from autodeploy.backends.cuda.kernels.token_scan import (
    SEGMENT,
    ScanOperands,
    load_route,
    scan_in_segments,
    scan_token_by_token,
)
from autodeploy.backends.pytorch import once_a_step
from autodeploy.ops.state import Batch


@triton.jit
def _load_inputs(
    x: tl.tensor, x_stride: tl.tensor, state: tl.tensor, position: tl.tensor, rows: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads inputs of the convolution, from `x` or from the state.

    `rows` count from the sequence's first token in this step, which is at `position`. Negative rows are in the state.
    """
    before = tl.load(state + (rows + TAPS - 1) * WIDTH, inside & (rows < 0) & (position + rows >= 0), 0)
    return before + tl.load(x + rows.to(tl.int64) * x_stride, inside & (rows >= 0), 0).to(tl.float32)


@triton.jit(do_not_specialize=["num_sequences"])
def _conv_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_slots: tl.tensor, state_routes: tl.tensor,
    num_sequences: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr, ONLY_DECODES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The causal convolution, with one program for each tile of tokens and of columns.

    Only the first tile of a sequence touches its state.
    """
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
    SIZE: tl.constexpr = (TAPS - 1) * WIDTH
    source, middle, tail_length = load_route(state_routes, sequence)
    stored_state = state + source * SIZE + columns
    sums = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for tap in tl.range(TAPS, loop_unroll_factor=4):
        values = _load_inputs(inputs, x_stride, stored_state, position, rows + tap - (TAPS - 1), inside, WIDTH, TAPS)
        sums += values * tl.load(weight + tap * WIDTH + columns, columns < WIDTH, 0)
    if bias is not None:
        sums += tl.load(bias + columns, columns < WIDTH, 0)
    tl.store(out + (first_token + rows).to(tl.int64) * WIDTH + columns, apply_activation(sums, ACTIVATION), inside)
    if first_row == 0:
        taps = tl.arange(0, BLOCK_TAPS)[:, None]
        is_stored = (taps < TAPS - 1) & (columns < WIDTH)
        last = _load_inputs(inputs, x_stride, stored_state, position, count + taps - (TAPS - 1), is_stored, WIDTH, TAPS)
        if not ONLY_DECODES:
            has_tail = (taps < tl.where(tail_length > 0, TAPS - 1, 0)) & (columns < WIDTH)
            earlier_rows = count - tail_length + taps - (TAPS - 1)
            before_tail = _load_inputs(inputs, x_stride, stored_state, position, earlier_rows, has_tail, WIDTH, TAPS)
        tl.debug_barrier()  # Entries move between threads, so all must have read before any writes.
        entries = taps * WIDTH + columns
        tl.store(state + tl.load(state_slots + sequence).to(tl.int64) * SIZE + entries, last, is_stored)
        if not ONLY_DECODES:
            tl.store(state + middle * SIZE + entries, before_tail, has_tail)


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, batch: Batch, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """Launches the causal convolution, which also updates each sequence's state."""
    taps, width = weight.shape
    num_sequences = len(batch.context_lengths)
    only_decodes = len(x) == num_sequences
    padded_taps = triton.next_power_of_2(max(1, taps - 1))
    if only_decodes:
        rows = 1
        columns = 256
    else:
        rows = max(16, padded_taps)
        columns = 128
    out = x.new_empty(x.shape)
    _conv_kernel[count_tiles(len(x), num_sequences, rows), triton.cdiv(width, columns)](
        out, x, x.stride(0), weight, bias, state,
        batch.query_starts, batch.context_lengths, batch.state_slots, once_a_step(Batch.routes, batch), num_sequences,
        WIDTH=width,
        TAPS=taps,
        ACTIVATION=activation,
        ONLY_DECODES=only_decodes,
        BLOCK_ROWS=rows,
        BLOCK_TAPS=padded_taps,
        BLOCK_WIDTH=columns,
    )  # fmt: skip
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
    """Launches the scan kernels that suit the op and the step.

    Short sequences are scanned token by token. If `parallel`, long ones go to kernels that work on many of their tokens
    at once. Those stop at a sequence's tail, so they run first.
    """
    operands = ScanOperands(value.new_empty(value.shape), query, key, value, decay, beta, rates, state, batch)
    has_prompts = len(value) != len(batch.context_lengths)
    if parallel and can_chunk(operands):
        if has_prompts and len(value) > MAX_UNCHUNKED_TOKENS:
            scan_in_chunks(operands, has_wgmma)
        scan_token_by_token(operands, MAX_UNCHUNKED_TOKENS)
    elif parallel and rates is not None and beta is None:
        if has_prompts and len(value) > SEGMENT:
            scan_in_segments(operands)
        scan_token_by_token(operands, SEGMENT)
    else:
        scan_token_by_token(operands)
    return operands.out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    """The launchers of the recurrent ops, the tuned one first."""
    tuned = partial(scan, has_wgmma=gpu.capability == (9, 0))
    plain = partial(scan, parallel=False)
    return {"causal_conv": [causal_conv], "scan": [tuned, plain]}
