"""Triton functions that read tiles of a `GpuQuantizedWeight`, which the matmuls and the embedding lookup share."""

import struct

import triton
import triton.language as tl

from autodeploy.quantization import levels
from autodeploy.quantization.kinds import E2M1_LEVELS, ENCODINGS, IQ4_LEVELS
from autodeploy.quantization.quantized_weight import BLOCK

HIGH_BITS_COLUMNS = 128  # A row's high bits are padded to a multiple of so many, so that each row is aligned.
_BLOCK = tl.constexpr(BLOCK)
_HIGH_BITS_COLUMNS = tl.constexpr(HIGH_BITS_COLUMNS)
_SLOPE = tl.constexpr(levels.SLOPE)
_BEND = tl.constexpr(levels.BEND)
_IQ4_LOWER, _IQ4_UPPER = map(tl.constexpr, struct.unpack("<2Q", bytes(level + 128 for level in IQ4_LEVELS)))


@triton.constexpr_function
def bits_of(kind: str) -> int:
    return ENCODINGS[kind].bits


@triton.constexpr_function
def sub_group_of(kind: str) -> int:
    return ENCODINGS[kind].sub_group


@triton.constexpr_function
def _sub_scale_type_of(kind: str) -> str | None:
    return ENCODINGS[kind].sub_scale_type


@triton.constexpr_function
def has_mins(kind: str) -> bool:
    return ENCODINGS[kind].has_mins


@triton.constexpr_function
def is_e2m1(kind: str) -> bool:
    return ENCODINGS[kind].levels == E2M1_LEVELS


@triton.constexpr_function
def is_iq4(kind: str) -> bool:
    return ENCODINGS[kind].levels == IQ4_LEVELS


@triton.constexpr_function
def middle_of(kind: str) -> int:
    """What `split_unsigned` adds to a code or its level."""
    return 128 if ENCODINGS[kind].levels == IQ4_LEVELS else 1 << ENCODINGS[kind].bits - 1


