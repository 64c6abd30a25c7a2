"""The Triton kernel that draws a token for each row of logits, with no sort.

One program takes a row, and each of its lanes sees every BLOCK-th logit. The first pass keeps a lane's two largest in
registers. Those nearly always include all that top-k and top-p keep, so the bisection for the cut reads no memory.
Where they do not, as for a flat distribution, each step of the bisection is a pass over the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of finite float32 values.
NO_TOKEN = tl.constexpr(2**30)
_MAX_LANES = 4096
_TILE = 32


def lanes_for(width: int) -> dict[str, int]:
    """The launch options of a kernel whose programs each read a whole row."""
    block = max(_TILE * 2, min(_MAX_LANES, triton.next_power_of_2(width)))
    return {"BLOCK": block, "num_warps": max(1, block // 256)}


@triton.jit
def _amounts(values: tl.tensor, peak: tl.tensor, coldness: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """What each logit adds to a tally: its weight, or one."""
    return tl.exp((values - peak) * coldness) if BY_WEIGHT else tl.full(values.shape, 1, tl.float32)


@triton.jit
def _tally(
    row: tl.tensor, width: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, is_held: tl.tensor, pivot: tl.tensor,
    peak: tl.tensor, coldness: tl.tensor, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The amount of the logits from `pivot` up, the least of those, and the greatest of the others.

    `is_held` says that the registers have every logit that matters.
    """
    if is_held:
        amounts = tl.where(firsts >= pivot, _amounts(firsts, peak, coldness, BY_WEIGHT), 0)
        amounts += tl.where(seconds >= pivot, _amounts(seconds, peak, coldness, BY_WEIGHT), 0)
        above = tl.where(seconds >= pivot, seconds, tl.where(firsts >= pivot, firsts, INFINITY))
        below = tl.where(firsts < pivot, firsts, tl.where(seconds < pivot, seconds, -INFINITY))
    else:
        amounts = tl.zeros([BLOCK], tl.float32)
        above = tl.full([BLOCK], INFINITY, tl.float32)
        below = tl.full([BLOCK], -INFINITY, tl.float32)
        for start in tl.range(0, width, BLOCK, num_stages=3):
            tokens = start + tl.arange(0, BLOCK)
            values = tl.load(row + tokens, tokens < width, -INFINITY)
            amounts += tl.where(values >= pivot, _amounts(values, peak, coldness, BY_WEIGHT), 0)
            above = tl.where(values >= pivot, tl.minimum(above, values), above)
            below = tl.where(values >= pivot, below, tl.maximum(below, values))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def _cut_off(
    row: tl.tensor, width: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, dropped: tl.tensor, low: tl.tensor,
    wanted: tl.tensor, peak: tl.tensor, coldness: tl.tensor, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The greatest logit from `low` up that keeps the `wanted` amount. The registers hold all above `dropped`."""
    high = peak
    if low <= dropped:
        held = tl.min(tl.where(seconds > dropped, seconds, tl.where(firsts > dropped, firsts, INFINITY)))
        amount, _, _ = _tally(row, width, firsts, seconds, held > dropped, held, peak, coldness, BY_WEIGHT, BLOCK)
        low = tl.where(amount >= wanted, held, low)
        high = tl.where(amount >= wanted, high, dropped)
    while low < high:  # A bound always moves on to a logit, so gaps between logits cost no steps.
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        amount, above, below = _tally(
            row, width, firsts, seconds, low > dropped, pivot, peak, coldness, BY_WEIGHT, BLOCK
        )
        low = tl.where(amount >= wanted, above, low)
        high = tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _kept_weights(
    row: tl.tensor, tokens: tl.tensor, inside: tl.tensor, floor: tl.tensor, min_p: tl.tensor, peak: tl.tensor,
    coldness: tl.tensor,
) -> tl.tensor:  # fmt: skip
    values = tl.load(row + tokens, inside, -INFINITY)
    weights = tl.exp((values - peak) * coldness)
    return tl.where((values >= floor) & (weights >= min_p), weights, 0)


@triton.jit
def _first_past(weights: tl.tensor, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the running sum passes the draw, and what is left of the draw there. Rounding never gives a weight of 0."""
    places = tl.arange(0, weights.shape[0])
    running = tl.cumsum(weights)
    place = tl.min(tl.where((running > draw) & (weights > 0), places, NO_TOKEN))
    place = tl.minimum(place, tl.max(tl.where(weights > 0, places, 0)))
    return place, draw - tl.sum(tl.where(places < place, weights, 0))


@triton.jit
def _draw(
    row: tl.tensor, width: tl.tensor, floor: tl.tensor, min_p: tl.tensor, uniform: tl.tensor, peak: tl.tensor,
    coldness: tl.tensor, CHUNKS: tl.constexpr, TILE: tl.constexpr, MOST_SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sums the weights in chunks of neighbouring tokens, picks a chunk, and then a token of it."""
    span = tl.cdiv(width, CHUNKS * TILE) * TILE
    sums = tl.zeros([CHUNKS, TILE], tl.float32)
    for start in tl.range(0, span, TILE, num_stages=3):
        tile = tl.arange(0, CHUNKS)[:, None] * span + start + tl.arange(0, TILE)[None, :]
        sums += _kept_weights(row, tile, tile < width, floor, min_p, peak, coldness)
    totals = tl.sum(sums, 1)
    chunk, left = _first_past(totals, uniform * tl.sum(totals))
    tokens = chunk * span + tl.arange(0, MOST_SPAN)
    inside = tokens < tl.minimum(width, (chunk + 1) * span)
    place, _ = _first_past(_kept_weights(row, tokens, inside, floor, min_p, peak, coldness), left)
    return chunk * span + place


@triton.jit
def _sample_kernel(
    out: tl.tensor, floors: tl.tensor, logits: tl.tensor, stride: tl.tensor, width: tl.tensor, settings: tl.tensor,
    BLOCK: tl.constexpr, TILE: tl.constexpr, MOST_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes either tokens to `out`, or the cuts to `floors`. With no `settings` all rows are greedy."""
    index = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    row = logits + index * stride
    places = lanes
    firsts = tl.full([BLOCK], -INFINITY, tl.float32)
    seconds = firsts
    thirds = firsts
    for start in tl.range(0, width, BLOCK, num_stages=3):
        values = tl.load(row + start + lanes, start + lanes < width, -INFINITY)
        values = tl.where(values != values, INFINITY, values)  # Either leaves the row with no distribution.
        places = tl.where(values > firsts, start + lanes, places)
        if settings is not None:
            thirds = tl.maximum(thirds, tl.minimum(seconds, values))
            seconds = tl.maximum(seconds, tl.minimum(firsts, values))
        firsts = tl.maximum(firsts, values)
    peak = tl.max(firsts)
    is_finite = tl.abs(peak) < INFINITY
    token = tl.where(is_finite, tl.min(tl.where(firsts == peak, places, NO_TOKEN)), -1)
    if settings is not None:
        settings += index * 5
        temperature = tl.load(settings)
        top_k = tl.load(settings + 1)
        top_p = tl.load(settings + 2)
        floor = tl.full([], _LOWEST, tl.float32)
        if is_finite & (temperature > 0):
            coldness = 1 / temperature
            dropped = tl.max(thirds)
            if (top_k > 0) & (top_k < width):
                floor = _cut_off(row, width, firsts, seconds, dropped, floor, top_k, peak, coldness, False, BLOCK)
            if top_p < 1:
                total, _, _ = _tally(row, width, firsts, seconds, floor > dropped, floor, peak, coldness, True, BLOCK)
                wanted = tl.maximum(top_p * total, 1)  # The peak weighs 1, and is always kept.
                floor = _cut_off(row, width, firsts, seconds, dropped, floor, wanted, peak, coldness, True, BLOCK)
            if out is not None:
                min_p = tl.load(settings + 3)
                uniform = tl.load(settings + 4)
                token = _draw(row, width, floor, min_p, uniform, peak, coldness, BLOCK // TILE, TILE, MOST_SPAN)
        if floors is not None:
            tl.store(floors + index, floor)
    if out is not None:
        tl.store(out + index, token)


def _launch(out: Tensor | None, floors: Tensor | None, logits: Tensor, settings: Tensor | None) -> None:
    (rows, width), options = logits.shape, lanes_for(logits.shape[1])
    span = triton.next_power_of_2(triton.cdiv(width, options["BLOCK"])) * _TILE
    if rows:
        _sample_kernel[(rows,)](
            out, floors, logits, logits.stride(0), width, settings, TILE=_TILE, MOST_SPAN=span, **options
        )


def sample(logits: Tensor, settings: Tensor | None) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    _launch(tokens, None, logits, settings)
    return tokens


def cut_offs(logits: Tensor, settings: Tensor) -> Tensor:
    floors = logits.new_empty(len(logits))
    _launch(None, floors, logits, settings)
    return floors
