// Matmuls with int4, int8 and fp8 weights. For integer codes, each span of an input row is rounded to 8 bits too.
// A span is one or two blocks. Its sum is an exact integer, and spans are added in order, so no result depends on the
// shape of a tile.
#include "matmul.h"

// The levels of INT4_NL (see autodeploy/quantization/levels.py), with its offset added.
static const uint8_t NL_LEVELS[16] = {0, 6, 12, 17, 21, 25, 28, 31, 34, 37, 40, 43, 47, 51, 56, 62};

// What makes a code, or its level, unsigned.
INLINE int offset_of(int type) { return type == INT4 ? 8 : type == INT4_NL ? 34 : 128; }
// The scales and zeros that precede the codes of each group.
INLINE int head_bytes(const Panels *weight) { return PANEL * (bytes_of(weight->scale_type) + 2 * weight->has_zeros); }
INLINE int block_bytes(int type) { return BLOCK * PANEL / (has_4_bits(type) ? 2 : 1); }

// Each span ends in float operations, which compete with the integer ones. Only the usual int8 has a kernel for 64.
enum { LONG_SPAN = 2 * BLOCK };
INLINE int span_of(const Panels *weight) {
  return weight->type == INT8 && !weight->has_zeros && weight->group % LONG_SPAN == 0 ? LONG_SPAN : BLOCK;
}

ptrdiff_t quant_panel_bytes(const Panels *weight) {
  return (ptrdiff_t)weight->depth / weight->group * head_bytes(weight) +
         (ptrdiff_t)weight->depth / BLOCK * block_bytes(weight->type);
}

