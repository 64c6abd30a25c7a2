// All that differs between instruction sets: the vector width, the tile heights and a few primitives.
// Sources are built with -ffp-contract=off, so a sum rounds the same way wherever the compiler inlines it.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

// A tile keeps 2 * TILE_ROWS sums in registers, beside two vectors of weights and one broadcast input.
// Integer products need more registers beside theirs, so their tiles have CODED_ROWS.
#if defined(AD_AVX512) || defined(AD_AVX512_SHAPES)
#define LANES 16
#define TILE_ROWS 12
#define CODED_ROWS 8
#elif defined(AD_AVX2)
#define LANES 8
#define TILE_ROWS 6
#define CODED_ROWS 4
#elif defined(AD_NEON)
#define LANES 4
#define TILE_ROWS 12
#define CODED_ROWS 4
#else
#define LANES 4
#define TILE_ROWS 5
#define CODED_ROWS 3
#endif
#define PANEL (2 * LANES)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int16_t hvec_signed __attribute__((vector_size(2 * LANES)));
typedef int16_t svec __attribute__((vector_size(4 * LANES)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

#if defined(AD_AVX512)
#include <immintrin.h>
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec from_half(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE hvec to_half(vec v) { return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_AVX2)
#include <immintrin.h>
INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec from_half(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE hvec to_half(vec v) { return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_NEON)
#include <arm_neon.h>
INLINE vec mul_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec larger(vec a, vec b) { return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vec from_half(hvec h) { return (vec)vcvt_f32_f16((float16x4_t)h); }
INLINE hvec to_half(vec v) { return (hvec)vcvt_f16_f32((float32x4_t)v); }
#else
INLINE vec mul_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE vec from_half(hvec h) {
  uvec bits = __builtin_convertvector(h, uvec), magnitude = (bits & 0x7fff) << 13;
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

// The products of signed bytes, with neighbours added into 16 bits. No byte of `x` is -128, and for the "small" form
// none of `w` is negative. `sum_pairs` adds neighbours again, into 32 bits.
#if defined(AD_AVX512)
INLINE svec small_pair_products(ivec w, ivec x) { return (svec)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE svec pair_products(ivec w, ivec x) {
  const __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), (__m512i){0}, (__m512i)x);
  return small_pair_products((ivec)_mm512_abs_epi8((__m512i)w), (ivec)flipped);
}
INLINE ivec sum_pairs(svec v) { return (ivec)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1)); }
INLINE ivec widen_bytes(bvec b) { return (ivec)_mm512_cvtepi8_epi32((__m128i)b); }
#elif defined(AD_AVX2)
INLINE svec small_pair_products(ivec w, ivec x) { return (svec)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE svec pair_products(ivec w, ivec x) {
  return small_pair_products((ivec)_mm256_abs_epi8((__m256i)w), (ivec)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}
INLINE ivec sum_pairs(svec v) { return (ivec)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
INLINE ivec widen_bytes(bvec b) { return (ivec)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)b)); }
#else
INLINE svec even_bytes(ivec v) { return (svec)((uvec)v << 8) >> 8; }
INLINE svec pair_products(ivec w, ivec x) { return even_bytes(w) * even_bytes(x) + ((svec)w >> 8) * ((svec)x >> 8); }
INLINE svec small_pair_products(ivec w, ivec x) { return pair_products(w, x); }
INLINE ivec sum_pairs(svec v) { return ((ivec)((uvec)v << 16) >> 16) + ((ivec)v >> 16); }
INLINE ivec widen_bytes(bvec b) { return __builtin_convertvector(b, ivec); }
#endif

// Adds to each lane the products of its four unsigned bytes of `w` and its four signed bytes of `x`.
#ifdef AD_VNNI
INLINE ivec add_quad_products(ivec sums, ivec w, ivec x) {
  return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
}
#endif

// Integer sums may be regrouped, and the compiler would keep all their terms alive to do so.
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

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE bvec load_bytes(const void *from) {
  bvec b;
  memcpy(&b, from, sizeof b);
  return b;
}

// The nearest whole numbers, for values below 2^22. Ties go to even.
INLINE vec nearest(vec v) { return v + 0x1.8p23f - 0x1.8p23f; }

// Of whole numbers from -127 to 127.
INLINE void store_bytes(int8_t *to, vec v) {
  const bvec b = __builtin_convertvector(__builtin_convertvector(__builtin_convertvector(v, ivec), hvec_signed), bvec);
  memcpy(to, &b, sizeof b);
}

// The end of a row: only `count` values are there, and the other lanes read as `fill`.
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

INLINE ivec lane_numbers(void) {
  ivec numbers = {0};
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE float sum_lanes(vec v) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) v[i] += v[i + half];
  return v[0];
}

INLINE float max_lanes(vec v) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) v[i] = v[i] > v[i + half] ? v[i] : v[i + half];
  return v[0];
}
