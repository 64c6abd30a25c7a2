"""Cuts the sequences of a step into tiles of rows, one for each program. The grid needs none of their lengths."""

import triton
import triton.language as tl


def count_tiles(tokens: int, sequences: int, block_rows: int) -> int:
    if tokens == sequences:
        return sequences
    return tokens // block_rows + sequences


@triton.jit
def find_tile(
    tile: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor,
    BLOCK_ROWS: tl.constexpr, ONLY_DECODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Its sequence, that one's first token and count of tokens, and its first row there, which may be past the end."""
    if ONLY_DECODES:
        sequence = tile
        first_token = sequence
        count = tile * 0 + 1
        first_row = tile * 0
    else:  # Sequence s owns the tiles from query_starts[s] // BLOCK_ROWS + s on, which are enough.
        sequence = tile * 0
        high = tile * 0 + num_sequences
        while high - sequence > 1:
            middle = (sequence + high) // 2
            reached = tl.load(query_starts + middle) // BLOCK_ROWS + middle <= tile
            sequence = tl.where(reached, middle, sequence)
            high = tl.where(reached, high, middle)
        first_token = tl.load(query_starts + sequence)
        count = tl.load(query_starts + sequence + 1) - first_token
        first_row = (tile - sequence - first_token // BLOCK_ROWS) * BLOCK_ROWS
    return sequence, first_token, count, first_row
