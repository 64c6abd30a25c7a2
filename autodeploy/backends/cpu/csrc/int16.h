// Floats as 16-bit integers under a scale. By the Cauchy-Schwarz inequality, the products of codes with a norm below
// 2^15 and codes with a norm below 2^16 have a sum that fits 32 bits, however many they are.
#pragma once
#include "kernels.h"

enum { MAX_NORM = 32740 };      // Rounding adds up to half the root of the count.
enum { MAX_VALUE_CODE = 4095 }; // Of a cached value. 256 of them have a norm below 2^16.

// The floor covers squares that underflow.
INLINE float scale_for(vec squares) { return sqrtf(sum_lanes(squares) + 1e-30f) * (1.0f / MAX_NORM); }

// Writes whole vectors of codes, with a norm below 2^15. Their scale is not finite unless all of `x` is.
INLINE float round_to_words(int16_t *codes, const float *x, const int count) {
  vec squares = splat(0);
  for (int i = 0; i < count; i += LANES) squares = mul_add(load_some(x + i, count - i, 0), load_some(x + i, count - i, 0), squares);
  const float scale = scale_for(squares), factor = 1 / scale;
  for (int i = 0; i < count; i += LANES) store_words(codes + i, load_some(x + i, count - i, 0) * factor);
  return scale;
}

// Adds the products of one pair of codes, at `x`, with the two halves of a panel.
INLINE void add_pair(ivec sums[2], svec low, svec high, const int16_t *x) {
  const svec pair = (svec)splat_bits(x);
  sums[0] = add_word_products(sums[0], low, pair), sums[1] = add_word_products(sums[1], high, pair);
  SETTLE(sums[0]), SETTLE(sums[1]);
}
