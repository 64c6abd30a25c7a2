"""Triton kernels that scan a prompt in chunks, by matmuls: for Mamba-2 and the delta rule.

Take a chunk's tokens as the rows of Q, K and V, and S as the state before it. `since` is the decay from the chunk's
start through each token, and `until` is the decay from after each token to the chunk's end. Then

    W = V, or with the delta rule W = solved @ (V - (since * K) @ S)
    results = (since * Q) @ S + scores @ W
    S = since[-1] * S + (until * K).T @ W

scores[i, j] is q[i] . k[j] under the decay between the two tokens, for j <= i. `overlaps` is the same of k[i] . k[j],
for j < i, and solved = inverse(I + beta * overlaps) * beta. None of these depends on S, so one kernel finds them for
all chunks at once. A second one then carries S from chunk to chunk.

Every exponent is a sum over the tokens that it spans, and never a difference of two sums. So however strong the decay,
nothing overflows and no digits cancel.
"""

import torch
import triton
import triton.language as tl

from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.backends.cuda.kernels.token_scan import ScanOperands, piece_in, sequences_in

LONGEST_UNCHUNKED = 8  # Tokens. So few would leave most of a chunk empty.
_ENOUGH_PROGRAMS = 512
_STRONGEST_DECAY = tl.constexpr(-8192.0)  # It leaves nothing, as an infinite one does, but can be multiplied by 0.


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr, sums: tl.tensor = None) -> tl.tensor:
    """In the type of `right`, with float32 sums."""
    return tl.dot(left.to(right.dtype), right, sums, input_precision=PRECISION)


