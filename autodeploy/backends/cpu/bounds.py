"""Checks every index of a step, since the kernels check none. It runs at each step, so it must stay cheap."""

import itertools
from array import array

import numpy

from autodeploy.backends.program import StepLimits
from autodeploy.core.step_input import ROUTE_WIDTH, StepInput

_FEW = 48  # Up to so many, Python is quicker than a call of NumPy.


def check_step(
    step: StepInput, token_ids: "array[int]", limits: StepLimits, vocab_size: int, embedding_width: int | None
) -> None:
    """Checks that no index of a step is out of bounds.

    Args:
        step: The step.
        token_ids: The step's ids, with the sampled tokens filled in for the negative ones.
        limits: The sizes of the buffers and of the KV cache.
        vocab_size: The number of valid ids.
        embedding_width: The width of the embeddings that may come with a step, or None if the plan takes none.

    Raises:
        ValueError: A kernel would read or write outside its memory.
    """
    count = len(step.token_ids)
    if count > limits.max_tokens or len(step.logit_rows) > min(count, limits.max_logit_rows):
        raise ValueError("A step has more tokens or rows of logits than the buffers.")
    if not (
        _all_below(token_ids, vocab_size)
        and _has_valid_blocks(step, limits)
        and _all_below(step.state_slots, limits.num_state_slots)
        and _all_below(step.adapter_slots, limits.max_adapters + 1)
        and _all_below(step.logit_rows, count)
    ):
        raise ValueError("A step names a token id, a block, a slot or a row that does not exist.")
    if not _has_whole_sequences(step, limits):
        raise ValueError("A step's sequences must divide its tokens among them, and have blocks for their contexts.")
    if step.horizons:
        _check_horizons(step)
    if step.state_routes and not _has_valid_routes(step, limits):
        raise ValueError("Each sequence needs a state route through slots that exist, with a token before its tail.")
    if step.embedding_rows:
        shape = (len(step.embedding_rows), embedding_width)
        if step.embeddings is None or step.embeddings.shape != shape or not _all_below(step.embedding_rows, count):
            raise ValueError(f"A step's embeddings must have the shape {shape}, and belong to its tokens.")


def _has_valid_blocks(step: StepInput, limits: StepLimits) -> bool:
    if limits.layer_groups and step.pages:
        count = limits.layer_groups.count
        return len(step.pages) == count * len(step.block_table) and _all_below(step.pages, count * limits.num_blocks)
    num_blocks = limits.num_blocks
    return _all_below(step.block_table, num_blocks) and _all_below(step.slots, num_blocks * limits.block_size)


def _has_whole_sequences(step: StepInput, limits: StepLimits) -> bool:
    """Whether the sequences divide the step's tokens among them, and each has blocks for its whole context."""
    lengths = step.context_lengths
    start = step.query_starts[0]
    if start != 0:
        return False
    if not len(lengths) == len(step.state_slots) == len(step.block_table_starts) == len(step.query_starts) - 1:
        return False
    longest = limits.max_seq_len
    size = limits.block_size
    num_blocks = len(step.block_table)
    for stop, length, first_block in zip(step.query_starts[1:], lengths, step.block_table_starts, strict=True):
        if not 0 < stop - start <= length <= longest:
            return False
        if first_block < 0 or length > (num_blocks - first_block) * size:
            return False
        start = stop
    return start == len(step.token_ids) == len(step.slots) == len(step.adapter_slots)


def _has_valid_routes(step: StepInput, limits: StepLimits) -> bool:
    if len(step.state_routes) != ROUTE_WIDTH * len(step.state_slots):
        return False
    _, middles, tail_lengths = (step.state_routes[index::ROUTE_WIDTH] for index in range(ROUTE_WIDTH))
    sequences = zip(itertools.pairwise(step.query_starts), step.state_slots, middles, tail_lengths, strict=True)
    for (start, stop), slot, middle, tail_length in sequences:
        if not 0 <= tail_length < stop - start or (tail_length == 0 and middle != slot):
            return False
    return _all_below(step.used_state_slots, limits.num_state_slots)


def _check_horizons(step: StepInput) -> None:
    for (start, stop), length in zip(itertools.pairwise(step.query_starts), step.context_lengths, strict=True):
        horizons = numpy.array(step.horizons[start:stop])
        positions = numpy.arange(length - (stop - start), length)
        if (
            len(horizons) != len(positions)
            or (horizons < positions).any()
            or (numpy.diff(horizons) < 0).any()
            or horizons[-1] >= length
        ):
            raise ValueError("A step's horizons must ascend, each from its token's position to its sequence's end.")


def _all_below(indices: "array[int]", limit: int) -> bool:
    if len(indices) <= _FEW:
        return not indices or (min(indices) >= 0 and max(indices) < limit)
    return bool(numpy.frombuffer(indices, numpy.uint32).max() < limit)  # Unsigned, a negative index is a huge one.
