// All that differs between instruction sets: the vector width, the tile heights and a few primitives.
// Sources are built with -ffp-contract=off, so a sum rounds the same way wherever the compiler inlines it.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef AD_AVX512_SHAPES // A build for tests, which would take minutes to compile with its wide vectors unrolled.
#define UNROLLED for
#else
#define UNROLLED _Pragma("GCC unroll 32") for
#endif

// A tile keeps 2 * TILE_ROWS sums in registers, beside two vectors of weights and one broadcast input.
// Matmuls of int8 keep float sums beside their integer ones, so their tiles have only QUANT_ROWS.
#if defined(AD_AVX512) || defined(AD_AVX512_SHAPES)
#define LANES 16
#define TILE_ROWS 12
#define QUANT_ROWS 6
#elif defined(AD_AVX2)
#define LANES 8
#define TILE_ROWS 6
#define QUANT_ROWS 4
#elif defined(AD_NEON)
#define LANES 4
#define TILE_ROWS 12
#define QUANT_ROWS 4
#else
#define LANES 4
#define TILE_ROWS 5
#define QUANT_ROWS 3
#endif
#define PANEL (2 * LANES)

// Bytes of weights that are fetched as two streams, or 0 for one stream. The gain is measured only for AVX2.
#ifdef AD_AVX2
#define WINDOW 32768
#else
#define WINDOW 0
#endif

