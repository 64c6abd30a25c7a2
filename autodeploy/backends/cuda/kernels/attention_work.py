"""Divides a step's attention among programs, on the device, and merges the results of contexts that were split.

A work list has an item for each tile and split, the longest first. Its size depends only on the counts of tokens and
sequences, so it fits a CUDA graph: the items that a step does not need are zeros.

A sequence's context is split among several programs (split-KV, or flash decoding) when it holds much of the step's
work. It then gets that share of a fixed number of items, which bounds the scratch memory. All other sequences write
their results in place.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.attention_tiling import Tiling
from autodeploy.ops.state import Batch

LOWEST = tl.constexpr(-1e30)  # The maximum before any score. Unlike -inf, it can be subtracted from itself.
_ITEM_FIELDS = tl.constexpr(8)
_MERGE_FIELDS = tl.constexpr(3)


@dataclass
class WorkList:
    """The work of a step's attention, on the device. All layers with the same shape of heads and window share it."""

    items: dict[Tiling, Tensor]  # [item, field], as `read_item` gives them.
    merges: Tensor  # For each token that is split: the token, its first slot of scratch memory, and its splits.
    counts: Tensor  # The numbers of slots and of merges in use.
    slots: int  # The most that any step of this shape uses. A slot holds one token's results from one split.


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Reads one work item.

    Its fields are the sequence's number of tokens in this step, its first token, its context length and its start in
    the block table; the tile's first row; the index of the split, the number of splits and the first scratch slot.
    """
    fields = ()  # type: tl.tuple
    for field in tl.static_range(_ITEM_FIELDS):
        fields += (tl.load(items + index * _ITEM_FIELDS + field),)
    return fields


@triton.jit
def _measure_sequences(
    sequences: tl.tensor, exists: tl.tensor, query_starts: tl.tensor, context_lengths: tl.tensor,
    min_tokens: tl.tensor, max_tokens: tl.tensor, window: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The number of tiles that each sequence has in this list, and about how many keys each of them reads."""
    counts = tl.load(query_starts + sequences + 1, exists, 0) - tl.load(query_starts + sequences, exists, 0)
    tiles = tl.where((counts >= min_tokens) & (counts <= max_tokens), tl.cdiv(counts * GROUP, ROWS), 0)
    return tiles, tl.minimum(tl.load(context_lengths + sequences, exists, 0), window)