@triton.jit
def load_code_pairs(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor, lanes: tl.tensor,
    KIND: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads unsigned codes as [row, pair of columns], from the column `start` on.

    Each half of a 32-bit word of the result is one code. `lanes` has a 1 in each half.
    """
    HIGH_BITS: tl.constexpr = bits_of(KIND) % 4
    LOW_BITS: tl.constexpr = bits_of(KIND) - HIGH_BITS
    PER_HALF: tl.constexpr = 16 // LOW_BITS
    WORDS: tl.constexpr = COLUMNS // (2 * PER_HALF)
    HIGH_COLUMNS: tl.constexpr = (COLUMNS + _HIGH_BITS_COLUMNS - 1) // _HIGH_BITS_COLUMNS * _HIGH_BITS_COLUMNS
    HIGH_WORDS: tl.constexpr = HIGH_COLUMNS * HIGH_BITS // 32
    firsts = weight.to(tl.pointer_type(tl.uint32)) + rows.to(tl.int64)[:, None] * (WORDS + HIGH_WORDS)
    offsets = tl.multiple_of(start // (2 * PER_HALF), 4) + tl.arange(0, BLOCK_DEPTH // (2 * PER_HALF))[None, :]
    words = tl.load(firsts + offsets, is_row[:, None] & (offsets < WORDS), 0)
    # With this axis made by the reshape, Triton would move the dequantized tile through shared memory.
    runs = tl.reshape(words, [BLOCK_ROWS, BLOCK_DEPTH // (8 * PER_HALF), 4])[:, :, None, :]
    shifts = tl.arange(0, PER_HALF)[None, None, :, None] * LOW_BITS
    pairs = tl.reshape(runs >> shifts, [BLOCK_ROWS, BLOCK_DEPTH // 2]) & (lanes * (2**LOW_BITS - 1))
    if HIGH_BITS:
        COUNT: tl.constexpr = BLOCK_DEPTH * HIGH_BITS // 32
        places = tl.multiple_of(start // _BLOCK * HIGH_BITS, COUNT) + tl.arange(0, COUNT)[None, :]
        high = tl.load(firsts + WORDS + places, is_row[:, None] & (places < HIGH_WORDS), 0)[:, :, None]
        high = high >> (tl.arange(0, 16 // HIGH_BITS)[None, None, :] * HIGH_BITS)
        pairs |= (tl.reshape(high, [BLOCK_ROWS, BLOCK_DEPTH // 2]) << 4) & (lanes * (2**HIGH_BITS - 1 << 4))
    return pairs


@triton.jit
def load_fp8_bits(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the bits of FP8 codes as [row, column], from the column `start` on."""
    columns = start + tl.arange(0, BLOCK_DEPTH)[None, :]
    return tl.load(weight + rows.to(tl.int64)[:, None] * COLUMNS + columns, is_row[:, None] & (columns < COLUMNS), 0)


@triton.jit
def split_halves(words: tl.tensor) -> tl.tensor:
    """Splits each 32-bit word into its halves. That costs no instruction, since they share a register anyway."""
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _iq4_level(code: tl.tensor) -> tl.tensor:
    """The level of the code in the lowest four bits, plus 128."""
    table = tl.where((code & 8) != 0, tl.full([], _IQ4_UPPER, tl.uint64), tl.full([], _IQ4_LOWER, tl.uint64))
    return (table >> (code << 3 & 56).to(tl.uint64)).to(tl.uint32) & 255


@triton.jit
def split_unsigned(pairs: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The codes of `load_code_pairs` one by one, or for IQ4 their levels. Each is too large by the kind's middle."""
    if is_iq4(KIND):
        pairs = _iq4_level(pairs) | _iq4_level(pairs >> 16) << 16
    return split_halves(pairs)


@triton.jit
def e2m1_values(pairs: tl.tensor, lanes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts pairs of FP4 codes to a 16-bit float. Their bits keep their meaning, but for the exponent's bias."""
    bits = (pairs & (lanes * 7)) << (dtype.fp_mantissa_width - 1) | (pairs & (lanes * 8)) << 12
    return split_halves(bits).to(dtype, bitcast=True) * (2.0**126 if dtype == tl.bfloat16 else 2.0**14)


@triton.jit
def _e4m3_values(bits: tl.tensor) -> tl.tensor:
    """Converts FP8 bits to float32, also on Ampere. In a float16, whose exponent has a larger bias, they give 1/256."""
    wide = bits.to(tl.uint16)
    return ((wide & 128) << 8 | (wide & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def levels_of(codes: tl.tensor, SHRINK: tl.constexpr) -> tl.tensor:
    """The levels of `int4_nl` codes. Both are floats of one type, and divided by SHRINK."""
    ROUNDER: tl.constexpr = 1.5 * 2**codes.dtype.fp_mantissa_width / SHRINK  # Floats of this size step by 1 / SHRINK.
    # With separate products and sums, the expression would be too deep for LLVM to keep two values in each register.
    one = tl.full([], 1, codes.dtype)
    steps = tl.fma(tl.abs(codes), one * (_BEND * SHRINK), one * _SLOPE)
    return tl.fma(codes, steps, one * ROUNDER) - ROUNDER


@triton.jit
def load_group_values(
    table: tl.tensor, rows: tl.tensor, is_row: tl.tensor, starts: tl.tensor,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads from a table of [group, row] the entries of the columns `starts`, as [row, start]."""
    groups = starts[None, :] // GROUP_SIZE
    return tl.load(table + groups.to(tl.int64) * ROWS + rows[:, None], is_row[:, None] & (groups < GROUPS), 0)


@triton.jit
def load_scales(
    rows: tl.tensor, is_row: tl.tensor, starts: tl.tensor, scales: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the scales of the columns `starts`, times any sub-scales, as [row, start] in float32."""
    values = load_group_values(scales, rows, is_row, starts, ROWS, GROUPS, GROUP_SIZE).to(tl.float32)
    if sub_scales is not None:
        SIZE: tl.constexpr = sub_group_of(KIND)
        bits = load_group_values(sub_scales, rows, is_row, starts, ROWS, GROUPS * GROUP_SIZE // SIZE, SIZE)
        if _sub_scale_type_of(KIND) == "int8":
            values *= bits.to(tl.float32)
        elif _sub_scale_type_of(KIND) == "float8_e4m3fn":
            values *= _e4m3_values(bits)
        else:  # The least E8M0 scale, 2^-127, counts as 0.
            values *= ((bits.to(tl.int32) & 255) << 23).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_mins(
    rows: tl.tensor, is_row: tl.tensor, starts: tl.tensor, scales: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the mins as `load_scales` does the scales, after which they lie."""
    sub_mins = sub_scales + GROUPS * GROUP_SIZE // sub_group_of(KIND) * ROWS
    return load_scales(rows, is_row, starts, scales + GROUPS * ROWS, sub_mins, KIND, ROWS, GROUPS, GROUP_SIZE)


@triton.jit
def dequantize_tile(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a tile of weights as [row, column] in float32, from the column `start` on. Outside the matrix it is 0."""
    COLUMNS: tl.constexpr = GROUPS * GROUP_SIZE
    LANES: tl.constexpr = 0x00010001
    if KIND == "fp8":
        values = _e4m3_values(load_fp8_bits(rows, is_row, start, weight, COLUMNS, BLOCK_DEPTH))
    else:
        pairs = load_code_pairs(rows, is_row, start, weight, LANES, KIND, COLUMNS, BLOCK_ROWS, BLOCK_DEPTH)
        if is_e2m1(KIND):
            values = e2m1_values(pairs, LANES, tl.float16).to(tl.float32)
        else:
            values = split_unsigned(pairs, KIND).to(tl.float32) - (0 if has_mins(KIND) else middle_of(KIND))
        if KIND == "int4_nl":
            values = levels_of(values, 1)

    SIZE: tl.constexpr = sub_group_of(KIND)
    starts = start + tl.arange(0, BLOCK_DEPTH // SIZE) * SIZE
    grouped = tl.reshape(values, [BLOCK_ROWS, BLOCK_DEPTH // SIZE, SIZE])
    if zeros is not None:
        grouped -= load_group_values(zeros, rows, is_row, starts, ROWS, GROUPS, GROUP_SIZE).to(tl.float32)[:, :, None]
    grouped *= load_scales(rows, is_row, starts, scales, sub_scales, KIND, ROWS, GROUPS, GROUP_SIZE)[:, :, None]
    if has_mins(KIND):
        grouped -= load_mins(rows, is_row, starts, scales, sub_scales, KIND, ROWS, GROUPS, GROUP_SIZE)[:, :, None]
    return tl.reshape(grouped, [BLOCK_ROWS, BLOCK_DEPTH])
