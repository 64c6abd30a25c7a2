// The float32 matmul microkernel: one tile of sums in registers. It is instantiated for each number of rows and panels,
// and for each type of weight.
#include "kernels.h"

// Loads one k of a panel, as two vectors of float32.
INLINE void load_panel(const char *b, const int type, vec *low, vec *high) {
  if (type == BFLOAT16) { // A bfloat16 is the top half of a float32, so one load and two bit operations widen both.
    uvec pairs = (uvec)load(b);
    *low = (vec)(pairs << 16);
    *high = (vec)(pairs & 0xffff0000);
  } else if (type == FLOAT16) {
    *low = load_half(b);
    *high = load_half(b + 2 * LANES);
  } else if (type == INT8) {
    *low = __builtin_convertvector(widen_bytes(load_bytes(b)), vec);
    *high = __builtin_convertvector(widen_bytes(load_bytes(b + LANES)), vec);
  } else {
    *low = load(b);
    *high = load(b + 4 * LANES);
  }
}

// Adds the products of one k.
INLINE void accumulate(vec sums[][2], const float *a, const char *b, ptrdiff_t panel_step, const int type,
                       const int rows, const int panels) {
  UNROLLED(int p = 0; p < panels; p++) {
    vec low, high;
    load_panel(b + p * panel_step, type, &low, &high);
    UNROLLED(int r = 0; r < rows; r++) {
      vec *pair = sums[p * rows + r];
      if (panels == 1 && r >= BROADCAST_ROWS) {
        pair[0] = mul_add_from(a + r * PANEL, low, pair[0]);
        pair[1] = mul_add_from(a + r * PANEL, high, pair[1]);
      } else {
        vec x = splat(a[r * PANEL]);
        pair[0] = mul_add(x, low, pair[0]);
        pair[1] = mul_add(x, high, pair[1]);
      }
    }
  }
}

// The microkernel itself. `type`, `rows` and `panels` are compile-time constants.
INLINE void multiply_as(const Tile *tile, const int type, const int rows, const int panels) {
  vec sums[TILE_ROWS][2]; // [panel * rows + row]
  UNROLLED(int i = 0; i < panels * rows; i++) {
    sums[i][0] = tile->resume ? load(tile->sums + i * PANEL) : splat(0);
    sums[i][1] = tile->resume ? load(tile->sums + i * PANEL + LANES) : splat(0);
  }
  // A tall tile is bound by the number of instructions, above all on a core that is shared with another thread.
  const int unroll = 2 * rows > TILE_ROWS ? 4 : 1;
  const float *block = tile->a;
  const char *b = tile->b;
  const char *ahead = tile->ahead;
  const ptrdiff_t b_step = tile->b_step;
  const ptrdiff_t panel_step = tile->panel_step;
  const ptrdiff_t ahead_step = tile->ahead_step;
  for (int left = tile->depth; left > 0; left -= PANEL, block += rows * PANEL) {
    const float *a = block;
    const float *end = a + min(left, PANEL);
    for (; unroll > 1 && a <= end - unroll; a += unroll) {
      UNROLLED(int k = 0; k < unroll; k++, b += b_step) {
        if (k % 2 == 0) {
          prefetch(ahead);
          ahead += 2 * ahead_step;
        }
        accumulate(sums, a + k, b, panel_step, type, rows, panels);
      }
    }
#pragma GCC unroll 1
    for (; a < end; a++, b += b_step, ahead += ahead_step) {
      UNROLLED(int p = 0; p < panels; p++) prefetch(ahead + p * panel_step);
      accumulate(sums, a, b, panel_step, type, rows, panels);
    }
  }
  float *out = tile->sums;
  UNROLLED(int i = 0; i < panels * rows; i++) {
    store(out + i * PANEL, sums[i][0]);
    store(out + i * PANEL + LANES, sums[i][1]);
  }
}

INLINE void multiply_type(const Tile *tile, const int type, int rows, int panels) {
#define MULTIPLY(n)                                                                                                    \
  WIDE_PANELS(n) > 1 && panels > 1 ? multiply_as(tile, type, n, WIDE_PANELS(n)) : multiply_as(tile, type, n, 1)
  DISPATCH_ROWS(rows, TILE_ROWS, MULTIPLY)
}

void multiply_tile(const Tile *tile, int type, int rows, int panels) {
  if (type == BFLOAT16) multiply_type(tile, BFLOAT16, rows, panels);
  else if (type == FLOAT16) multiply_type(tile, FLOAT16, rows, panels);
  else if (type == INT8) multiply_type(tile, INT8, rows, panels);
  else multiply_type(tile, FLOAT32, rows, panels);
}

void tile_row(float *tiled, int rows, int row, const float *x, int depth, float scale) {
  for (int k = 0; k < depth; k += LANES)
    store(tiled + (k / PANEL * rows + row) * PANEL + k % PANEL, load_some(x + k, depth - k, 0) * scale);
}