@triton.jit
def _count_splits(spans: tl.tensor, total: tl.tensor, BUDGET: tl.constexpr, SPLIT_KEYS: tl.constexpr) -> tl.tensor:
    """How often to split each sequence. Rounding down keeps the items of all split sequences within the budget."""
    return tl.maximum(1, tl.minimum(spans.to(tl.int64) * BUDGET // total, spans // SPLIT_KEYS)).to(tl.int32)


@triton.jit(do_not_specialize=["num_sequences", "min_tokens", "max_tokens", "window"])
def _work_kernel(
    items: tl.tensor, merges: tl.tensor, counts: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, block_table_starts: tl.tensor,
    num_sequences: tl.tensor, min_tokens: tl.tensor, max_tokens: tl.tensor, window: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, BUDGET: tl.constexpr, SPLIT_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a work list, with one program for each sequence.

    A program reads the sizes of all sequences, to find how often to split its own and where its items go in the list.
    """
    sequence = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    layout = query_starts, context_lengths, min_tokens, max_tokens, window
    tiles, span = _measure_sequences(sequence, sequence < num_sequences, *layout, GROUP, ROWS)
    if tiles == 0:
        return

    total = tl.zeros([], tl.int64)
    for first in range(0, num_sequences, BLOCK):
        other_tiles, spans = _measure_sequences(first + lanes, first + lanes < num_sequences, *layout, GROUP, ROWS)
        total += tl.sum(other_tiles.to(tl.int64) * spans)
    splits = _count_splits(span, total, BUDGET, SPLIT_KEYS)

    first_item = tl.zeros([], tl.int32)
    for first in range(0, num_sequences, BLOCK):
        other_tiles, spans = _measure_sequences(first + lanes, first + lanes < num_sequences, *layout, GROUP, ROWS)
        other_splits = _count_splits(spans, total, BUDGET, SPLIT_KEYS)
        longer_by = spans // other_splits - span // splits
        is_ahead = (longer_by > 0) | ((longer_by == 0) & (first + lanes < sequence))
        first_item += tl.sum(tl.where(is_ahead, other_tiles * other_splits, 0))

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
    table_start = tl.load(block_table_starts + sequence)
    for first in range(0, tiles * splits, BLOCK):
        own_items = first + lanes
        first_rows = (tiles - 1 - own_items % tiles) * ROWS  # A prompt's last tile sees the most.
        item = (count, first_token, length, table_start, first_rows, own_items // tiles, splits, slot)
        for field in tl.static_range(_ITEM_FIELDS):
            tl.store(items + (first_item + own_items) * _ITEM_FIELDS + field, item[field], own_items < tiles * splits)


def build_work_list(
    batch: Batch, num_tokens: int, tilings: tuple[Tiling, Tiling], kv_heads: int, group: int, window: int
) -> WorkList:
    """Allocates the work list of a step, and launches the kernels that fill it.

    `tilings` has the tiling for decodes and the one for prompts. `group` is the number of query heads for each KV head.
    """
    num_sequences = len(batch.context_lengths)
    lengths_by_tiling = _assign_tilings(num_tokens, num_sequences, tilings, group)
    budgets = {tiling: max(1, tiling.programs // kv_heads) for tiling in lengths_by_tiling}

    # The sizes are upper bounds for any step with these numbers of tokens and sequences.
    num_slots = 0
    list_sizes = []
    for tiling, lengths in lengths_by_tiling.items():
        max_rows = lengths[-1] * group
        num_slots += triton.cdiv(budgets[tiling] * min(tiling.rows, max_rows), group)
        max_sequences = min(num_sequences, num_tokens // lengths[0])
        tiles_by_sequences = max_sequences * triton.cdiv(max_rows, tiling.rows)
        tiles_by_tokens = num_tokens * group // tiling.rows + max_sequences
        list_sizes.append(min(tiles_by_sequences, tiles_by_tokens) + budgets[tiling])

    zeros = batch.query_starts.new_zeros(sum(list_sizes) + 1, _ITEM_FIELDS.value)
    *lists, counts = zeros.split([*list_sizes, 1])
    items = dict(zip(lengths_by_tiling, lists, strict=True))
    merges = batch.query_starts.new_empty(num_slots, _MERGE_FIELDS.value)
    for tiling, lengths in lengths_by_tiling.items():
        _work_kernel[(num_sequences,)](
            items[tiling], merges, counts, batch.query_starts, batch.context_lengths, batch.block_table_starts,
            num_sequences, lengths[0], lengths[-1], window,
            GROUP=group,
            ROWS=tiling.rows,
            BUDGET=budgets[tiling],
            SPLIT_KEYS=tiling.min_split_keys,
            BLOCK=256,
        )  # fmt: skip
    return WorkList(items, merges, counts, num_slots)


def _assign_tilings(
    num_tokens: int, num_sequences: int, tilings: tuple[Tiling, Tiling], group: int
) -> dict[Tiling, range]:
    """For each tiling that the step may need, the query lengths of the sequences that get it.

    Decodes and other sequences of few tokens get the first tiling, and prompts get the second.
    """
    for_decodes, for_prompts = tilings
    if num_tokens == num_sequences:
        return {for_decodes: range(1, 2)}
    if for_decodes == for_prompts:
        return {for_decodes: range(1, num_tokens + 1)}
    max_short = max(1, 2 * for_decodes.rows // group)
    lengths = {for_decodes: range(1, max_short + 1)}
    if num_tokens > max_short:
        lengths[for_prompts] = range(max_short + 1, num_tokens + 1)
    return lengths


@triton.jit
def _merge_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, merges: tl.tensor, counts: tl.tensor,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the partial results of the tokens whose context was split, each weighted by its share of the softmax.

    The programs divide the (token, head) pairs among them.
    """
    dims = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    for row in range(tl.program_id(0), tl.load(counts + 1) * HEADS, tl.num_programs(0)):
        merge = merges + row // HEADS * _MERGE_FIELDS
        head = row % HEADS
        token = tl.load(merge).to(tl.int64)
        slot = tl.load(merge + 1)
        splits = tl.load(merge + 2)
        max_score = tl.full([], LOWEST, tl.float32)
        total = tl.zeros([], tl.float32)
        sums = tl.zeros([BLOCK_DIM], tl.float32)
        for first in range(0, splits, BLOCK_SPLITS):
            own_splits = first + tl.arange(0, BLOCK_SPLITS)
            sources = (slot + own_splits) * HEADS + head
            logs = tl.load(log_totals + sources, own_splits < splits, -float("inf"))
            inside = (own_splits < splits)[:, None] & (dims < VALUE_DIM)[None, :]
            parts = tl.load(partials + sources[:, None] * VALUE_DIM + dims[None, :], inside, 0)
            new_max_score = tl.maximum(max_score, tl.max(logs))
            weights = tl.exp2(logs - new_max_score)
            rescale = tl.exp2(max_score - new_max_score)
            sums = sums * rescale + tl.sum(parts * weights[:, None], 0)
            max_score = new_max_score
            total = total * rescale + tl.sum(weights)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + dims, sums / total, dims < VALUE_DIM)


def merge_splits(out: Tensor, partials: Tensor, log_totals: Tensor, work: WorkList, multiprocessors: int) -> None:
    """Writes the rows of `out` whose context was split, from `partials`, which is [slot, head, value_dim].

    The grid is one wave of programs, which end at once if nothing was split.
    """
    _, heads, value_dim = partials.shape
    block_dim = min(128, triton.next_power_of_2(value_dim))
    dim_tiles = triton.cdiv(value_dim, block_dim)
    programs = min(len(out) * heads, triton.cdiv(4 * multiprocessors, dim_tiles))
    _merge_kernel[programs, dim_tiles](
        out, partials, log_totals, work.merges, work.counts, heads, value_dim, 32, block_dim
    )
