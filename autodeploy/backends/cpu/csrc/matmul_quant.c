// Matmuls with quantized weights. For all but fp8, each span of an input row is rounded to 8 bits too.
// A span is one or two blocks. Its sum, or that of each of its two parts, is an exact integer. These are added in
// order, so no result depends on the shape of a tile.
#include "encodings.h"

// Each span ends in float operations, which compete with the integer ones. Only the usual int8 has a kernel for 64.
enum { LONG_SPAN = 2 * BLOCK };
INLINE int span_of(const Panels *weight) {
  return weight->type == INT8 && !weight->has_zeros && weight->group % LONG_SPAN == 0 ? LONG_SPAN : BLOCK;
}

ptrdiff_t quant_panel_bytes(const Panels *weight) {
  return (ptrdiff_t)weight->depth / weight->group * sections_of(weight, weight->type).codes +
         (ptrdiff_t)weight->depth / BLOCK * code_bytes(weight->type);
}

// Entries k to k + BLOCK of the input, as the weight's columns take them.
static void take_block(const Panels *weight, const float *x, int k, float *block) {
  if (weight->order) {
    for (int i = 0; i < BLOCK; i++) block[i] = weight->order[k + i] < 0 ? 0 : x[weight->order[k + i]];
  } else {
    for (int i = 0; i < BLOCK; i += LANES) store(block + i, load_some(x + k + i, weight->inputs - k - i, 0));
  }
}

