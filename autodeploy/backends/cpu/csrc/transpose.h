// Transposes squares of 32-bit words in registers, for the kernels that give each row of a matrix a lane.
#pragma once
#include "simd.h"

INLINE void transpose(uvec square[LANES]) {
  UNROLLED(int distance = 1; distance < LANES; distance *= 2) {
    const ivec is_first = (lane_numbers() & distance) == 0;
    UNROLLED(int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      const uvec change = ((uvec)swapped((vec)square[i], distance) ^ square[i + distance]) & (uvec)is_first;
      square[i + distance] ^= change;
      square[i] ^= (uvec)swapped((vec)change, distance);
    }
  }
}
