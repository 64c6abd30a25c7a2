// `multiply_block` of matmul_quant.c, on Arm's instructions for int8 dot products (sdot) and matrices (smmla).
// Both multiply signed bytes, so int8 codes need no offset. The sums are exact, so the two can share a tile.
#pragma once
#include "matmul.h"

// A lane holds four inputs of one column. int4 codes come back with their offset.
INLINE int8x16_t load_quad(const char *b, int quad, int half, const int type) {
  const uint8x16_t codes = (uint8x16_t)load(b + (2 * (has_4_bits(type) ? quad / 2 : quad) + half) * 4 * LANES);
  if (type == INT8) return (int8x16_t)codes;
  const ivec nibbles = (ivec)(quad % 2 ? codes >> 4 : codes & 15);
  return (int8x16_t)(type == INT4_NL ? look_up_bytes(nibbles, NL_LEVELS) : nibbles);
}

INLINE ivec start_of(const Int8Block *a, const int type) { return (ivec)vdupq_n_s32(type == INT8 ? 0 : a->start); }

// Adds the products of 16 inputs of one row. `codes` has their four quads.
INLINE int32x4_t add_dot_products(int32x4_t sums, const int8x16_t *codes, int8x16_t x) {
  sums = vdotq_laneq_s32(sums, codes[0], x, 0);
  sums = vdotq_laneq_s32(sums, codes[1], x, 1);
  sums = vdotq_laneq_s32(sums, codes[2], x, 2);
  return vdotq_laneq_s32(sums, codes[3], x, 3);
}

#ifdef AD_I8MM
// Adds the products of 16 inputs of two rows. `upper` and `lower` are each two rows by two columns.
INLINE void add_matrix_products(int32x4_t *upper, int32x4_t *lower, const int8x16_t *codes, int8x16_t x, int8x16_t y) {
  const int8x16_t inputs[2] = {(int8x16_t)vzip1q_s64((int64x2_t)x, (int64x2_t)y),
                               (int8x16_t)vzip2q_s64((int64x2_t)x, (int64x2_t)y)};
  UNROLLED(int i = 0; i < 2; i++) {
    const int32x4_t first = (int32x4_t)codes[2 * i];
    const int32x4_t second = (int32x4_t)codes[2 * i + 1];
    *upper = vmmlaq_s32(*upper, inputs[i], (int8x16_t)vzip1q_s32(first, second));
    *lower = vmmlaq_s32(*lower, inputs[i], (int8x16_t)vzip2q_s32(first, second));
  }
}
#endif

// Turns two rows of four columns into two 2 x 2 matrices, or back.
INLINE void exchange_halves(int32x4_t *a, int32x4_t *b) {
  const int64x2_t first = (int64x2_t)*a;
  const int64x2_t second = (int64x2_t)*b;
  *a = (int32x4_t)vzip1q_s64(first, second);
  *b = (int32x4_t)vzip2q_s64(first, second);
}

// Adds the products of one block to dots[row][half].
INLINE void multiply_block(ivec dots[][2], const Int8Block *a, const char *b, const int type, const int rows) {
#ifdef AD_I8MM
  const int paired = rows / 2 * 2;
#else
  const int paired = 0;
#endif
  UNROLLED(int half = 0; half < 2; half++) {
    int32x4_t sums[QUANT_ROWS];
    UNROLLED(int r = 0; r < rows; r++) sums[r] = (int32x4_t)dots[r][half];
    UNROLLED(int r = 0; r < paired; r += 2) exchange_halves(sums + r, sums + r + 1);
    UNROLLED(int k = 0; k < BLOCK; k += 16) {
      int8x16_t codes[4];
      UNROLLED(int quad = 0; quad < 4; quad++) codes[quad] = load_quad(b, k / 4 + quad, half, type);
#ifdef AD_I8MM
      UNROLLED(int r = 0; r < paired; r += 2) {
        add_matrix_products(sums + r, sums + r + 1, codes, vld1q_s8(a[r].codes + k), vld1q_s8(a[r + 1].codes + k));
      }
#endif
      UNROLLED(int r = paired; r < rows; r++) sums[r] = add_dot_products(sums[r], codes, vld1q_s8(a[r].codes + k));
    }
    UNROLLED(int r = 0; r < paired; r += 2) exchange_halves(sums + r, sums + r + 1);
    UNROLLED(int r = 0; r < rows; r++) dots[r][half] = (ivec)sums[r];
  }
}