// The scales and zeros of one half of a panel.
INLINE vec scales_of(const Panels *weight, const char *head, int half) {
  return weight->scale_type == FLOAT16 ? load_half(head + half * 2 * LANES) : load(head + half * 4 * LANES);
}
INLINE vec zeros_of(const Panels *weight, const char *head, int half) {
  return weight->has_zeros ? load_half(head + PANEL * bytes_of(weight->scale_type) + half * 2 * LANES) : splat(0);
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

// Without dot products, a 16-bit sum takes every second pair of a block's inputs. This is the largest total that either
// the positive or the negative inputs of such a sum reach.
INLINE vec one_sided_totals(const float *x) {
  vec positive = splat(0);
  vec negative = splat(0);
  UNROLLED(int i = 0; i < BLOCK; i += LANES) {
    positive += larger(load(x + i), splat(0));
    negative -= smaller(load(x + i), splat(0));
  }
  UNROLLED(int distance = 1; distance < LANES; distance *= distance == 1 ? 4 : 2) {
    positive += swapped(positive, distance);
    negative += swapped(negative, distance);
  }
  return larger(positive, negative);
}

// Rounds a span to int8, and leaves in `x` what the rounding has lost. The scale is not finite unless all of `x` is.
// Its blocks lie `rows` apart.
INLINE void round_span(float *x, Int8Block *rounded, int rows, int type, const int span) {
  vec peaks = splat(0);
  vec sums = splat(0);
  UNROLLED(int i = 0; i < span; i += LANES) peaks = larger_magnitude(peaks, load(x + i));
#if !defined(AD_VNNI) && !defined(AD_DOTPROD)
  if (type == INT8) { // The sum of each pair of codes is in range too, so that its products with two bytes fit 16 bits.
    UNROLLED(int i = 0; i < span; i += LANES) peaks = larger_magnitude(peaks, load(x + i) + swapped(load(x + i), 1));
  }
  // Such a total stays within 512, or 520 once rounded, whose product with any level fits.
  if (type == INT4_NL) peaks = larger_magnitude(peaks, one_sided_totals(x) * (127.0f / 512));
#endif
  const float peak = max_magnitude(peaks);
  const float factor = 127 / (peak > 1e-30f ? peak : 1e-30f);
  const float scale = peak * (1.0f / 127);
  UNROLLED(int i = 0; i < span; i += LANES) {
    const vec codes = nearest(load(x + i) * factor);
    store_bytes(rounded[i / BLOCK * rows].codes + i % BLOCK, codes);
    store(x + i, mul_add(codes, splat(-scale), load(x + i)));
    sums += codes;
  }
  rounded->scale = scale;
  rounded->start = isfinite(peak) ? -offset_of(type) * (int)sum_lanes(sums) : 0;
}

INLINE void scale_span(const Panels *weight, int k, float *x, const int span) {
  if (!weight->input_scales) return;
  UNROLLED(int i = 0; i < span; i += LANES) store(x + i, load(x + i) * load(weight->input_scales + k + i));
}

INLINE void tile_spans(const Panels *weight, float *tiled, int rows, int row, const float *x, const int span) {
  const int type = weight->type;
  const int depth = weight->depth;
  Int8Block *rounded = (Int8Block *)tiled + row;
  int k = 0;
  if (weight->terms == 1 && !weight->order) { // The usual case, in which a span stays in registers.
    for (; k + span <= weight->inputs; k += span) {
      float values[LONG_SPAN];
      UNROLLED(int i = 0; i < span; i += LANES) store(values + i, load(x + k + i));
      scale_span(weight, k, values, span);
      round_span(values, rounded + k / BLOCK * rows, rows, type, span);
    }
  }
  for (; k < depth; k += span) {
    float values[LONG_SPAN];
    for (int i = 0; i < span; i += BLOCK) take_block(weight, x, k + i, values + i);
    scale_span(weight, k, values, span);
    if (type == FLOAT8) tile_row(tiled + k * rows, rows, row, values, span, 1);
    for (int term = 0; term < weight->terms; term++)
      round_span(values, rounded + (term * depth + k) / BLOCK * rows, rows, type, span);
  }
}

// Writes one row of input as the weight's kernel takes it: in `terms` int8 terms, or as floats for fp8.
void tile_quant_row(const Panels *weight, float *tiled, int rows, int row, const float *x) {
  if (span_of(weight) == BLOCK) tile_spans(weight, tiled, rows, row, x, BLOCK);
  else tile_spans(weight, tiled, rows, row, x, LONG_SPAN);
}

#ifdef AD_DOTPROD
#include "matmul_quant_arm.h"
#else
// A lane holds four inputs of one column, and for int4 four more above them. They come back unsigned.
INLINE ivec load_quad(const char *b, int quad, int half, const int type) {
  const ivec codes = (ivec)load(b + (2 * (has_4_bits(type) ? quad / 2 : quad) + half) * 4 * LANES);
  if (type == INT8) return codes ^ (int)0x80808080;
  const ivec nibbles = codes >> quad % 2 * 4 & 0x0f0f0f0f;
  return type == INT4_NL ? look_up_bytes(nibbles, NL_LEVELS) : nibbles;
}

// What the sum of a span starts from.
INLINE ivec start_of(const Int8Block *a, const int type) { return splat_bits(&a->start); }

// Adds the products of one block to dots[row][half].
INLINE void multiply_block(ivec dots[][2], const Int8Block *a, const char *b, const int type, const int rows) {
#ifdef AD_VNNI
  const bool is_narrow = false;
#else
  // Eight pairs of products of 4 by 8 bits fit 16 bits. For INT4_NL, `round_span` has seen to that.
  const bool is_narrow = has_4_bits(type);
#endif
  u16vec pairs[QUANT_ROWS][2]; // Unsigned, since the codes of an input that is not finite may make them wrap.
  UNROLLED(int r = 0; r < rows; r++) pairs[r][0] = pairs[r][1] = (u16vec){0};
  UNROLLED(int quad = 0; quad < BLOCK / 4; quad++) {
    const ivec codes[2] = {load_quad(b, quad, 0, type), load_quad(b, quad, 1, type)};
    UNROLLED(int r = 0; r < rows; r++) {
      const ivec x = splat_bits(a[r].codes + 4 * quad);
      UNROLLED(int half = 0; half < 2; half++) {
        if (is_narrow) {
          pairs[r][half] += (u16vec)pair_products(codes[half], x);
          SETTLE(pairs[r][half]);
        } else {
          dots[r][half] = add_quad_products(dots[r][half], codes[half], x);
          SETTLE(dots[r][half]);
        }
      }
    }
  }
  if (is_narrow) {
    UNROLLED(int i = 0; i < 2 * rows; i++) dots[i / 2][i % 2] += sum_pairs((svec)pairs[i / 2][i % 2]);
  }
}
#endif

// Multiplies one tile by one panel of integer codes. It passes over the panel once for each term of the input.
INLINE void multiply_integers(const Panels *weight, const Int8Block *a, const char *b, float *out, Prefetcher ahead,
                              const int type, const bool has_zeros, const int span, const int rows) {
  vec sums[QUANT_ROWS][2];
  UNROLLED(int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = splat(0);
  const Int8Block *end = a + weight->terms * weight->depth / BLOCK * rows;
  const int spans = weight->group / span;
  const int head_size = head_bytes(weight);
  const char *const start = b;
  const char *const stop = b + quant_panel_bytes(weight);
  for (; a < end; b = b == stop ? start : b) {
    const char *head = b;
    b += head_size;
    ahead.due += ahead.step * head_size >> 6;
#pragma GCC unroll 1
    for (int left = spans; left > 0; left--, a += span / BLOCK * rows) {
      prefetch_due(&ahead, span / BLOCK * block_bytes(type));
      ivec dots[QUANT_ROWS][2];
      UNROLLED(int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = start_of(a + r, type);
      UNROLLED(int i = 0; i < span / BLOCK; i++, b += block_bytes(type))
        multiply_block(dots, a + i * rows, b, type, rows);
      const vec scales[2] = {scales_of(weight, head, 0), scales_of(weight, head, 1)};
      UNROLLED(int i = 0; i < 2 * rows; i++) {
        const int r = i / 2;
        const int half = i % 2;
        vec dot = __builtin_convertvector(dots[r][half], vec);
        if (has_zeros) dot = mul_add(zeros_of(weight, head, half) * (1.0f / offset_of(type)), splat(a[r].start), dot);
        sums[r][half] = mul_add(dot, scales[half] * a[r].scale, sums[r][half]);
      }
    }
  }
  UNROLLED(int i = 0; i < 2 * rows; i++) store(out + i * LANES, sums[i / 2][i % 2]);
}

// Few CPUs multiply 8-bit floats, so each block is widened for the float32 tile.
static void multiply_floats(const Panels *weight, const float *a, const char *b, float *sums, int rows,
                            Prefetcher ahead) {
  float widened[BLOCK * PANEL];
  memset(sums, 0, rows * PANEL * sizeof(float));
  for (int k = 0; k < weight->depth; k += weight->group) {
    const vec scales[2] = {scales_of(weight, b, 0), scales_of(weight, b, 1)};
    b += head_bytes(weight);
    prefetch_due(&ahead, head_bytes(weight));
    for (int left = weight->group; left > 0; left -= BLOCK, a += rows * BLOCK, b += block_bytes(FLOAT8)) {
      prefetch_due(&ahead, block_bytes(FLOAT8));
      UNROLLED(int i = 0; i < 2 * BLOCK; i++) store(widened + i * LANES, load_float8(b + i * LANES) * scales[i % 2]);
      Tile tile = {a, (const char *)widened, PANEL * sizeof(float), 0, sums, BLOCK, true, b, 0};
      multiply_tile(&tile, FLOAT32, rows, 1);
    }
  }
}

INLINE void multiply_as(const Panels *weight, const float *a, const char *b, float *sums, int rows, Prefetcher ahead,
                        const int type, const bool has_zeros, const int span) {
#define MULTIPLY(n) multiply_integers(weight, (const Int8Block *)a, b, sums, ahead, type, has_zeros, span, n)
  DISPATCH_ROWS(rows, QUANT_ROWS, MULTIPLY)
}

void multiply_quant(const Panels *weight, const float *a, const char *b, float *sums, int rows, Prefetcher ahead) {
  if (weight->type == FLOAT8) multiply_floats(weight, a, b, sums, rows, ahead);
  else if (weight->type == INT4_NL) multiply_as(weight, a, b, sums, rows, ahead, INT4_NL, false, BLOCK);
  else if (weight->type == INT4 && weight->has_zeros) multiply_as(weight, a, b, sums, rows, ahead, INT4, true, BLOCK);
  else if (weight->type == INT4) multiply_as(weight, a, b, sums, rows, ahead, INT4, false, BLOCK);
  else if (weight->has_zeros) multiply_as(weight, a, b, sums, rows, ahead, INT8, true, BLOCK);
  else if (span_of(weight) == BLOCK) multiply_as(weight, a, b, sums, rows, ahead, INT8, false, BLOCK);
  else multiply_as(weight, a, b, sums, rows, ahead, INT8, false, LONG_SPAN);
}

// The value of one input and column of a group, whose codes are at `b`, in units of its scale.
static float look_up_code(int type, const char *b, int input, int column) {
  if (type == FLOAT8) return load_float8(b + input * PANEL + column / LANES * LANES)[column % LANES];
  if (type == INT8) return (int8_t)b[(input / 4 * PANEL + column) * 4 + input % 4];
  const int nibble = b[(input / 8 * PANEL + column) * 4 + input % 4] >> (input & 4) & 15;
  return (type == INT4_NL ? NL_LEVELS[nibble] : nibble) - offset_of(type);
}

void look_up_quantized(const Panels *table, ptrdiff_t id, float *out) {
  const char *b = (const char *)table->data + id / PANEL * quant_panel_bytes(table);
  const int column = id % PANEL;
  const int half = column / LANES;
  const int lane = column % LANES;
  for (int k = 0; k < table->depth; k += table->group) {
    const float scale = scales_of(table, b, half)[lane];
    const float zero = zeros_of(table, b, half)[lane];
    b += head_bytes(table);
    for (int i = 0; i < table->group; i++) {
      const int input = table->order ? table->order[k + i] : k + i;
      const float code = look_up_code(table->type, b, i, column);
      if (input >= 0 && input < table->inputs) out[input] = (code - zero) * scale;
    }
    b += table->group / BLOCK * block_bytes(table->type);
  }
}
