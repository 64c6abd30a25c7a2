// Rounding of floats to int16 codes under a scale, for matmuls and the KV cache.
// By the Cauchy-Schwarz inequality, the dot product of codes with a norm below 2^15 and codes with a norm below 2^16
// fits 32 bits, however many they are.
#pragma once
#include "kernels.h"

enum { MAX_NORM = 32740 };      // Rounding adds up to half the root of the count.
enum { MAX_VALUE_CODE = 4095 }; // Of a cached value. 256 of them have a norm below 2^16.

// The scale that gives values with this sum of squares a norm of MAX_NORM. The floor covers squares that underflow.
INLINE float scale_for(vec squares) { return sqrtf(sum_lanes(squares) + 1e-30f) * (1.0f / MAX_NORM); }

// Rounds `x` to codes with a norm below 2^15, and returns their scale, which is not finite unless all of `x` is.
// It writes whole vectors.
INLINE float round_to_int16(int16_t *codes, const float *x, const int count) {
  vec squares = splat(0);
  for (int i = 0; i < count; i += LANES)
    squares = mul_add(load_some(x + i, count - i, 0), load_some(x + i, count - i, 0), squares);
  const float scale = scale_for(squares);
  const float factor = 1 / scale;
  for (int i = 0; i < count; i += LANES) store_int16(codes + i, load_some(x + i, count - i, 0) * factor);
  return scale;
}

// Adds the products of one pair of codes, at `x`, with the two halves of a panel.
INLINE void add_pair(ivec sums[2], svec low, svec high, const int16_t *x) {
  const svec pair = (svec)splat_bits(x);
  sums[0] = add_int16_products(sums[0], low, pair);
  sums[1] = add_int16_products(sums[1], high, pair);
  SETTLE(sums[0]);
  SETTLE(sums[1]);
}
