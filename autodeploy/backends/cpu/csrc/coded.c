// Products against quantized weights. For integer codes, each block of an input row is rounded to 8 bits too.
// A block's sum is an exact integer, and blocks are added in order, so no result depends on the shape of a tile.
#include "product.h"

enum { AHEAD = 2048 }; // Bytes by which prefetching leads.

INLINE int head_bytes(const Panels *weight) { return PANEL * (bytes_of(weight->scale_type) + 2 * weight->has_zeros); }
INLINE int block_bytes(int type) { return BLOCK * PANEL / (type == INT4 ? 2 : 1); }

ptrdiff_t coded_panel_bytes(const Panels *weight) {
  return (ptrdiff_t)weight->depth / weight->group * head_bytes(weight) + (ptrdiff_t)weight->depth / BLOCK * block_bytes(weight->type);
}

// The scales and zeros of one half of a panel.
INLINE vec scales_of(const Panels *weight, const char *head, int half) {
  return weight->scale_type == FLOAT16 ? load_half(head + half * 2 * LANES) : load(head + half * 4 * LANES);
}
INLINE vec zeros_of(const Panels *weight, const char *head, int half, const int type) {
  if (!weight->has_zeros) return splat(type == INT4 ? 8 : 0);
  return load_half(head + PANEL * bytes_of(weight->scale_type) + half * 2 * LANES);
}

// With its sign moved up, a float8_e4m3fn is a float16 that is 256 times too small.
INLINE vec load_float8(const char *from) {
  const hvec bits = (hvec)__builtin_convertvector(load_bytes(from), hvec_signed);
  return from_half(bits << 7 & 0xbfff) * 256;
}

// Entries k to k + BLOCK of the input, as the weight's columns take them.
static void take_block(const Panels *weight, const float *x, int k, float *block) {
  if (weight->order) {
    for (int i = 0; i < BLOCK; i++) block[i] = weight->order[k + i] < 0 ? 0 : x[weight->order[k + i]];
  } else {
    for (int i = 0; i < BLOCK; i += LANES) store(block + i, load_some(x + k + i, weight->inputs - k - i, 0));
  }
}

// Leaves in `x` what the rounding has lost.
static void round_block(float *x, Rounded *rounded) {
  vec peaks = splat(0), faults = splat(0), sums = splat(0);
  for (int i = 0; i < BLOCK; i += LANES) {
    peaks = larger(peaks, (vec)((uvec)load(x + i) & 0x7fffffff));
    faults += load(x + i) * 0; // NaN unless all are finite.
  }
  const float peak = max_lanes(peaks), factor = 127 / (peak > 1e-30f ? peak : 1e-30f);
  for (int i = 0; i < BLOCK; i += LANES) {
    const vec codes = nearest(load(x + i) * factor);
    store_bytes(rounded->codes + i, codes);
    store(x + i, mul_add(codes, splat(-peak / 127), load(x + i)));
    sums += codes;
  }
  rounded->scale = peak / 127 + sum_lanes(faults), rounded->negated_sum = -sum_lanes(sums);
}

void tile_coded_row(const Panels *weight, float *tiled, int rows, int row, const float *x) {
  for (int k = 0; k < weight->depth; k += BLOCK) {
    float block[BLOCK];
    take_block(weight, x, k, block);
    if (weight->type == FLOAT8) tile_row(tiled + k * rows, rows, row, block, BLOCK, 1);
    for (int term = 0; term < weight->terms; term++)
      round_block(block, (Rounded *)tiled + (term * weight->depth + k) / BLOCK * rows + row);
  }
}

#define UNROLLED _Pragma("GCC unroll 16") for

INLINE ivec splat_quad(const int8_t *from) {
  int32_t quad;
  memcpy(&quad, from, sizeof quad);
  return quad - (ivec){0};
}

// A lane holds four inputs of one column, and for int4 four more above them.
INLINE ivec load_quad(const char *b, int quad, int half, const int type) {
  const ivec codes = (ivec)load(b + (2 * (type == INT4 ? quad / 2 : quad) + half) * 4 * LANES);
  return type == INT4 ? codes >> quad % 2 * 4 & 0x0f0f0f0f : codes;
}