// Without dot products, a 16-bit sum takes every second pair of a part's inputs. This is the largest total that either
// the positive or the negative inputs of such a sum reach.
INLINE vec one_sided_totals(const float *x, const int count) {
  vec positive = splat(0);
  vec negative = splat(0);
  UNROLLED(int i = 0; i < count; i += LANES) {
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
INLINE void round_span(float *x, Int8Block *rounded, int rows, const Encoding *encoding, const int span) {
  vec peaks = splat(0);
  UNROLLED(int i = 0; i < span; i += LANES) peaks = larger_magnitude(peaks, load(x + i));
#if !defined(AD_VNNI) && !defined(AD_DOTPROD)
  if (encoding->fills_bytes) { // The sum of each pair of codes is in range too, so that its products fit 16 bits.
    UNROLLED(int i = 0; i < span; i += LANES) peaks = larger_magnitude(peaks, load(x + i) + swapped(load(x + i), 1));
  } else if (encoding->max_total) { // Rounding adds up to 8 to a total, for which `max_total` leaves room.
    const vec totals = encoding->has_two_parts
                           ? larger(one_sided_totals(x, BLOCK / 2), one_sided_totals(x + BLOCK / 2, BLOCK / 2))
                           : one_sided_totals(x, BLOCK);
    peaks = larger_magnitude(peaks, totals * (127.0f / encoding->max_total));
  }
#endif
  const float peak = max_magnitude(peaks);
  const float factor = 127 / (peak > 1e-30f ? peak : 1e-30f);
  const float scale = peak * (1.0f / 127);
  vec sums[2] = {splat(0), splat(0)};
  UNROLLED(int i = 0; i < span; i += LANES) {
    const vec codes = nearest(load(x + i) * factor);
    store_bytes(rounded[i / BLOCK * rows].codes + i % BLOCK, codes);
    store(x + i, mul_add(codes, splat(-scale), load(x + i)));
    sums[2 * i / span] += codes;
  }
  rounded->scale = encoding->are_levels_doubled ? scale / 2 : scale;
  if (encoding->has_mins) {
    rounded->negated_sum = -scale * sum_lanes(sums[0] + sums[1]);
  } else if (encoding->has_two_parts) {
    UNROLLED(int i = 0; i < 2; i++)
      rounded->starts[i] = isfinite(peak) ? -encoding->offset * (int)sum_lanes(sums[i]) : 0;
  } else {
    rounded->starts[0] = isfinite(peak) ? -encoding->offset * (int)sum_lanes(sums[0] + sums[1]) : 0;
  }
}

INLINE void scale_span(const Panels *weight, int k, float *x, const int span) {
  if (!weight->input_scales) return;
  UNROLLED(int i = 0; i < span; i += LANES) store(x + i, load(x + i) * load(weight->input_scales + k + i));
}

INLINE void tile_spans(const Panels *weight, float *tiled, int rows, int row, const float *x, const int span) {
  const int type = weight->type;
  const Encoding encoding = ENCODINGS[type];
  const int depth = weight->depth;
  Int8Block *rounded = (Int8Block *)tiled + row;
  int k = 0;
  if (weight->terms == 1 && !weight->order) { // The usual case, in which a span stays in registers.
    for (; k + span <= weight->inputs; k += span) {
      float values[LONG_SPAN];
      UNROLLED(int i = 0; i < span; i += LANES) store(values + i, load(x + k + i));
      scale_span(weight, k, values, span);
      round_span(values, rounded + k / BLOCK * rows, rows, &encoding, span);
    }
  }
  for (; k < depth; k += span) {
    float values[LONG_SPAN];
    for (int i = 0; i < span; i += BLOCK) take_block(weight, x, k + i, values + i);
    scale_span(weight, k, values, span);
    if (type == FLOAT8) tile_row(tiled + k * rows, rows, row, values, span, 1);
    for (int term = 0; term < weight->terms; term++)
      round_span(values, rounded + (term * depth + k) / BLOCK * rows, rows, &encoding, span);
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
// What the sum of a part starts from.
INLINE ivec start_of(const Int8Block *a, int part, const int type) {
  return ENCODINGS[type].offset ? splat_bits(a->starts + part) : (ivec){0};
}

// Adds the products of one part of a block to dots[row][half].
INLINE void multiply_part(ivec dots[][2], const Int8Block *a, const Place *at, const int part, const int type,
                          const int rows) {
#ifdef AD_VNNI
  const bool is_narrow = false;
#else
  const bool is_narrow = !ENCODINGS[type].fills_bytes; // Its sums fit 16 bits, or `round_span` has seen to that.
#endif
  const int quads = BLOCK / 4 / parts_of(type);
  u16vec pairs[QUANT_ROWS][2]; // Unsigned, since the codes of an input that is not finite may make them wrap.
  UNROLLED(int r = 0; r < rows; r++) pairs[r][0] = pairs[r][1] = (u16vec){0};
  UNROLLED(int i = 0; i < quads; i++) {
    const int quad = part * quads + i;
    const ivec codes[2] = {load_quad(at, quad, 0, type), load_quad(at, quad, 1, type)};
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

// Adds the products of one span to sums[row][half], and moves `at` past it.
INLINE void multiply_span(vec sums[][2], const Panels *weight, const Int8Block *a, Place *at, const int type,
                          const bool has_zeros, const int span, const int rows) {
  UNROLLED(int part = 0; part < parts_of(type); part++) {
    ivec dots[QUANT_ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = start_of(a + r, part, type);
    multiply_part(dots, a, at, part, type, rows);
    if (span == LONG_SPAN) {
      next_block(at, type);
      multiply_part(dots, a + rows, at, part, type, rows);
    }
    const vec scales[2] = {scales_of(weight, at, part, 0, type), scales_of(weight, at, part, 1, type)};
    const vec mins[2] = {mins_of(at, 0, type), mins_of(at, 1, type)};
    UNROLLED(int i = 0; i < 2 * rows; i++) {
      const int r = i / 2;
      const int half = i % 2;
      vec dot = __builtin_convertvector(dots[r][half], vec);
      if (has_zeros)
        dot = mul_add(zeros_of(weight, at, half) * (1.0f / ENCODINGS[type].offset), splat(a[r].starts[0]), dot);
      sums[r][half] = mul_add(dot, scales[half] * a[r].scale, sums[r][half]);
      if (ENCODINGS[type].has_mins) sums[r][half] = mul_add(mins[half], splat(a[r].negated_sum), sums[r][half]);
    }
  }
  next_block(at, type);
}

// Multiplies one tile by one panel of integer codes. It passes over the panel once for each term of the input.
INLINE void multiply_integers(const Panels *weight, const Int8Block *a, const char *b, float *out, Prefetcher ahead,
                              const int type, const bool has_zeros, const int span, const int rows) {
  vec sums[QUANT_ROWS][2];
  UNROLLED(int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = splat(0);
  const int spans = weight->group / span;
  const Sections sections = sections_of(weight, type);
  const ptrdiff_t due_for_head = ahead.step * sections.codes >> 6;
  for (int term = 0; term < weight->terms; term++) {
    Place at = {.codes = b};
    int left = 0;
#pragma GCC unroll 1
    for (const Int8Block *end = a + weight->depth / BLOCK * rows; a < end; a += span / BLOCK * rows, left--) {
      if (!left) {
        at = first_block(weight, sections, at.codes, type);
        ahead.due += due_for_head;
        left = spans;
      }
      prefetch_due(&ahead, span / BLOCK * code_bytes(type));
      multiply_span(sums, weight, a, &at, type, has_zeros, span, rows);
    }
  }
  UNROLLED(int i = 0; i < 2 * rows; i++) store(out + i * LANES, sums[i / 2][i % 2]);
}

// Few CPUs multiply 8-bit floats, so each block is widened for the float32 tile.
static void multiply_floats(const Panels *weight, const float *a, const char *b, float *sums, int rows,
                            Prefetcher ahead) {
  const int head_bytes = sections_of(weight, FLOAT8).codes;
  float widened[BLOCK * PANEL];
  memset(sums, 0, rows * PANEL * sizeof(float));
  for (int k = 0; k < weight->depth; k += weight->group) {
    const vec scales[2] = {head_floats(weight, b, 0), head_floats(weight, b, 1)};
    b += head_bytes;
    prefetch_due(&ahead, head_bytes);
    for (int left = weight->group; left > 0; left -= BLOCK, a += rows * BLOCK, b += code_bytes(FLOAT8)) {
      prefetch_due(&ahead, code_bytes(FLOAT8));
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

// Each is a function of its own, since the compiler's time grows faster than a function's size.
#define QUANT_KERNEL(name, type, has_zeros, span)                                                                      \
  static __attribute__((noinline)) void name(const Panels *weight, const float *a, const char *b, float *sums,         \
                                             int rows, Prefetcher ahead) {                                             \
    multiply_as(weight, a, b, sums, rows, ahead, type, has_zeros, span);                                               \
  }
QUANT_KERNEL(multiply_int4, INT4, false, BLOCK)
QUANT_KERNEL(multiply_int4_with_zeros, INT4, true, BLOCK)
QUANT_KERNEL(multiply_int4_nl, INT4_NL, false, BLOCK)
QUANT_KERNEL(multiply_int5, INT5, false, BLOCK)
QUANT_KERNEL(multiply_int8, INT8, false, BLOCK)
QUANT_KERNEL(multiply_int8_with_zeros, INT8, true, BLOCK)
QUANT_KERNEL(multiply_long_spans, INT8, false, LONG_SPAN)
QUANT_KERNEL(multiply_q4_k, Q4_K, false, BLOCK)
QUANT_KERNEL(multiply_q5_k, Q5_K, false, BLOCK)
QUANT_KERNEL(multiply_q6_k, Q6_K, false, BLOCK)
QUANT_KERNEL(multiply_iq4_nl, IQ4_NL, false, BLOCK)
QUANT_KERNEL(multiply_iq4_xs, IQ4_XS, false, BLOCK)
QUANT_KERNEL(multiply_mxfp4, MXFP4, false, BLOCK)
QUANT_KERNEL(multiply_nvfp4, NVFP4, false, BLOCK)

void multiply_quant(const Panels *weight, const float *a, const char *b, float *sums, int rows, Prefetcher ahead) {
  static __typeof__(multiply_quant) *const by_type[] = {
      [FLOAT8] = multiply_floats, [INT4] = multiply_int4,     [INT4_NL] = multiply_int4_nl, [INT5] = multiply_int5,
      [INT8] = multiply_int8,     [Q4_K] = multiply_q4_k,     [Q5_K] = multiply_q5_k,       [Q6_K] = multiply_q6_k,
      [IQ4_NL] = multiply_iq4_nl, [IQ4_XS] = multiply_iq4_xs, [MXFP4] = multiply_mxfp4,     [NVFP4] = multiply_nvfp4,
  };
  if (weight->has_zeros && weight->type == INT4) multiply_int4_with_zeros(weight, a, b, sums, rows, ahead);
  else if (weight->has_zeros && weight->type == INT8) multiply_int8_with_zeros(weight, a, b, sums, rows, ahead);
  else if (span_of(weight) == LONG_SPAN) multiply_long_spans(weight, a, b, sums, rows, ahead);
  else by_type[weight->type](weight, a, b, sums, rows, ahead);
}

// The values of one column of a block, in units of their scales.
static void look_up_codes(const Place *at, int column, int type, float *values) {
  const Encoding *encoding = ENCODINGS + type;
  const int half = column / LANES;
  const int lane = column % LANES;
  if (type == FLOAT8) {
    for (int i = 0; i < BLOCK; i++) values[i] = load_float8(at->codes + i * PANEL + half * LANES)[lane];
    return;
  }
  for (int quad = 0; quad < BLOCK / 4; quad++) {
    const int bytes = load_quad(at, quad, half, type)[lane];
    for (int i = 0; i < 4; i++)
      values[4 * quad + i] = ((bytes >> 8 * i & 255) - encoding->offset) * (encoding->are_levels_doubled ? 0.5f : 1);
  }
}

void look_up_quantized(const Panels *table, ptrdiff_t id, float *out) {
  const int type = table->type;
  const int half = id % PANEL / LANES;
  const int lane = id % LANES;
  Place at = {.codes = (const char *)table->data + id / PANEL * quant_panel_bytes(table)};
  for (int k = 0; k < table->depth; k += BLOCK, next_block(&at, type)) {
    if (k % table->group == 0) at = first_block(table, sections_of(table, type), at.codes, type);
    const float zero = zeros_of(table, &at, half)[lane];
    const float least = mins_of(&at, half, type)[lane];
    const float scales[2] = {scales_of(table, &at, 0, half, type)[lane],
                             scales_of(table, &at, parts_of(type) - 1, half, type)[lane]};
    float values[BLOCK];
    look_up_codes(&at, id % PANEL, type, values);
    for (int i = 0; i < BLOCK; i++) {
      const int input = table->order ? table->order[k + i] : k + i;
      if (input >= 0 && input < table->inputs) out[input] = (values[i] - zero) * scales[2 * i / BLOCK] - least;
    }
  }
}
