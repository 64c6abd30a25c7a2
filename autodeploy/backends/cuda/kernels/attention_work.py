"""Divides a step's attention among programs, on the device, and merges the results of contexts that were split.

A work list has an item for each tile and split, the longest first. Its size depends only on the counts of tokens and
sequences, so it fits a CUDA graph: the items that a step does not need are zeros.

A sequence is split when it holds much of the step's work. It then gets that share of a fixed number of items, which
bounds the scratch memory. All others write their results in place.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.attention_tiling import Tiling
from autodeploy.ops.state import Batch

LOWEST = tl.constexpr(-1e30)  # The peak before any score. Unlike -inf, it can be subtracted from itself.
_ITEM_FIELDS = tl.constexpr(8)
_MERGE_FIELDS = tl.constexpr(3)


@dataclass
class WorkList:
    items: dict[Tiling, Tensor]  # [item, field], as `read_item` gives them.
    merges: Tensor  # For each token that is split: the token, its first slot of scratch memory, and its splits.
    counts: Tensor  # Of the slots and of the merges in use.
    slots: int  # The most that any step of this shape uses. A slot holds one token's results from one split.


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """A sequence's count of tokens, first token, length and first block; a first row; split, splits and first slot."""
    fields = ()  # type: tl.tuple
    for field in tl.static_range(_ITEM_FIELDS):
        fields += (tl.load(items + index * _ITEM_FIELDS + field),)
    return fields


