"""Triton kernels that scan token by token, with their part of the state in registers.

That suits decodes. It also serves Mamba's prompts, whose decay differs for each entry of the state and so does not
factor into matmuls. Those are divided into segments that run side by side.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.backends.pytorch import once_a_step
from autodeploy.ops.state import Batch

SEGMENT = 128  # Tokens.
_ENOUGH_WARPS = 8192  # About what the largest GPUs hold at once.


@dataclass
class ScanOperands:
    """The result and the operands of `ops.recurrent.scan`."""

    out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    beta: Tensor | None
    rates: Tensor | None
    state: Tensor
    batch: Batch

    @property
    def sequences(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """The kernel arguments that describe the sequences of the step."""
        batch = self.batch
        return batch.query_starts, batch.context_lengths, once_a_step(Batch.routes, batch), len(batch.context_lengths)

    @property
    def sizes(self) -> dict[str, Any]:
        """The kernel arguments that describe the heads. GROUP heads share a query and a key."""
        _, heads, key_dim, value_dim = self.state.shape
        group = heads * key_dim // self.key.shape[1]
        return {"HEADS": heads, "GROUP": group, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}

    @property
    def decays_per_key(self) -> bool:
        """Whether each key column has a decay of its own."""
        return self.rates is None and self.decay.shape[1] > self.state.shape[1]


@triton.jit
def load_route(state_routes: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fields of a sequence's `StateRoute`."""
    route = state_routes + 3 * sequence
    return tl.load(route).to(tl.int64), tl.load(route + 1).to(tl.int64), tl.load(route + 2)


