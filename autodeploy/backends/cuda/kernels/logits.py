"""Triton kernels for penalties, masks and logprobs. `ops/logits.py` defines them, and each is one launch."""

import math

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.sampling import INFINITY, NO_TOKEN, row_tiling
from autodeploy.ops import logits as definitions

_BLOCK = 1024


@triton.jit(do_not_specialize=["seen_stride"])
def _penalize_kernel(
    logits: tl.tensor, stride: tl.tensor, seen: tl.tensor, seen_stride: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Applies the penalties, with one program for each row and tile of the tokens that it has seen."""
    table += tl.program_id(0) * 9
    entries = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = entries < tl.load(table + 2)
    is_updated = entries == tl.load(table + 3)
    pairs = seen + tl.load(table + 1).to(tl.int64) * seen_stride + entries * 2
    tokens = tl.where(is_updated, tl.load(table + 4), tl.load(pairs, exists & ~is_updated, 0))
    counts = tl.where(is_updated, tl.load(table + 5), tl.load(pairs + 1, exists & ~is_updated, 0))
    tl.store(pairs, tokens, is_updated)
    tl.store(pairs + 1, counts, is_updated)
    targets = logits + tl.load(table).to(tl.int64) * stride + tokens
    values = tl.load(targets, exists, 0)
    repetition = tl.load(table + 6).to(tl.float32, bitcast=True)
    presence = tl.load(table + 7).to(tl.float32, bitcast=True)
    frequency = tl.load(table + 8).to(tl.float32, bitcast=True)
    values = tl.where(values > 0, values / repetition, values * repetition)
    tl.store(targets, values - tl.where(counts > 0, presence, 0) - frequency * counts, exists)


def penalize(logits: Tensor, seen: Tensor, table: Tensor, max_entries: int) -> None:
    """Updates one entry of `seen` for each row, and applies the penalties to `logits`, in place."""
    grid = table.shape[0], math.ceil(max_entries / _BLOCK)
    _penalize_kernel[grid](logits, logits.stride(0), seen, seen.stride(0), table, _BLOCK)


@triton.jit(do_not_specialize=["allowed_stride"])
def _mask_kernel(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor, rows: tl.tensor, allowed: tl.tensor,
    allowed_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Applies a token bitmask, with one program for each row and tile of tokens. It reads no logit."""
    index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(allowed + index * allowed_stride + tokens // 8, tokens < width, 255).to(tl.int32) >> tokens % 8
    tl.store(logits + tl.load(rows + index).to(tl.int64) * stride + tokens, -INFINITY, bits & 1 == 0)


def mask(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    """Sets the logits of the tokens that the bitmask `allowed` does not allow to -inf, in place."""
    width = logits.shape[1]
    grid = rows.shape[0], math.ceil(width / _BLOCK)
    _mask_kernel[grid](logits, logits.stride(0), width, rows, allowed, allowed.stride(0), _BLOCK)


@triton.jit(do_not_specialize=["top"])
def _score_kernel(
    out: tl.tensor, logits: tl.tensor, stride: tl.tensor, width: tl.tensor, table: tl.tensor, sampled: tl.tensor,
    top: tl.tensor, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Computes logprobs, with one program for each row.

    Each lane holds the best of every BLOCK-th token, and reads its next best when that one is taken.
    """
    index = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    row = logits + tl.load(table + index * 2).to(tl.int64) * stride
    token = tl.load(table + index * 2 + 1)
    token = tl.where(token < 0, tl.load(sampled - 1 - token, token < 0, 0), token)
    chosen = tl.load(row + tl.minimum(tl.maximum(token, 0), width - 1))
    bests = tl.full([BLOCK], -INFINITY, tl.float32)
    best_tokens = tl.where(lanes < width, lanes, NO_TOKEN)
    for start in tl.range(0, width, BLOCK, num_stages=3):
        values = tl.load(row + start + lanes, start + lanes < width, -INFINITY)
        best_tokens = tl.where(values > bests, start + lanes, best_tokens)
        bests = tl.where(values > bests, values, bests)
    max_logit = tl.max(bests)
    sums = tl.zeros([BLOCK], tl.float32)
    num_greater = tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, width, BLOCK, num_stages=3):
        values = tl.load(row + start + lanes, start + lanes < width, -INFINITY)
        sums += tl.exp(values - max_logit)
        num_greater += (values > chosen).to(tl.int32)
    log_total = tl.log(tl.sum(sums))
    out += index * (2 + 2 * top)
    tl.store(out, chosen - max_logit - log_total)
    tl.store(out + 1, tl.sum(num_greater) + 1)
    for rank in range(top):
        best = tl.max(bests)
        best_token = tl.min(tl.where(bests == best, best_tokens, NO_TOKEN))
        tl.store(out + 2 + rank, best - max_logit - log_total)
        tl.store(out + 2 + top + rank, tl.minimum(best_token, width - 1))
        column = best_token % BLOCK + tl.arange(0, DEPTH) * BLOCK
        others = tl.load(row + column, column < width, -INFINITY)
        is_left = (column < width) & ((others < best) | ((others == best) & (column > best_token)))
        next_best = tl.max(tl.where(is_left, others, -INFINITY))
        next_token = tl.min(tl.where(is_left & (others == next_best), column, NO_TOKEN))
        is_taken = lanes == best_token % BLOCK
        bests = tl.where(is_taken, next_best, bests)
        best_tokens = tl.where(is_taken, next_token, best_tokens)


def score(logits: Tensor, table: Tensor, sampled: Tensor, top: int) -> Tensor:
    """For each row of `table`: the logprob and the rank of its token, the `top` highest logprobs, and their tokens."""
    if top > definitions.FEW_TOP:  # The kernel finds the top tokens one after another.
        return definitions.score(logits, table, sampled, top)
    count = table.shape[0]
    out = logits.new_empty(count, 2 + 2 * top)
    width = logits.shape[1]
    lanes, depth, warps = row_tiling(width)
    _score_kernel[(count,)](out, logits, logits.stride(0), width, table, sampled, top, lanes, depth, num_warps=warps)
    return out