@triton.jit
def _load_decays(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    decays = tl.load(addresses, inside, 0).to(tl.float32)
    return tl.where(decays < _STRONGEST_DECAY, _STRONGEST_DECAY, decays)


@triton.jit
def _crosses(rows: tl.tensor, columns: tl.tensor, level: tl.tensor) -> tl.tensor:
    """In a block of 2 << level tokens, whether the row is in the second half and the column in the first."""
    return ((rows ^ columns) >> level == 1) & (rows > columns)


@triton.jit
def _inverse(
    lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Of I plus the part below the diagonal. Blocks on the diagonal double in size, by block substitution."""
    inverse = tl.where(rows == columns, 1.0, tl.where(_crosses(rows, columns, 0), -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(_crosses(rows, columns, level), -lower, 0.0)
        inverse = _dot(_dot(inverse, corners, PRECISION), inverse, PRECISION, inverse)
    return inverse


@triton.jit
def _add_products_by_key(
    scores: tl.tensor, overlaps: tl.tensor, queries: tl.tensor, keys: tl.tensor, decays: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds some key columns to scores and overlaps, where each column has a decay of its own.

    The decay between the two halves of a block splits at its middle into two factors, neither above 1. Each pair of
    tokens lies across the middle of exactly one block.
    """
    scores += tl.where(rows == columns, _dot(queries, tl.trans(keys), PRECISION), 0.0)
    for level in range(LEVELS):
        in_second_half = (rows >> level) % 2 == 1
        to_middle = (rows >> level == columns >> level) & ((columns <= rows) == in_second_half)
        factors = tl.exp(_dot(tl.where(to_middle, 1.0, 0.0), decays, PRECISION))
        decayed = (keys * factors).to(keys.dtype)
        crosses = _crosses(rows, columns, level)
        scores += tl.where(crosses, _dot(queries * factors, tl.trans(decayed), PRECISION), 0.0)
        overlaps += tl.where(crosses, _dot(decayed, tl.trans(decayed), PRECISION), 0.0)
    return scores, overlaps


@triton.jit(do_not_specialize=["num_sequences"])
def _chunk_kernel(
    scores: tl.tensor, solved: tl.tensor, since: tl.tensor, until: tl.tensor,
    query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    decay: tl.tensor, decay_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor,
    query_starts: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, SHORTEST: tl.constexpr, PRECISION: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each window of the step's tokens and each head. It takes the chunks that begin there."""
    narrow: tl.constexpr = scores.dtype.element_ty
    window = tl.program_id(0)
    head = tl.program_id(1)
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    first, end = sequences_in(window, query_starts, num_sequences, CHUNK)
    for sequence in tl.range(first, end, disable_licm=True):
        start = tl.load(query_starts + sequence)
        stop = tl.load(query_starts + sequence + 1)
        begin = piece_in(window, start, CHUNK)
        if (stop - start >= SHORTEST) & (begin < stop):
            tokens = begin.to(tl.int64) + rows
            exists = rows < stop - begin
            places, through = tokens * HEADS + head, tl.where(columns <= rows, 1.0, 0.0)  # It sums rows up to each.
            own_scores = tl.zeros([CHUNK, CHUNK], tl.float32)
            overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
            for first_dim in range(0, KEY_DIM, BLOCK_KEY_DIM):
                dims = first_dim + tl.arange(0, BLOCK_KEY_DIM)[None, :]
                key_columns = head // GROUP * KEY_DIM + dims
                is_key = exists & (dims < KEY_DIM)
                queries = tl.load(query + tokens * query_stride + key_columns, is_key, 0).to(narrow)
                keys = tl.load(key + tokens * key_stride + key_columns, is_key, 0).to(narrow)
                if DECAY_PER_KEY:
                    by_key = _load_decays(decay + tokens * decay_stride + head * KEY_DIM + dims, is_key).to(narrow)
                    tl.store(since + places * KEY_DIM + dims, tl.exp(_dot(through, by_key, PRECISION)), is_key)
                    tl.store(until + places * KEY_DIM + dims, tl.exp(_dot(1 - through, by_key, PRECISION)), is_key)
                    own_scores, overlaps = _add_products_by_key(
                        own_scores, overlaps, queries, keys, by_key, rows, columns, LEVELS, PRECISION
                    )
                else:
                    own_scores = _dot(queries, tl.trans(keys), PRECISION, own_scores)
                    overlaps = _dot(keys, tl.trans(keys), PRECISION, overlaps)
            if not DECAY_PER_KEY:
                decays = _load_decays(decay + tokens * decay_stride + head, exists)
                later = tl.where(rows > columns, decays, 0.0)
                tl.store(since + places, tl.exp(tl.cumsum(decays, 0)), exists)
                tl.store(until + places, tl.exp(tl.sum(later, 0))[:, None], exists)
                between = through * tl.exp(_dot(through, later.to(narrow), PRECISION))
                own_scores = own_scores * between
                overlaps = overlaps * between
            tl.store(scores + places * CHUNK + columns, own_scores, exists)
            if beta is not None:
                shares = tl.load(beta + tokens * beta_stride + head, exists, 0).to(tl.float32)
                inverse = _inverse(shares * overlaps, rows, columns, LEVELS, PRECISION)
                tl.store(solved + places * CHUNK + columns, inverse * tl.trans(shares), exists)


@triton.jit(do_not_specialize=["num_sequences"])
def _carry_kernel(
    out: tl.tensor, scores: tl.tensor, solved: tl.tensor, since: tl.tensor, until: tl.tensor,
    query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, state: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_slots: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, SHORTEST: tl.constexpr, PRECISION: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of value columns, head and share of the sequences.

    It holds S and W transposed. Each is then the left operand of its matmuls, which can stay in registers.
    """
    narrow: tl.constexpr = scores.dtype.element_ty
    head = tl.program_id(1)
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    dims = tl.arange(0, BLOCK_KEY_DIM)[None, :]
    value_dims = tl.program_id(0) * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[:, None]
    key_columns = head // GROUP * KEY_DIM + dims
    value_columns = head * VALUE_DIM + value_dims
    entries = (head * KEY_DIM + dims) * VALUE_DIM + value_dims
    is_value = value_dims < VALUE_DIM
    for sequence in tl.range(tl.program_id(2), num_sequences, tl.num_programs(2), disable_licm=True):
        start = tl.load(query_starts + sequence)
        stop = tl.load(query_starts + sequence + 1)
        if stop - start >= SHORTEST:
            kept = state + tl.load(state_slots + sequence).to(tl.int64) * (HEADS * KEY_DIM * VALUE_DIM)
            kept_keys = tl.where(tl.load(context_lengths + sequence) > stop - start, KEY_DIM, 0)
            memory = tl.load(kept + entries, (dims < kept_keys) & is_value, 0)
            for begin in range(start.to(tl.int64), stop.to(tl.int64), CHUNK):
                count = tl.minimum(stop - begin, CHUNK).to(tl.int32)
                is_key = (rows < count) & (dims < KEY_DIM)
                place = begin * HEADS + head
                queries = tl.load(query + begin * query_stride + (rows * query_stride + key_columns), is_key, 0)
                keys = tl.load(key + begin * key_stride + (rows * key_stride + key_columns), is_key, 0)
                queries = queries.to(narrow)
                keys = keys.to(narrow)
                values = value + begin * value_stride
                is_written = is_value & (columns < count)
                written = tl.load(values + (columns * value_stride + value_columns), is_written, 0).to(tl.float32)
                if DECAY_PER_KEY:
                    factors = rows * (HEADS * KEY_DIM) + dims
                    by_key = tl.load(since + place * KEY_DIM + factors, is_key, 0)
                    queries = (queries * by_key).to(narrow)
                    reading = (keys * by_key).to(narrow)
                    keys = (keys * tl.load(until + place * KEY_DIM + factors, is_key, 0)).to(narrow)
                    whole = tl.load(since + (place + (count - 1) * HEADS) * KEY_DIM + dims, dims < KEY_DIM, 0)
                    own_since = 1.0
                    own_until = 1.0
                else:  # One factor for each token can as well go on the other operand, which is in registers.
                    own_since = tl.load(since + place + columns * HEADS, columns < count, 0)
                    own_until = tl.load(until + place + columns * HEADS, columns < count, 0)
                    reading = keys
                    whole = tl.load(since + place + (count - 1) * HEADS)
                pairs = rows * (HEADS * CHUNK) + columns
                if solved is not None:
                    missing = written - _dot(memory, tl.trans(reading), PRECISION) * own_since
                    own_solved = tl.load(solved + place * CHUNK + pairs, rows < count, 0)
                    written = _dot(missing, tl.trans(own_solved), PRECISION)
                results = _dot(memory, tl.trans(queries), PRECISION) * own_since
                own_scores = tl.load(scores + place * CHUNK + pairs, rows < count, 0)
                results = _dot(written, tl.trans(own_scores), PRECISION, results)
                targets = out + begin * (HEADS * VALUE_DIM) + (columns * (HEADS * VALUE_DIM) + value_columns)
                tl.store(targets, results, is_written)
                memory = _dot(written * own_until, keys, PRECISION, memory * whole)
            # Found anew, or the addresses would fill registers all through the loop.
            kept = state + tl.load(state_slots + sequence).to(tl.int64) * (HEADS * KEY_DIM * VALUE_DIM)
            tl.store(kept + entries, memory, (dims < KEY_DIM) & is_value)


def in_chunks(scan: ScanOperands, has_wgmma: bool) -> None:
    """Takes the sequences that have more than LONGEST_UNCHUNKED tokens, in a scan that `can_chunk`."""
    (_, heads, key_dim, value_dim), tokens = scan.state.shape, len(scan.out)
    # A state can outgrow float16, so TF32 stands in for it. Three TF32 matmuls are as exact as one in float32.
    narrow = torch.bfloat16 if scan.out.dtype == torch.bfloat16 else torch.float32
    key_block = max(16, triton.next_power_of_2(key_dim))
    chunk, value_block = _blocks(scan, key_block, has_wgmma)
    scores = scan.out.new_empty(tokens, heads, chunk, dtype=narrow)
    # On a repeated key, the rounding errors of `solved` would add up through a chunk.
    solved = None if scan.beta is None else torch.empty_like(scores, dtype=torch.float32)
    since, until = (scan.state.new_empty(scan.decay.shape) for _ in range(2))
    shared = scan.sizes | {
        "DECAY_PER_KEY": scan.decays_per_key,
        "SHORTEST": LONGEST_UNCHUNKED + 1,
        "PRECISION": "tf32x3" if scan.out.dtype == torch.float32 else "tf32",
        "CHUNK": chunk,
    }
    sequences = len(scan.batch.context_lengths)
    blocks = triton.cdiv(value_dim, value_block)
    _chunk_kernel[triton.cdiv(tokens, chunk), heads](
        *(scores, solved, since, until, *strided(scan.query, scan.key, scan.decay, scan.beta)),
        *(scan.batch.query_starts, sequences),
        **shared,
        BLOCK_KEY_DIM=min(key_block, 32 if scan.decays_per_key else 4 * chunk),
        LEVELS=chunk.bit_length() - 1,
        num_warps=chunk // 16,
        num_stages=1,
    )
    _carry_kernel[blocks, heads, min(sequences, triton.cdiv(_ENOUGH_PROGRAMS, blocks * heads))](
        *(scan.out, scores, solved, since, until, *strided(scan.query, scan.key, scan.value), scan.state),
        *scan.sequences,
        **shared,
        BLOCK_KEY_DIM=key_block,
        BLOCK_VALUE_DIM=value_block,
        num_warps=4,
        num_stages=1 if scan.out.dtype == torch.float32 else 2,
    )


def _blocks(scan: ScanOperands, key_block: int, has_wgmma: bool) -> tuple[int, int]:
    """The tokens of a chunk and the value columns of a program: as many as registers hold. wgmma needs 64 columns."""
    dtype = scan.out.dtype
    if key_block > 128 or dtype == torch.float32:
        chunk = 16
        columns = 32 if dtype == torch.bfloat16 else 16
    else:
        chunk = 32 if dtype == torch.bfloat16 and not scan.decays_per_key else 16
        columns = 64 if has_wgmma else 32
    return chunk, max(16, min(columns, triton.next_power_of_2(scan.state.shape[3])))


def can_chunk(scan: ScanOperands) -> bool:
    """With wider keys, a program's part of the state would not fit its registers."""
    return scan.rates is None and scan.state.shape[2] <= 256