// Each is one register, but for the narrower `hvec` (float16 bits), `hvec_signed` and `bvec`, which have LANES entries.
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int16_t hvec_signed __attribute__((vector_size(2 * LANES)));
typedef int16_t svec __attribute__((vector_size(4 * LANES)));
typedef uint16_t u16vec __attribute__((vector_size(4 * LANES)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

#if defined(AD_AVX512)
#include <immintrin.h>
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec from_half(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE hvec to_half(vec v) { return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_AVX2)
#include <immintrin.h>
INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec from_half(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE hvec to_half(vec v) { return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_NEON)
#include <arm_neon.h>
INLINE vec mul_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec larger(vec a, vec b) { return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vec smaller(vec a, vec b) { return (vec)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vec from_half(hvec h) { return (vec)vcvt_f32_f16((float16x4_t)h); }
INLINE hvec to_half(vec v) { return (hvec)vcvt_f16_f32((float32x4_t)v); }
#else
INLINE vec mul_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

INLINE vec from_half(hvec h) {
  uvec bits = __builtin_convertvector(h, uvec);
  uvec magnitude = (bits & 0x7fff) << 13;
  vec finite = (vec)magnitude * 0x1p112f; // Moves the exponent's bias from 15 to 127, subnormals included.
  vec value = choose((ivec)magnitude >= 0x0f800000, (vec)(magnitude | 0x7f800000), finite);
  return (vec)((uvec)value | (bits & 0x8000) << 16);
}

INLINE hvec to_half(vec v) {
  uvec magnitude = (uvec)v & 0x7fffffff;
  vec size = (vec)magnitude;
  uvec normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13; // Ties go to even.
  uvec subnormal = (uvec)(size + 0.5f) & 0x7ff; // At 0.5 a float32 steps by 2^-24, as a subnormal half does.
  uvec special = 0x7c00 | ((uvec)(size != size) & 0x200);
  uvec bits = (uvec)choose(size < 0x1p-14f, (vec)subnormal, choose(size < 65520.0f, (vec)normal, (vec)special));
  return __builtin_convertvector(bits | ((uvec)v >> 16 & 0x8000), hvec);
}
#endif

// `pair_products` multiplies unsigned bytes of `w` by signed bytes of `x`, and adds neighbours into 16 bits, which the
// sums must fit. `sum_pairs` adds neighbours again, into 32 bits.
#if defined(AD_AVX512)
INLINE svec pair_products(ivec w, ivec x) { return (svec)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE ivec sum_pairs(svec v) { return (ivec)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1)); }
INLINE ivec widen_bytes(bvec b) { return (ivec)_mm512_cvtepi8_epi32((__m128i)b); }
#elif defined(AD_AVX2)
INLINE svec pair_products(ivec w, ivec x) { return (svec)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE ivec sum_pairs(svec v) { return (ivec)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
INLINE ivec widen_bytes(bvec b) { return (ivec)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)b)); }
#else
INLINE svec pair_products(ivec w, ivec x) {
  return ((svec)w & 255) * ((svec)((uvec)x << 8) >> 8) + ((svec)w >> 8 & 255) * ((svec)x >> 8);
}
INLINE ivec sum_pairs(svec v) { return ((ivec)((uvec)v << 16) >> 16) + ((ivec)v >> 16); }
INLINE ivec widen_bytes(bvec b) { return __builtin_convertvector(b, ivec); }
#endif

// Replaces each byte, which must be below 16, by that entry of a table.
INLINE ivec look_up_bytes(ivec indices, const uint8_t *table) {
#if defined(AD_AVX512)
  return (ivec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)indices);
#elif defined(AD_AVX2)
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
  return (ivec)_mm256_shuffle_epi8(entries, (__m256i)indices);
#elif defined(AD_NEON)
  return (ivec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  uint8_t bytes[sizeof indices];
  memcpy(bytes, &indices, sizeof bytes);
  for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
  memcpy(&indices, bytes, sizeof bytes);
  return indices;
#endif
}

// Adds to each lane the products of its four bytes of `w` and of `x`.
INLINE ivec add_quad_products(ivec sums, ivec w, ivec x) {
#ifdef AD_VNNI
  return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#else
  return sums + sum_pairs(pair_products(w, x));
#endif
}

// Adds to each lane the products of its two int16 values of `w` and of `x`.
INLINE ivec add_int16_products(ivec sums, svec w, svec x) {
#if defined(AD_VNNI)
  return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#elif defined(AD_AVX512)
  return sums + (ivec)_mm512_madd_epi16((__m512i)w, (__m512i)x);
#elif defined(AD_AVX2)
  return sums + (ivec)_mm256_madd_epi16((__m256i)w, (__m256i)x);
#else
  return sums + ((ivec)((uvec)w << 16) >> 16) * ((ivec)((uvec)x << 16) >> 16) + ((ivec)w >> 16) * ((ivec)x >> 16);
#endif
}

// The products of int16 values, divided by 2^15 and rounded. No factor may be -2^15.
INLINE svec multiply_fractions(svec a, svec b) {
#if defined(AD_AVX512)
  return (svec)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
#elif defined(AD_AVX2)
  return (svec)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#elif defined(AD_NEON)
  return (svec)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b);
#else
  for (int i = 0; i < 2 * LANES; i++) a[i] = (a[i] * b[i] + (1 << 14)) >> 15;
  return a;
#endif
}

// Shifts each int16 right by 0 to 7 bits. The low 7 bits of each must be 0.
INLINE svec shift_down(svec v, svec shift) {
#ifdef AD_AVX2 // It cannot shift int16 values by different counts, but it can look up a factor.
  const __m256i factors = _mm256_shuffle_epi8(_mm256_set1_epi64x(0x0102040810204080), (__m256i)(shift | -256));
  return (v >> 7) * (svec)factors;
#else
  return v >> shift;
#endif
}

// Makes the compiler finish a sum here. It may regroup integer sums, and would keep all their terms alive to do so.
#if defined(AD_AVX512) || defined(AD_AVX2)
#define SETTLE(v) ({ __asm__("" : "+v"(v)); })
#else
#define SETTLE(v) ((void)0)
#endif

// A multiply-add with one factor from memory. AVX-512 broadcasts it within the instruction, which trades an
// instruction for a load. A tile does that for all but its first BROADCAST_ROWS rows, to balance the two.
#define BROADCAST_ROWS 7
INLINE vec mul_add_from(const float *a, vec b, vec c) {
#ifdef AD_AVX512
  __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(b), "m"(*a));
  return c;
#else
  return mul_add(splat(*a), b, c);
#endif
}

INLINE vec load(const void *from) {
  vec v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE vec load_half(const void *from) {
  hvec h;
  memcpy(&h, from, sizeof h);
  return from_half(h);
}

INLINE void prefetch(const void *from) { __builtin_prefetch(from, 0, 2); } // Into the L2 cache.

INLINE void prefetch_to_write(void *to) { __builtin_prefetch(to, 1); }

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE bvec load_bytes(const void *from) {
  bvec b;
  memcpy(&b, from, sizeof b);
  return b;
}

INLINE ivec lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (ivec)load(numbers);
}

// Widens two rows of PANEL bytes to int16, as pairs of one from each. `pairs` gets the two halves of the panel.
INLINE void load_byte_pairs(const char *first, const char *second, svec pairs[2]) {
#if defined(AD_AVX512)
  const uvec lanes = (uvec)lane_numbers();
  const svec places = (svec)(lanes | (lanes + PANEL) << 16);
  const __m512i a = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)first));
  const __m512i b = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)second));
  pairs[0] = (svec)_mm512_permutex2var_epi16(a, (__m512i)places, b);
  pairs[1] = (svec)_mm512_permutex2var_epi16(a, (__m512i)(places + LANES), b);
#elif defined(AD_AVX2)
  const __m128i a = _mm_loadu_si128((const __m128i *)first);
  const __m128i b = _mm_loadu_si128((const __m128i *)second);
  pairs[0] = (svec)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
  pairs[1] = (svec)_mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b));
#else
  UNROLLED(int half = 0; half < 2; half++) {
    const uvec a = (uvec)widen_bytes(load_bytes(first + half * LANES));
    pairs[half] = (svec)((a & 0xffff) | (uvec)widen_bytes(load_bytes(second + half * LANES)) << 16);
  }