@triton.jit
def _sequence_of(token: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor) -> tl.tensor:
    """Finds the sequence that holds a token of the step, by binary search."""
    low = token * 0
    high = token * 0 + num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) <= token
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def sequences_in(
    window: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of the sequences that have tokens in a window of SIZE tokens of the step, without any of padding."""
    last_token = tl.minimum(window * SIZE + SIZE, tl.load(query_starts + num_sequences)) - 1
    first = _sequence_of(window * SIZE, query_starts, num_sequences)
    return first, _sequence_of(last_token, query_starts, num_sequences) + 1


@triton.jit
def chunk_start_in(window: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first token of a sequence's chunk that begins in this window.

    The sequence is divided into chunks of the window's size, from its first token `start` on.
    """
    return start + tl.cdiv(tl.maximum(window * SIZE - start, 0), SIZE) * SIZE


@triton.jit
def _scan_tokens(
    running_state: tl.tensor, start: tl.tensor, stop: tl.tensor, head: tl.tensor,
    key_dims: tl.tensor, value_dims: tl.tensor,
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, decay: tl.tensor, decay_stride: tl.tensor,
    beta: tl.tensor, beta_stride: tl.tensor, rates: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Writes the results of at least one token. Returns the state after them, and the sum of their decays."""
    start = start.to(tl.int64)
    stop = stop.to(tl.int64)
    is_key = key_dims < KEY_DIM
    is_value = value_dims < VALUE_DIM
    key_columns = head // GROUP * KEY_DIM + key_dims
    value_columns = head * VALUE_DIM + value_dims
    if rates is not None:
        own_rates = tl.load(rates + (head * KEY_DIM + key_dims) * VALUE_DIM + value_dims, is_key & is_value, -1)
        decay_columns = value_columns
        is_decay = is_value
    elif DECAY_PER_KEY:
        decay_columns = head * KEY_DIM + key_dims
        is_decay = is_key
    else:
        decay_columns = head
        is_decay = head < HEADS
    next_query = tl.load(query + start * query_stride + key_columns, is_key, 0)
    next_key = tl.load(key + start * key_stride + key_columns, is_key, 0)
    next_value = tl.load(value + start * value_stride + value_columns, is_value, 0)
    next_decay = tl.load(decay + start * decay_stride + decay_columns, is_decay, 0)
    if beta is not None:
        next_beta = tl.load(beta + start * beta_stride + head)
    decays = tl.zeros(next_decay.shape, tl.float32)
    for token in range(start, stop):
        queries = next_query.to(tl.float32)
        keys = next_key.to(tl.float32)
        written = next_value.to(tl.float32)
        exponents = next_decay.to(tl.float32)
        ahead = tl.minimum(token + 1, stop - 1)  # The next token's loads are under way while this one is computed.
        next_query = tl.load(query + ahead * query_stride + key_columns, is_key, 0)
        next_key = tl.load(key + ahead * key_stride + key_columns, is_key, 0)
        next_value = tl.load(value + ahead * value_stride + value_columns, is_value, 0)
        next_decay = tl.load(decay + ahead * decay_stride + decay_columns, is_decay, 0)
        decays += exponents
        if rates is not None:
            exponents *= own_rates
        running_state *= tl.exp(exponents)
        if beta is not None:
            own_beta = next_beta.to(tl.float32)
            next_beta = tl.load(beta + ahead * beta_stride + head)
            written = own_beta * (written - tl.sum(keys * running_state, 0, keep_dims=True))
        running_state += keys * written
        result = tl.sum(queries * running_state, 0, keep_dims=True)
        tl.store(out + token * (HEADS * VALUE_DIM) + value_columns, result, is_value)
    return running_state, decays


@triton.jit(do_not_specialize=["num_sequences"])
def _scan_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, decay: tl.tensor, decay_stride: tl.tensor,
    beta: tl.tensor, beta_stride: tl.tensor, rates: tl.tensor, state: tl.tensor, state_slots: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_routes: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, MAX_TOKENS: tl.constexpr, ONLY_DECODES: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Scans sequences, with one program for each tile of value columns, head and share of the sequences.

    A sequence has two parts: the tokens before its tail, and any tail. Where the first has more than MAX_TOKENS tokens,
    another kernel must have scanned it already.
    """
    head = tl.program_id(1)
    first = tl.program_id(2)
    key_dims = tl.arange(0, BLOCK_KEY_DIM)[:, None]
    value_dims = tl.program_id(0) * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    entries = (head * KEY_DIM + key_dims) * VALUE_DIM + value_dims
    is_value = value_dims < VALUE_DIM
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    for iteration in range(1 if ONLY_DECODES else tl.cdiv(num_sequences - first, tl.num_programs(2))):
        sequence = first + iteration * tl.num_programs(2)
        if ONLY_DECODES:
            start = sequence
            stop = sequence + 1
        else:
            start = tl.load(query_starts + sequence)
            stop = tl.load(query_starts + sequence + 1)
        for part in range(1 if ONLY_DECODES else 2):
            source, target, tail_length = load_route(state_routes, sequence)
            begin = start
            end = stop if ONLY_DECODES else stop - tail_length
            if part == 1:
                source = target
                target = tl.load(state_slots + sequence).to(tl.int64)
                begin = end
                end = stop
            if (end > begin) & ((end - start <= MAX_TOKENS) | (part == 1)):
                stored_keys = tl.where(tl.load(context_lengths + sequence) > stop - begin, KEY_DIM, 0)
                running_state = tl.load(state + source * SIZE + entries, (key_dims < stored_keys) & is_value, 0)
                running_state, _ = _scan_tokens(
                    running_state, begin, end, head, key_dims, value_dims,
                    out, query, query_stride, key, key_stride, value, value_stride, decay, decay_stride,
                    beta, beta_stride, rates, HEADS, GROUP, KEY_DIM, VALUE_DIM, DECAY_PER_KEY,
                )  # fmt: skip
                tl.store(state + target * SIZE + entries, running_state, (key_dims < KEY_DIM) & is_value)
                if not ONLY_DECODES:
                    tl.debug_barrier()  # Another thread may load these entries for the tail.


def _tile_sizes(key_dim: int) -> tuple[int, int, int]:
    """The key columns, value columns and warps of a program: 32 entries to a thread, in one warp where they fit."""
    keys = triton.next_power_of_2(key_dim)
    values = max(8, min(32, 1024 // keys))
    return keys, values, max(1, min(16, keys * values // 1024))


def scan_token_by_token(scan: ScanOperands, max_tokens: int = 2**30) -> None:
    """Scans all tails, and what comes before a sequence's tail if that is at most `max_tokens` tokens."""
    _, heads, key_dim, value_dim = scan.state.shape
    num_sequences = len(scan.batch.context_lengths)
    tile_keys, tile_values, warps = _tile_sizes(key_dim)
    value_tiles = triton.cdiv(value_dim, tile_values)
    only_decodes = len(scan.out) == num_sequences
    sequence_programs = num_sequences
    if not only_decodes:
        # Most sequences of a padded step are empty. Skipping them in a loop costs less than starting more programs.
        sequence_programs = min(num_sequences, triton.cdiv(_ENOUGH_WARPS, value_tiles * heads * warps))
    _scan_kernel[value_tiles, heads, sequence_programs](
        scan.out, *strided(scan.query, scan.key, scan.value, scan.decay, scan.beta), scan.rates, scan.state,
        scan.batch.state_slots, *scan.sequences,
        **scan.sizes,
        DECAY_PER_KEY=scan.decays_per_key,
        MAX_TOKENS=max_tokens,
        ONLY_DECODES=only_decodes,
        BLOCK_KEY_DIM=tile_keys,
        BLOCK_VALUE_DIM=tile_values,
        num_warps=warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_sequences"])
def _segment_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, decay: tl.tensor, decay_stride: tl.tensor,
    rates: tl.tensor, state: tl.tensor, added: tl.tensor, decay_sums: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_routes: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    IS_FIRST_PASS: tl.constexpr, SEGMENT: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Scans the segments of long sequences side by side, in two passes.

    There is one program for each tile of value columns, head and window of SEGMENT tokens of the step. It takes the
    segments that begin there.

    The first pass stores what each segment but the last adds to the state. A sequence's first segment starts from the
    state itself, so its results are final. For each other segment, the second pass combines what the earlier ones have
    stored, and scans on from there.
    """
    head = tl.program_id(1)
    window = tl.program_id(2)
    key_dims = tl.arange(0, BLOCK_KEY_DIM)[:, None]
    value_dims = tl.program_id(0) * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    is_value = value_dims < VALUE_DIM
    columns = head * VALUE_DIM + value_dims
    entries = (head * KEY_DIM + key_dims) * VALUE_DIM + value_dims
    inside = (key_dims < KEY_DIM) & is_value
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    first, end = sequences_in(window, query_starts, num_sequences, SEGMENT)
    for sequence in range(first, end):
        start = tl.load(query_starts + sequence)
        source, middle, tail_length = load_route(state_routes, sequence)
        stop = tl.load(query_starts + sequence + 1) - tail_length
        begin = chunk_start_in(window, start, SEGMENT)
        is_last = begin + SEGMENT >= stop
        if ~is_last if IS_FIRST_PASS else (begin > start) & (begin < stop):
            stored_state = state + (source if IS_FIRST_PASS else middle) * SIZE + entries
            if IS_FIRST_PASS:
                continues = (begin == start) & (tl.load(context_lengths + sequence) > stop + tail_length - start)
                running_state = tl.load(stored_state, (key_dims < tl.where(continues, KEY_DIM, 0)) & is_value, 0)
            else:
                own_rates = tl.load(rates + entries, inside, -1)
                running_state = tl.zeros(entries.shape, tl.float32)
                for earlier in range((start // SEGMENT).to(tl.int64), window.to(tl.int64)):
                    passed = tl.load(decay_sums + earlier * (HEADS * VALUE_DIM) + columns, is_value, 0)
                    running_state = running_state * tl.exp(own_rates * passed) + tl.load(
                        added + earlier * SIZE + entries, inside, 0
                    )
            running_state, decays = _scan_tokens(
                running_state, begin, tl.minimum(begin + SEGMENT, stop), head, key_dims, value_dims,
                out, query, query_stride, key, key_stride, value, value_stride, decay, decay_stride,
                None, 0, rates, HEADS, GROUP, KEY_DIM, VALUE_DIM, False,
            )  # fmt: skip
            if IS_FIRST_PASS:  # These segments are whole, so no two begin in one window.
                tl.store(added + window.to(tl.int64) * SIZE + entries, running_state, inside)
                tl.store(decay_sums + window * (HEADS * VALUE_DIM) + columns, decays, is_value)
            elif is_last:
                tl.store(stored_state, running_state, inside)


def scan_in_segments(scan: ScanOperands) -> None:
    """Scans sequences up to their tails, where that is more than a segment. It needs `rates` and no `beta`."""
    _, heads, key_dim, value_dim = scan.state.shape
    windows = triton.cdiv(len(scan.out), SEGMENT)
    tile_keys, tile_values, warps = _tile_sizes(key_dim)
    added = scan.state.new_empty(windows, heads, key_dim, value_dim)
    decay_sums = scan.state.new_empty(windows, heads, value_dim)
    for is_first_pass in (True, False):
        _segment_kernel[triton.cdiv(value_dim, tile_values), heads, windows](
            scan.out, *strided(scan.query, scan.key, scan.value, scan.decay), scan.rates, scan.state,
            added, decay_sums, *scan.sequences,
            **scan.sizes,
            IS_FIRST_PASS=is_first_pass,
            SEGMENT=SEGMENT,
            BLOCK_KEY_DIM=tile_keys,
            BLOCK_VALUE_DIM=tile_values,
            num_warps=warps,
        )  # fmt: skip
