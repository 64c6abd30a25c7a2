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
from autodeploy.backends.cuda.kernels.token_scan import ScanOperands, chunk_start_in, load_route, sequences_in

MAX_UNCHUNKED_TOKENS = 8  # So few would leave most of a chunk empty.
_ENOUGH_PROGRAMS = 512
_STRONGEST_DECAY = tl.constexpr(-8192.0)  # It leaves nothing, as an infinite one does, but can be multiplied by 0.


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr, sums: tl.tensor = None) -> tl.tensor:
    """A matmul in the type of `right`, which accumulates in float32."""
    return tl.dot(left.to(right.dtype), right, sums, input_precision=PRECISION)


@triton.jit
def _load_decays(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    decays = tl.load(addresses, inside, 0).to(tl.float32)
    return tl.where(decays < _STRONGEST_DECAY, _STRONGEST_DECAY, decays)


@triton.jit
def _crosses(rows: tl.tensor, columns: tl.tensor, level: tl.tensor) -> tl.tensor:
    """In a span of 2 << level tokens, whether the row is in the second half and the column in the first."""
    return ((rows ^ columns) >> level == 1) & (rows > columns)


@triton.jit
def _inverse(
    lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Inverts I plus the part of `lower` below the diagonal.

    The inverted submatrices on the diagonal double in size at each level, by block substitution.
    """
    inverse = tl.where(rows == columns, 1.0, tl.where(_crosses(rows, columns, 0), -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(_crosses(rows, columns, level), -lower, 0.0)
        inverse = _dot(_dot(inverse, corners, PRECISION), inverse, PRECISION, inverse)
    return inverse


@triton.jit
def _add_scores_by_key(
    scores: tl.tensor, overlaps: tl.tensor, queries: tl.tensor, keys: tl.tensor, decays: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds some key columns to scores and overlaps, where each column has a decay of its own.

    The decay between the two halves of a span of tokens splits at its middle into two factors, neither above 1. Each
    pair of tokens lies across the middle of exactly one span.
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
    query_starts: tl.tensor, state_routes: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, MIN_TOKENS: tl.constexpr, PRECISION: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `scores`, `solved`, `since` and `until` for all chunks.

    There is one program for each head and window of CHUNK tokens of the step. It takes the chunks that begin there.
    """
    dot_dtype: tl.constexpr = scores.dtype.element_ty
    window = tl.program_id(0)
    head = tl.program_id(1)
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    first, end = sequences_in(window, query_starts, num_sequences, CHUNK)
    for sequence in tl.range(first, end, disable_licm=True):
        start = tl.load(query_starts + sequence)
        _, _, tail_length = load_route(state_routes, sequence)
        stop = tl.load(query_starts + sequence + 1) - tail_length
        begin = chunk_start_in(window, start, CHUNK)
        if (stop - start >= MIN_TOKENS) & (begin < stop):
            tokens = begin.to(tl.int64) + rows
            exists = rows < stop - begin
            offsets = tokens * HEADS + head
            through = tl.where(columns <= rows, 1.0, 0.0)  # A dot with it sums the rows up to each row.
            own_scores = tl.zeros([CHUNK, CHUNK], tl.float32)
            overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
            for first_dim in range(0, KEY_DIM, BLOCK_KEY_DIM):
                dims = first_dim + tl.arange(0, BLOCK_KEY_DIM)[None, :]
                key_columns = head // GROUP * KEY_DIM + dims
                is_key = exists & (dims < KEY_DIM)
                queries = tl.load(query + tokens * query_stride + key_columns, is_key, 0).to(dot_dtype)
                keys = tl.load(key + tokens * key_stride + key_columns, is_key, 0).to(dot_dtype)
                if DECAY_PER_KEY:
                    by_key = _load_decays(decay + tokens * decay_stride + head * KEY_DIM + dims, is_key).to(dot_dtype)
                    tl.store(since + offsets * KEY_DIM + dims, tl.exp(_dot(through, by_key, PRECISION)), is_key)
                    tl.store(until + offsets * KEY_DIM + dims, tl.exp(_dot(1 - through, by_key, PRECISION)), is_key)
                    own_scores, overlaps = _add_scores_by_key(
                        own_scores, overlaps, queries, keys, by_key, rows, columns, LEVELS, PRECISION
                    )
                else:
                    own_scores = _dot(queries, tl.trans(keys), PRECISION, own_scores)
                    overlaps = _dot(keys, tl.trans(keys), PRECISION, overlaps)
            if not DECAY_PER_KEY:
                decays = _load_decays(decay + tokens * decay_stride + head, exists)
                later = tl.where(rows > columns, decays, 0.0)
                tl.store(since + offsets, tl.exp(tl.cumsum(decays, 0)), exists)
                tl.store(until + offsets, tl.exp(tl.sum(later, 0))[:, None], exists)
                between = through * tl.exp(_dot(through, later.to(dot_dtype), PRECISION))
                own_scores = own_scores * between
                overlaps = overlaps * between
            tl.store(scores + offsets * CHUNK + columns, own_scores, exists)
            if beta is not None:
                betas = tl.load(beta + tokens * beta_stride + head, exists, 0).to(tl.float32)
                inverse = _inverse(betas * overlaps, rows, columns, LEVELS, PRECISION)
                tl.store(solved + offsets * CHUNK + columns, inverse * tl.trans(betas), exists)


@triton.jit(do_not_specialize=["num_sequences"])
def _carry_kernel(
    out: tl.tensor, scores: tl.tensor, solved: tl.tensor, since: tl.tensor, until: tl.tensor,
    query: tl.tensor, query_stride: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, state: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, state_routes: tl.tensor, num_sequences: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DECAY_PER_KEY: tl.constexpr, MIN_TOKENS: tl.constexpr, PRECISION: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Carries the state through the chunks of each sequence, and writes the results.

    There is one program for each tile of value columns, head and share of the sequences. It holds S and W transposed.
    Each is then the left operand of its matmuls, which can stay in registers.
    """
    dot_dtype: tl.constexpr = scores.dtype.element_ty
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
        source, middle, tail_length = load_route(state_routes, sequence)
        stop = tl.load(query_starts + sequence + 1) - tail_length
        if stop - start >= MIN_TOKENS:
            stored_state = state + source * (HEADS * KEY_DIM * VALUE_DIM)
            stored_keys = tl.where(tl.load(context_lengths + sequence) > stop + tail_length - start, KEY_DIM, 0)
            running_state = tl.load(stored_state + entries, (dims < stored_keys) & is_value, 0)
            for begin in range(start.to(tl.int64), stop.to(tl.int64), CHUNK):
                count = tl.minimum(stop - begin, CHUNK).to(tl.int32)
                is_key = (rows < count) & (dims < KEY_DIM)
                offset = begin * HEADS + head
                queries = tl.load(query + begin * query_stride + (rows * query_stride + key_columns), is_key, 0)
                keys = tl.load(key + begin * key_stride + (rows * key_stride + key_columns), is_key, 0)
                queries = queries.to(dot_dtype)
                keys = keys.to(dot_dtype)
                values = value + begin * value_stride
                is_written = is_value & (columns < count)
                written = tl.load(values + (columns * value_stride + value_columns), is_written, 0).to(tl.float32)
                if DECAY_PER_KEY:
                    factors = rows * (HEADS * KEY_DIM) + dims
                    by_key = tl.load(since + offset * KEY_DIM + factors, is_key, 0)
                    queries = (queries * by_key).to(dot_dtype)
                    reading = (keys * by_key).to(dot_dtype)
                    keys = (keys * tl.load(until + offset * KEY_DIM + factors, is_key, 0)).to(dot_dtype)
                    whole = tl.load(since + (offset + (count - 1) * HEADS) * KEY_DIM + dims, dims < KEY_DIM, 0)
                    own_since = 1.0
                    own_until = 1.0
                else:  # One factor for each token can as well go on the other operand, which is in registers.
                    own_since = tl.load(since + offset + columns * HEADS, columns < count, 0)
                    own_until = tl.load(until + offset + columns * HEADS, columns < count, 0)
                    reading = keys
                    whole = tl.load(since + offset + (count - 1) * HEADS)
                pairs = rows * (HEADS * CHUNK) + columns
                if solved is not None:
                    missing = written - _dot(running_state, tl.trans(reading), PRECISION) * own_since
                    own_solved = tl.load(solved + offset * CHUNK + pairs, rows < count, 0)
                    written = _dot(missing, tl.trans(own_solved), PRECISION)
                results = _dot(running_state, tl.trans(queries), PRECISION) * own_since
                own_scores = tl.load(scores + offset * CHUNK + pairs, rows < count, 0)
                results = _dot(written, tl.trans(own_scores), PRECISION, results)
                targets = out + begin * (HEADS * VALUE_DIM) + (columns * (HEADS * VALUE_DIM) + value_columns)
                tl.store(targets, results, is_written)
                running_state = _dot(written * own_until, keys, PRECISION, running_state * whole)
            # Computed again, or the addresses would fill registers all through the loop.
            source, middle, tail_length = load_route(state_routes, sequence)
            stored_state = state + middle * (HEADS * KEY_DIM * VALUE_DIM)
            tl.store(stored_state + entries, running_state, (dims < KEY_DIM) & is_value)


def scan_in_chunks(scan: ScanOperands, has_wgmma: bool) -> None:
    """Scans sequences up to their tails, where that is more than MAX_UNCHUNKED_TOKENS. `can_chunk(scan)` must hold."""
    _, heads, key_dim, value_dim = scan.state.shape
    num_tokens = len(scan.out)
    dtype = scan.out.dtype
    padded_key_dim = max(16, triton.next_power_of_2(key_dim))
    chunk, tile_columns = _tile_sizes(scan, padded_key_dim, has_wgmma)

    # A state can outgrow float16, so TF32 stands in for it. Three TF32 matmuls are as exact as one in float32.
    dot_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    precision = "tf32x3" if dtype == torch.float32 else "tf32"
    scores = scan.out.new_empty(num_tokens, heads, chunk, dtype=dot_dtype)
    solved = None
    if scan.beta is not None:  # It is float32, since on a repeated key its rounding errors add up through a chunk.
        solved = torch.empty_like(scores, dtype=torch.float32)
    since = scan.state.new_empty(scan.decay.shape)
    until = scan.state.new_empty(scan.decay.shape)
    shared = scan.sizes | {
        "DECAY_PER_KEY": scan.decays_per_key,
        "MIN_TOKENS": MAX_UNCHUNKED_TOKENS + 1,
        "PRECISION": precision,
        "CHUNK": chunk,
    }

    query_starts, _, state_routes, num_sequences = scan.sequences
    max_key_columns = 32 if scan.decays_per_key else 4 * chunk
    _chunk_kernel[triton.cdiv(num_tokens, chunk), heads](
        scores, solved, since, until, *strided(scan.query, scan.key, scan.decay, scan.beta),
        query_starts, state_routes, num_sequences,
        **shared,
        BLOCK_KEY_DIM=min(padded_key_dim, max_key_columns),
        LEVELS=chunk.bit_length() - 1,
        num_warps=chunk // 16,
        num_stages=1,
    )  # fmt: skip

    value_tiles = triton.cdiv(value_dim, tile_columns)
    sequence_programs = min(num_sequences, triton.cdiv(_ENOUGH_PROGRAMS, value_tiles * heads))
    _carry_kernel[value_tiles, heads, sequence_programs](
        scan.out, scores, solved, since, until, *strided(scan.query, scan.key, scan.value), scan.state,
        *scan.sequences,
        **shared,
        BLOCK_KEY_DIM=padded_key_dim,
        BLOCK_VALUE_DIM=tile_columns,
        num_warps=4,
        num_stages=1 if dtype == torch.float32 else 2,
    )  # fmt: skip


def _tile_sizes(scan: ScanOperands, padded_key_dim: int, has_wgmma: bool) -> tuple[int, int]:
    """The tokens of a chunk and the value columns of a program: as many as registers hold. wgmma needs 64 columns."""
    dtype = scan.out.dtype
    if padded_key_dim > 128 or dtype == torch.float32:
        chunk = 16
        columns = 32 if dtype == torch.bfloat16 else 16
    else:
        chunk = 16
        if dtype == torch.bfloat16 and not scan.decays_per_key:
            chunk = 32
        columns = 64 if has_wgmma else 32
    return chunk, max(16, min(columns, triton.next_power_of_2(scan.state.shape[3])))


def can_chunk(scan: ScanOperands) -> bool:
    """Whether these kernels can run the scan.

    Mamba's `rates` do not factor into matmuls. With wider keys, a program's part of the state would not fit its
    registers.
    """
    return scan.rates is None and scan.state.shape[2] <= 256
