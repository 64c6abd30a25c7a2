"""Divides the sequences of a step into tiles of rows, one for each program. The grid needs none of their lengths."""

import triton
import triton.language as tl


def count_tiles(num_tokens: int, num_sequences: int, tile_rows: int) -> int:
    """The number of tiles that is enough for any step with these numbers of tokens and sequences."""
    if num_tokens == num_sequences:
        return num_sequences
    return num_tokens // tile_rows + num_sequences


@triton.jit
def find_tile(
    tile: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor,
    BLOCK_ROWS: tl.constexpr, ONLY_DECODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Finds the sequence that a tile belongs to.

    Returns the sequence, its first token, its number of tokens, and the tile's first row in it. For a tile that is not
    needed, that row is past the sequence's end.
    """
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
