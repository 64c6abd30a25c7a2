// `multiply_part` of matmul_quant.c, on Arm's instructions for int8 dot products (sdot) and matrices (smmla).
// Both multiply signed bytes, so codes of a full byte need no offset. The sums are exact, so they can share a tile.
#pragma once
#include "encodings.h"

INLINE int8x16_t load_signed_quad(const Place *at, int quad, int half, const int type) {
  return (int8x16_t)(load_quad(at, quad, half, type) ^ (ENCODINGS[type].fills_bytes ? (int)0x80808080 : 0));
}

INLINE ivec start_of(const Int8Block *a, int part, const int type) {
  return (ivec)vdupq_n_s32(ENCODINGS[type].offset && !ENCODINGS[type].fills_bytes ? a->starts[part] : 0);
}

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

// Adds the products of one part of a block to dots[row][half].
INLINE void multiply_part(ivec dots[][2], const Int8Block *a, const Place *at, const int part, const int type,
                          const int rows) {
  const int length = BLOCK / parts_of(type);
#ifdef AD_I8MM
  const int paired = rows / 2 * 2;
#else
  const int paired = 0;
#endif
  UNROLLED(int half = 0; half < 2; half++) {
    int32x4_t sums[QUANT_ROWS];
    UNROLLED(int r = 0; r < rows; r++) sums[r] = (int32x4_t)dots[r][half];
    UNROLLED(int r = 0; r < paired; r += 2) exchange_halves(sums + r, sums + r + 1);
    UNROLLED(int i = 0; i < length; i += 16) {
      const int k = part * length + i;
      int8x16_t codes[4];
      UNROLLED(int quad = 0; quad < 4; quad++) codes[quad] = load_signed_quad(at, k / 4 + quad, half, type);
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