#endif
}

// Four bytes, in every lane.
INLINE ivec splat_bits(const void *from) {
  int32_t bits;
  memcpy(&bits, from, sizeof bits);
  return bits - (ivec){0};
}

// `v`, but 0 where `x` is below `floor`.
INLINE vec zero_below(vec x, float floor, vec v) {
#ifdef AD_AVX512
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, splat(floor), _CMP_NLT_UQ), v);
#else
  return (vec)(~(x < floor) & (ivec)v);
#endif
}

// The nearest whole numbers, for values below 2^22. Ties go to even.
INLINE vec nearest(vec v) { return v + 0x1.8p23f - 0x1.8p23f; }

// The same as integers. One that is not finite gives any.
INLINE ivec nearest_integers(vec v) { return (ivec)((uvec)(v + 0x1.8p23f) - 0x4b400000); }

INLINE void store_int16(int16_t *to, vec v) {
  const hvec_signed h = __builtin_convertvector(nearest_integers(v), hvec_signed);
  memcpy(to, &h, sizeof h);
}

// As `store_int16` of two vectors, which are first multiplied by `factor`.
INLINE void store_scaled_int16(int16_t *to, vec low, vec high, float factor) {
#ifdef AD_AVX512
  const __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(low * factor), _mm512_cvtps_epi32(high * factor));
  _mm512_storeu_si512(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
#else
  store_int16(to, low * factor);
  store_int16(to + LANES, high * factor);
#endif
}

// As `store_int16`, but to every second place.
INLINE void store_spaced_int16(int16_t *to, vec v) {
#ifdef AD_AVX512
  _mm512_mask_storeu_epi16(to, 0x55555555, (__m512i)nearest_integers(v));
#else
  const ivec integers = nearest_integers(v);
  UNROLLED(int i = 0; i < LANES; i++) to[2 * i] = integers[i];
#endif
}

INLINE void store_bytes(int8_t *to, vec v) {
#ifdef AD_AVX512
  const bvec b = (bvec)_mm512_cvtepi32_epi8((__m512i)nearest_integers(v));
#else
  const bvec b = __builtin_convertvector(__builtin_convertvector(nearest_integers(v), hvec_signed), bvec);
#endif
  memcpy(to, &b, sizeof b);
}

// Loads the end of a row: only `count` values are there, and the other lanes read as `fill`.
INLINE vec load_some(const float *from, int count, float fill) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  vec v = splat(fill);
  for (int i = 0; i < count; i++) v[i] = from[i];
  return v;
}

INLINE void store_some(float *to, int count, vec v) {
  if (__builtin_expect(count >= LANES, 1)) store(to, v);
  else if (count > 0) memcpy(to, &v, count * sizeof(float));
}

// Stores the lanes with low <= value < high, and returns their number. It may overwrite a whole vector.
INLINE int store_between(float *to, vec v, float low, float high) {
#ifdef AD_AVX512
  const __mmask16 kept =
      _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(v, splat(low), _CMP_GE_OQ), v, splat(high), _CMP_LT_OQ);
  store(to, _mm512_maskz_compress_ps(kept, v));
  return __builtin_popcount(kept);
#else
  int count = 0;
  UNROLLED(int i = 0; i < LANES; i++) {
    to[count] = v[i];
    count += (v[i] >= low) & (v[i] < high);
  }
  return count;
#endif
}

// Lane i takes lane i ^ distance.
#ifdef __clang__
INLINE vec swapped(vec v, const int distance) {
  vec result;
  UNROLLED(int i = 0; i < LANES; i++) result[i] = v[i ^ distance];
  return result;
}
#else
INLINE vec swapped(vec v, const int distance) { return __builtin_shuffle(v, lane_numbers() ^ distance); }
#endif

INLINE float sum_lanes(vec v) {
  UNROLLED(int half = LANES / 2; half; half /= 2) v += swapped(v, half);
  return v[0];
}

INLINE float max_lanes(vec v) {
  UNROLLED(int half = LANES / 2; half; half /= 2) v = larger(v, swapped(v, half));
  return v[0];
}

// The larger of `size` and the absolute value of `v`. Compared by their bits, NaN is the largest of all.
INLINE vec larger_magnitude(vec size, vec v) {
  const ivec bits = (ivec)v & 0x7fffffff;
#if defined(AD_AVX512)
  return (vec)_mm512_max_epi32((__m512i)size, (__m512i)bits);
#elif defined(AD_AVX2)
  return (vec)_mm256_max_epi32((__m256i)size, (__m256i)bits);
#else
  return choose(bits > (ivec)size, (vec)bits, size);
#endif
}

// The largest lane of a result of `larger_magnitude`.
INLINE float max_magnitude(vec sizes) {
  UNROLLED(int half = LANES / 2; half; half /= 2) sizes = larger_magnitude(sizes, swapped(sizes, half));
  return sizes[0];
}
