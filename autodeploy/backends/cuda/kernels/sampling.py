"""The Triton kernel that samples a token for each row of logits, with no sort.

One program takes a row, and each of its lanes sees every BLOCK-th logit. The first pass keeps a lane's two largest in
registers. Those nearly always include all that top-k and top-p keep, so the bisection for their threshold reads no
memory. Where they do not, as for a flat distribution, each step of the bisection is a pass over the row.

A token's weight is its probability relative to that of the likeliest token.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of finite float32 values.
NO_TOKEN = tl.constexpr(2**30)
_MAX_LANES = 4096
_TILE = 32


@cache
def row_tiling(width: int) -> tuple[int, int, int]:
    """The lanes, the logits for each lane and the warps of a kernel whose programs each read a whole row."""
    lanes = max(_TILE * 2, min(_MAX_LANES, triton.next_power_of_2(width)))
    return lanes, triton.next_power_of_2(triton.cdiv(width, lanes)), max(1, lanes // 256)


@triton.jit
def _amounts(
    values: tl.tensor, max_logit: tl.tensor, inverse_temperature: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """What each logit adds to a tally: its weight for top-p, or one for top-k."""
    return tl.exp((values - max_logit) * inverse_temperature) if BY_WEIGHT else tl.full(values.shape, 1, tl.float32)


@triton.jit
def _tally(
    row: tl.tensor, width: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, is_held: tl.tensor, pivot: tl.tensor,
    max_logit: tl.tensor, inverse_temperature: tl.tensor, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the total amount of the logits from `pivot` up, the least of those, and the greatest of the others.

    `is_held` says that the registers `firsts` and `seconds` have every logit that matters.
    """
    if is_held:
        amounts = tl.where(firsts >= pivot, _amounts(firsts, max_logit, inverse_temperature, BY_WEIGHT), 0)
        amounts += tl.where(seconds >= pivot, _amounts(seconds, max_logit, inverse_temperature, BY_WEIGHT), 0)
        above = tl.where(seconds >= pivot, seconds, tl.where(firsts >= pivot, firsts, INFINITY))
        below = tl.where(firsts < pivot, firsts, tl.where(seconds < pivot, seconds, -INFINITY))
    else:
        amounts = tl.zeros([BLOCK], tl.float32)
        above = tl.full([BLOCK], INFINITY, tl.float32)
        below = tl.full([BLOCK], -INFINITY, tl.float32)
        for start in tl.range(0, width, BLOCK, num_stages=3):
            tokens = start + tl.arange(0, BLOCK)
            values = tl.load(row + tokens, tokens < width, -INFINITY)
            amounts += tl.where(values >= pivot, _amounts(values, max_logit, inverse_temperature, BY_WEIGHT), 0)
            above = tl.where(values >= pivot, tl.minimum(above, values), above)
            below = tl.where(values >= pivot, below, tl.maximum(below, values))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def _find_threshold(
    row: tl.tensor, width: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, dropped: tl.tensor, low: tl.tensor,
    wanted: tl.tensor, max_logit: tl.tensor, inverse_temperature: tl.tensor,
    BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Finds the greatest logit, from `low` up, such that the logits from it up have the `wanted` amount.

    The registers hold all logits above `dropped`.
    """
    high = max_logit
    if low <= dropped:
        held = tl.min(tl.where(seconds > dropped, seconds, tl.where(firsts > dropped, firsts, INFINITY)))
        amount, _, _ = _tally(
            row, width, firsts, seconds, held > dropped, held, max_logit, inverse_temperature, BY_WEIGHT, BLOCK
        )
        low = tl.where(amount >= wanted, held, low)
        high = tl.where(amount >= wanted, high, dropped)
    while low < high:  # A bound always moves on to a logit, so gaps between logits cost no steps.
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        amount, above, below = _tally(
            row, width, firsts, seconds, low > dropped, pivot, max_logit, inverse_temperature, BY_WEIGHT, BLOCK
        )
        low = tl.where(amount >= wanted, above, low)
        high = tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _kept_weights(
    row: tl.tensor, tokens: tl.tensor, inside: tl.tensor, threshold: tl.tensor, min_p: tl.tensor, max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The weights of these tokens, with 0 for those that top-k, top-p or min-p remove."""
    values = tl.load(row + tokens, inside, -INFINITY)
    weights = tl.exp((values - max_logit) * inverse_temperature)
    return tl.where((values >= threshold) & (weights >= min_p), weights, 0)


@triton.jit
def _first_past(weights: tl.tensor, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index at which the running sum passes `draw`, and what is left of the draw there.

    Rounding never makes it an index whose weight is 0.
    """
    indices = tl.arange(0, weights.shape[0])
    running = tl.cumsum(weights)
    index = tl.min(tl.where((running > draw) & (weights > 0), indices, NO_TOKEN))
    index = tl.minimum(index, tl.max(tl.where(weights > 0, indices, 0)))
    return index, draw - tl.sum(tl.where(indices < index, weights, 0))


@triton.jit
def _draw(
    row: tl.tensor, width: tl.tensor, threshold: tl.tensor, min_p: tl.tensor, uniform: tl.tensor, max_logit: tl.tensor,
    inverse_temperature: tl.tensor, CHUNKS: tl.constexpr, TILE: tl.constexpr, MAX_SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sums the weights in chunks of neighbouring tokens, picks a chunk, and then a token of it."""
    span = tl.cdiv(width, CHUNKS * TILE) * TILE
    sums = tl.zeros([CHUNKS, TILE], tl.float32)
    for start in tl.range(0, span, TILE, num_stages=3):
        tile = tl.arange(0, CHUNKS)[:, None] * span + start + tl.arange(0, TILE)[None, :]
        sums += _kept_weights(row, tile, tile < width, threshold, min_p, max_logit, inverse_temperature)
    totals = tl.sum(sums, 1)
    chunk, left = _first_past(totals, uniform * tl.sum(totals))
    tokens = chunk * span + tl.arange(0, MAX_SPAN)
    inside = tokens < tl.minimum(width, (chunk + 1) * span)
    offset, _ = _first_past(_kept_weights(row, tokens, inside, threshold, min_p, max_logit, inverse_temperature), left)
    return chunk * span + offset


@triton.jit
def _sample_kernel(
    out: tl.tensor, thresholds: tl.tensor, logits: tl.tensor, stride: tl.tensor, width: tl.tensor, settings: tl.tensor,
    BLOCK: tl.constexpr, TILE: tl.constexpr, MAX_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes either the sampled tokens to `out`, or the thresholds of top-k and top-p to `thresholds`.

    With no `settings`, all rows are greedy. A row with no distribution gives the token -1.
    """
    index = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    row = logits + index * stride
    best_tokens = lanes
    firsts = tl.full([BLOCK], -INFINITY, tl.float32)
    seconds = firsts
    thirds = firsts
    for start in tl.range(0, width, BLOCK, num_stages=3):
        values = tl.load(row + start + lanes, start + lanes < width, -INFINITY)
        values = tl.where(values != values, INFINITY, values)  # Either leaves the row with no distribution.
        best_tokens = tl.where(values > firsts, start + lanes, best_tokens)
        if settings is not None:
            thirds = tl.maximum(thirds, tl.minimum(seconds, values))
            seconds = tl.maximum(seconds, tl.minimum(firsts, values))
        firsts = tl.maximum(firsts, values)
    max_logit = tl.max(firsts)
    is_finite = tl.abs(max_logit) < INFINITY
    token = tl.where(is_finite, tl.min(tl.where(firsts == max_logit, best_tokens, NO_TOKEN)), -1)
    if settings is not None:
        settings += index * 5
        temperature = tl.load(settings)
        top_k = tl.load(settings + 1)
        top_p = tl.load(settings + 2)
        threshold = tl.full([], _LOWEST, tl.float32)
        if is_finite & (temperature > 0):
            inverse_temperature = 1 / temperature
            dropped = tl.max(thirds)
            if (top_k > 0) & (top_k < width):
                threshold = _find_threshold(
                    row, width, firsts, seconds, dropped, threshold, top_k, max_logit, inverse_temperature, False, BLOCK
                )
            if top_p < 1:
                total, _, _ = _tally(
                    row,
                    width,
                    firsts,
                    seconds,
                    threshold > dropped,
                    threshold,
                    max_logit,
                    inverse_temperature,
                    True,
                    BLOCK,
                )
                wanted = tl.maximum(top_p * total, 1)  # The likeliest token weighs 1, and is always kept.
                threshold = _find_threshold(
                    row, width, firsts, seconds, dropped, threshold, wanted, max_logit, inverse_temperature, True, BLOCK
                )
            if out is not None:
                min_p = tl.load(settings + 3)
                uniform = tl.load(settings + 4)
                token = _draw(
                    row, width, threshold, min_p, uniform, max_logit, inverse_temperature, BLOCK // TILE, TILE, MAX_SPAN
                )
        if thresholds is not None:
            tl.store(thresholds + index, threshold)
    if out is not None:
        tl.store(out + index, token)


def _launch(out: Tensor | None, thresholds: Tensor | None, logits: Tensor, settings: Tensor | None) -> None:
    rows, width = logits.shape
    if not rows:
        return
    lanes, depth, warps = row_tiling(width)
    tiling = {"BLOCK": lanes, "TILE": _TILE, "MAX_SPAN": depth * _TILE, "num_warps": warps}
    _sample_kernel[(rows,)](out, thresholds, logits, logits.stride(0), width, settings, **tiling)


def sample(logits: Tensor, settings: Tensor | None) -> Tensor:
    """Samples a token for each row of `logits`. `settings` has a row of `Settings` for each, or is None for greedy."""
    tokens = torch.empty(logits.shape[0], dtype=torch.int32, device=logits.device)
    _launch(tokens, None, logits, settings)
    return tokens


def cut_offs(logits: Tensor, settings: Tensor) -> Tensor:
    """The lowest logit that top-k and top-p keep in each row."""
    thresholds = logits.new_empty(len(logits))
    _launch(None, thresholds, logits, settings)
    return thresholds