// dots[row][half] = the sums of one block.
INLINE void multiply_block(ivec dots[][2], const Rounded *a, const char *b, const int type, const int rows) {
#ifdef AD_VNNI
  // The instruction takes unsigned codes, so those of int8 get 128 added, and the sums start lower by what that adds.
  UNROLLED(int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = (type == INT8 ? (int)a[r].negated_sum * 128 : 0) - (ivec){0};
  UNROLLED(int quad = 0; quad < BLOCK / 4; quad++) {
    ivec codes[2];
    UNROLLED(int half = 0; half < 2; half++) codes[half] = load_quad(b, quad, half, type) ^ (type == INT8 ? (int)0x80808080 : 0);
    UNROLLED(int r = 0; r < rows; r++) {
      const ivec x = splat_quad(a[r].codes + 4 * quad);
      UNROLLED(int half = 0; half < 2; half++) dots[r][half] = add_quad_products(dots[r][half], codes[half], x), SETTLE(dots[r][half]);
    }
  }
#else
  svec pairs[CODED_ROWS][2]; // Eight pairs of products of 4 by 8 bits fit 16 bits.
  UNROLLED(int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = (ivec){0}, pairs[r][0] = pairs[r][1] = (svec){0};
  UNROLLED(int quad = 0; quad < BLOCK / 4; quad++) {
    ivec codes[2];
    UNROLLED(int half = 0; half < 2; half++) codes[half] = load_quad(b, quad, half, type);
    UNROLLED(int r = 0; r < rows; r++) {
      const ivec x = splat_quad(a[r].codes + 4 * quad);
      UNROLLED(int half = 0; half < 2; half++) {
        if (type == INT4) pairs[r][half] += small_pair_products(codes[half], x), SETTLE(pairs[r][half]);
        else dots[r][half] += sum_pairs(pair_products(codes[half], x)), SETTLE(dots[r][half]);
      }
    }
  }
  if (type == INT4) UNROLLED(int r = 0; r < rows; r++) dots[r][0] = sum_pairs(pairs[r][0]), dots[r][1] = sum_pairs(pairs[r][1]);
#endif
}

INLINE void multiply_integers(const Panels *weight, const Rounded *a, const char *b, float *sums, const int type,
                              const int rows) {
  for (int k = 0; k < weight->depth; k += weight->group) {
    const char *head = b;
    b += head_bytes(weight);
    for (int left = weight->group; left > 0; left -= BLOCK, a += rows, b += block_bytes(type)) {
      UNROLLED(int line = 0; line < block_bytes(type) + 64; line += 64) __builtin_prefetch(b + AHEAD + line, 0, 2);
      ivec dots[CODED_ROWS][2];
      multiply_block(dots, a, b, type, rows);
      UNROLLED(int half = 0; half < 2; half++) {
        const vec scales = scales_of(weight, head, half), zeros = zeros_of(weight, head, half, type);
        UNROLLED(int r = 0; r < rows; r++) {
          float *sum = sums + r * PANEL + half * LANES;
          const vec dot = mul_add(zeros, splat(a[r].negated_sum), __builtin_convertvector(dots[r][half], vec));
          store(sum, mul_add(dot, scales * a[r].scale, load(sum)));
        }
      }
    }
  }
}

// Few CPUs multiply 8-bit floats, so each block is widened for the float32 tile.
static void multiply_floats(const Panels *weight, const float *a, const char *b, float *sums, int rows) {
  float widened[BLOCK * PANEL];
  for (int k = 0; k < weight->depth; k += weight->group) {
    const vec scales[2] = {scales_of(weight, b, 0), scales_of(weight, b, 1)};
    b += head_bytes(weight);
    for (int left = weight->group; left > 0; left -= BLOCK, a += rows * BLOCK, b += block_bytes(FLOAT8)) {
      UNROLLED(int i = 0; i < 2 * BLOCK; i++) store(widened + i * LANES, load_float8(b + i * LANES) * scales[i % 2]);
      Tile tile = {a, (const char *)widened, PANEL * sizeof(float), 0, sums, BLOCK, true, b + AHEAD, PANEL};
      multiply(&tile, FLOAT32, rows, 1);
    }
  }
}

#define HEIGHT(n)                                                                                                      \
  case n:                                                                                                              \
    if (n <= CODED_ROWS && weight->type == INT4) multiply_integers(weight, (const Rounded *)a, b, sums, INT4, n);      \
    else if (n <= CODED_ROWS) multiply_integers(weight, (const Rounded *)a, b, sums, INT8, n);                         \
    break;

void multiply_coded(const Panels *weight, const float *a, const char *b, float *sums, int rows) {
  memset(sums, 0, rows * PANEL * sizeof(float));
  if (weight->type == FLOAT8) return multiply_floats(weight, a, b, sums, rows);
  for (int term = 0; term < weight->terms; term++, a += weight->depth / BLOCK * rows * (sizeof(Rounded) / sizeof *a))
    switch (rows) { HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6) HEIGHT(7) HEIGHT(8) }
}

void look_up_coded(const Panels *table, ptrdiff_t id, float *out) {
  const char *b = (const char *)table->data + id / PANEL * coded_panel_bytes(table);
  const int column = id % PANEL, half = column / LANES, lane = column % LANES;
  for (int k = 0; k < table->depth; k += table->group) {
    const float scale = scales_of(table, b, half)[lane], zero = zeros_of(table, b, half, table->type)[lane];
    b += head_bytes(table);
    for (int i = 0; i < table->group; i++) {
      const int input = table->order ? table->order[k + i] : k + i;
      const float code = table->type == FLOAT8 ? load_float8(b + i * PANEL + half * LANES)[lane]
                         : table->type == INT8 ? (int8_t)b[(i / 4 * PANEL + column) * 4 + i % 4]
                                               : b[(i / 8 * PANEL + column) * 4 + i % 4] >> (i & 4) & 15;
      if (input >= 0 && input < table->inputs) out[input] = (code - zero) * scale;
    }
    b += table->group / BLOCK * block_bytes(table->type);
  }
}