@triton.jit
def _measure(
    sequences: tl.tensor, exists: tl.tensor, query_starts: tl.tensor, context_lengths: tl.tensor,
    fewest_tokens: tl.tensor, most_tokens: tl.tensor, window: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The tiles that each sequence has in this list, and about how many keys a tile reads."""
    counts = tl.load(query_starts + sequences + 1, exists, 0) - tl.load(query_starts + sequences, exists, 0)
    tiles = tl.where((counts >= fewest_tokens) & (counts <= most_tokens), tl.cdiv(counts * GROUP, ROWS), 0)
    return tiles, tl.minimum(tl.load(context_lengths + sequences, exists, 0), window)


@triton.jit
def _count_splits(spans: tl.tensor, total: tl.tensor, BUDGET: tl.constexpr, SPLIT_KEYS: tl.constexpr) -> tl.tensor:
    """Rounding down keeps the items of all split sequences within the budget."""
    return tl.maximum(1, tl.minimum(spans.to(tl.int64) * BUDGET // total, spans // SPLIT_KEYS)).to(tl.int32)


@triton.jit(do_not_specialize=["num_sequences", "fewest_tokens", "most_tokens", "window"])
def _work_kernel(
    items: tl.tensor, merges: tl.tensor, counts: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, block_table_starts: tl.tensor,
    num_sequences: tl.tensor, fewest_tokens: tl.tensor, most_tokens: tl.tensor, window: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, BUDGET: tl.constexpr, SPLIT_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence. It looks at all others to find its share and its place."""
    sequence = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    layout = query_starts, context_lengths, fewest_tokens, most_tokens, window
    tiles, span = _measure(sequence, sequence < num_sequences, *layout, GROUP, ROWS)
    if tiles == 0:
        return

    total = tl.zeros([], tl.int64)
    for first in range(0, num_sequences, BLOCK):
        other_tiles, spans = _measure(first + lanes, first + lanes < num_sequences, *layout, GROUP, ROWS)
        total += tl.sum(other_tiles.to(tl.int64) * spans)
    splits = _count_splits(span, total, BUDGET, SPLIT_KEYS)

    place = tl.zeros([], tl.int32)
    for first in range(0, num_sequences, BLOCK):
        other_tiles, spans = _measure(first + lanes, first + lanes < num_sequences, *layout, GROUP, ROWS)
        other_splits = _count_splits(spans, total, BUDGET, SPLIT_KEYS)
        longer_by = spans // other_splits - span // splits
        is_ahead = (longer_by > 0) | ((longer_by == 0) & (first + lanes < sequence))
        place += tl.sum(tl.where(is_ahead, other_tiles * other_splits, 0))

    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    slot = tl.zeros([], tl.int32)
    if splits > 1:
        slot = tl.atomic_add(counts, count * splits)
        first_merge = tl.atomic_add(counts + 1, count)
        for first in range(0, count, BLOCK):
            tokens = first + lanes
            merge = (first_token + tokens, slot + tokens * splits, splits)
            for field in tl.static_range(_MERGE_FIELDS):
                tl.store(merges + (first_merge + tokens) * _MERGE_FIELDS + field, merge[field], tokens < count)

    length = tl.load(context_lengths + sequence)
    first_block = tl.load(block_table_starts + sequence)
    for first in range(0, tiles * splits, BLOCK):
        own = first + lanes
        first_rows = (tiles - 1 - own % tiles) * ROWS  # A prompt's last tile sees the most.
        item = (count, first_token, length, first_block, first_rows, own // tiles, splits, slot)
        for field in tl.static_range(_ITEM_FIELDS):
            tl.store(items + (place + own) * _ITEM_FIELDS + field, item[field], own < tiles * splits)


def build_work_list(
    batch: Batch, tokens: int, tilings: tuple[Tiling, Tiling], kv_heads: int, group: int, window: int
) -> WorkList:
    """Decodes and other sequences of few tokens get the first tiling, and prompts the second."""
    (narrow, wide), sequences = tilings, len(batch.context_lengths)
    few = 1 if tokens == sequences else tokens if narrow == wide else max(1, 2 * narrow.rows // group)
    takes = {narrow: range(1, few + 1)}
    if tokens != sequences and tokens > few:
        takes[wide] = range(few + 1, tokens + 1)

    budgets = {tiling: max(1, tiling.programs // kv_heads) for tiling in takes}
    slots = sum(triton.cdiv(budgets[x] * min(x.rows, counts[-1] * group), group) for x, counts in takes.items())
    sizes = []
    for tiling, counts in takes.items():
        members = min(sequences, tokens // counts[0])
        tiles = min(members * triton.cdiv(counts[-1] * group, tiling.rows), tokens * group // tiling.rows + members)
        sizes.append(tiles + budgets[tiling])
    *lists, counters = batch.query_starts.new_zeros(sum(sizes) + 1, _ITEM_FIELDS.value).split([*sizes, 1])
    merges = batch.query_starts.new_empty(slots, _MERGE_FIELDS.value)
    work = WorkList(dict(zip(takes, lists, strict=True)), merges, counters, slots)
    for tiling, counts in takes.items():
        _work_kernel[(sequences,)](
            *(work.items[tiling], work.merges, work.counts),
            *(
                batch.query_starts,
                batch.context_lengths,
                batch.block_table_starts,
                sequences,
                counts[0],
                counts[-1],
                window,
            ),
            GROUP=group,
            ROWS=tiling.rows,
            BUDGET=budgets[tiling],
            SPLIT_KEYS=tiling.split_keys,
            BLOCK=256,
        )
    return work


@triton.jit
def _merge_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, merges: tl.tensor, counts: tl.tensor,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """The programs share out the heads of the split tokens. A split's result weighs as its share of the softmax."""
    dims = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    for row in range(tl.program_id(0), tl.load(counts + 1) * HEADS, tl.num_programs(0)):
        merge = merges + row // HEADS * _MERGE_FIELDS
        head = row % HEADS
        token = tl.load(merge).to(tl.int64)
        slot = tl.load(merge + 1)
        splits = tl.load(merge + 2)
        peak = tl.full([], LOWEST, tl.float32)
        total = tl.zeros([], tl.float32)
        sums = tl.zeros([BLOCK_DIM], tl.float32)
        for first in range(0, splits, BLOCK_SPLITS):
            own = first + tl.arange(0, BLOCK_SPLITS)
            sources = (slot + own) * HEADS + head
            logs = tl.load(log_totals + sources, own < splits, -float("inf"))
            inside = (own < splits)[:, None] & (dims < VALUE_DIM)[None, :]
            parts = tl.load(partials + sources[:, None] * VALUE_DIM + dims[None, :], inside, 0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights = tl.exp2(logs - new_peak)
            kept = tl.exp2(peak - new_peak)
            sums = sums * kept + tl.sum(parts * weights[:, None], 0)
            peak = new_peak
            total = total * kept + tl.sum(weights)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + dims, sums / total, dims < VALUE_DIM)


def merge_splits(out: Tensor, partials: Tensor, log_totals: Tensor, work: WorkList, multiprocessors: int) -> None:
    """`partials` is [slot, head, value_dim]. The grid is one wave, which ends at once if nothing was split."""
    _, heads, value_dim = partials.shape
    block_dim = min(128, triton.next_power_of_2(value_dim))
    pieces = triton.cdiv(value_dim, block_dim)
    programs = min(len(out) * heads, triton.cdiv(4 * multiprocessors, pieces))
    _merge_kernel[programs, pieces](
        out, partials, log_totals, work.merges, work.counts, heads, value_dim, 32, block_dim
    )
