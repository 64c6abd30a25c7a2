// Rounds weights to int4 or int8: the kernel of `round_groups` in autodeploy/quantization/quantize.py.
// Each lane takes one row, and no multiply-add is fused, so every instruction set gives the same codes.
#include "kernels.h"
#include "transpose.h"

enum { MAX_GROUP = 64, NL_GROUP = 32 };

// The parabola and the levels are those of autodeploy/quantization/levels.py.
static const float INVERSE_SLOPE = 0.352f;
static const float INVERSE_BEND = 0.0036f;
static const uint8_t NL_MAGNITUDES[16] = {0, 3, 6, 9, 13, 17, 22, 28, 34, 28, 22, 17, 13, 9, 6, 3}; // By code & 15.

INLINE vec inverse(vec scales) { return 1 / choose(scales != 0, scales, splat(1)); }
INLINE vec magnitude(vec v) { return (vec)((ivec)v & 0x7fffffff); }
INLINE svec splat_int16(float x) { return (int16_t)nearest_integers(splat(x))[0] - (svec){0}; }
INLINE svec as_pairs(vec first, vec second) {
  return (svec)(((uvec)nearest_integers(first) & 0xffff) | (uvec)nearest_integers(second) << 16);
}

// The code, before it is rounded. For a NaN it gives any.
INLINE vec code_of(vec scaled, float lowest, const bool is_nonlinear) {
  const vec clamped = smaller(larger(scaled, splat(lowest)), splat(is_nonlinear ? 28 : -lowest - 1));
  return is_nonlinear ? (magnitude(clamped) * -INVERSE_BEND + INVERSE_SLOPE) * clamped : clamped;
}

// The value of the largest magnitude in each lane's group. It is NaN if a value is not finite.
INLINE vec peaks_of(const vec *values, const int size) {
  vec low = values[0];
  vec high = values[0];
  vec sizes = splat(0);
  for (int i = 0; i < size; i++) {
    low = smaller(low, values[i]);
    high = larger(high, values[i]);
    sizes = larger_magnitude(sizes, values[i]);
  }
  return choose(-low > high, low, high) + sizes * 0;
}

// The best scale so far. The squared error is that of the values alone, less the gain.
typedef struct {
  vec scales, gain;
} Best;

INLINE void keep_better(Best *best, vec overlap, vec squares) {
  const vec scales = overlap / larger(squares, splat(1e-20f));
  const vec gain = scales * overlap;
  const ivec is_better = gain > best->gain;
  best->scales = choose(is_better, scales, best->scales);
  best->gain = choose(is_better, gain, best->gain);
}

// Returns the best scale for each lane's group, with evenly spaced codes.
INLINE vec search_even(const Rounding *job, const vec *values, const float *importance, const int size) {
  const float lowest = job->lowest;
  const vec peaks = peaks_of(values, size);
  Best best = {peaks / lowest, splat(0)};
  for (int trial = 0; trial < job->num_factors; trial++) {
    const vec factor = inverse(peaks / (lowest * job->factors[trial]));
    vec overlap = splat(0);
    vec squares = splat(0);
    for (int i = 0; i < size; i++) {
      const vec code = nearest(code_of(values[i] * factor, lowest, false));
      const vec weighted = code * importance[i];
      overlap += weighted * values[i];
      squares += weighted * code;
    }
    keep_better(&best, overlap, squares);
  }
  return best.scales + peaks * 0;
}

// The same with the levels of INT4_NL. It counts in 16 bits, in which a value is its share of the peak times 2^14.
// No factor may be above 1.15 in magnitude, at which the peak's code would be past 8.
INLINE vec search_levels(const Rounding *job, const vec *values, const float *importance) {
  const vec peaks = peaks_of(values, NL_GROUP);
  const vec to_shares = choose(magnitude(peaks) > 1e-30f, 0x1p14f / peaks, splat(0));
  vec most = splat(1e-30f);
  UNROLLED(int i = 0; i < NL_GROUP; i += LANES) most = larger(most, load(importance + i));
  int16_t weights[NL_GROUP];
  const float to_weights = 32767 / max_lanes(most);
  UNROLLED(int i = 0; i < NL_GROUP; i += LANES) store_int16(weights + i, load(importance + i) * to_weights);
  svec shares[NL_GROUP / 2], sizes[NL_GROUP / 2], weighted[NL_GROUP / 2];
  UNROLLED(int i = 0; i < NL_GROUP / 2; i++) {
    shares[i] = as_pairs(values[2 * i] * to_shares, values[2 * i + 1] * to_shares);
    sizes[i] = (shares[i] ^ shares[i] >> 15) - (shares[i] >> 15);
    weighted[i] = multiply_fractions(sizes[i], (svec)splat_bits(weights + 2 * i));
  }
  Best best = {splat(0.5f / job->lowest), splat(0)}; // In units of twice the peak.
  for (int trial = 0; trial < job->num_factors; trial++) {
    const float reach = job->lowest * job->factors[trial]; // The peak, in units of the scale.
    const svec slope = splat_int16(reach * INVERSE_SLOPE * 0x1p11f);
    const svec bend = splat_int16(reach * fabsf(reach) * INVERSE_BEND * 0x1p12f);
    ivec overlap = {0};
    ivec squares = {0};
    UNROLLED(int i = 0; i < NL_GROUP / 2; i++) {
      const svec unrounded = multiply_fractions(slope - multiply_fractions(bend, sizes[i]), shares[i]); // Times 2^10.
      const svec code = multiply_fractions(unrounded, splat_int16(32));
      const svec level = (svec)look_up_bytes((ivec)((code + (code > 7)) & 15), NL_MAGNITUDES);
      overlap = add_int16_products(overlap, level, weighted[i]);
      squares = add_int16_products(squares, level * level, (svec)splat_bits(weights + 2 * i));
      SETTLE(overlap);
      SETTLE(squares);
    }
    if (reach < 0) overlap = -overlap;
    keep_better(&best, __builtin_convertvector(overlap, vec), __builtin_convertvector(squares, vec));
  }
  return best.scales * 2 * peaks;
}

// Reads one group of each of `rows` rows, with a row in each lane. `first` counts the groups before the first.
static void load_group(const Rounding *job, ptrdiff_t first, int rows, vec *values) {
  const int words = job->size * bytes_of(job->type) / 4;
  // The next LANES rows are fetched in the order of memory, which is far quicker than a stream for each row.
  const ptrdiff_t ahead = first + LANES * job->groups + (LANES - 1) * (first % job->groups);
  for (int i = 0; i < LANES * words; i += 16) prefetch(job->values + (ahead * words + i) * 4);
  for (int start = 0; start < words; start += LANES) {
    uvec square[LANES];
    UNROLLED(int lane = 0; lane < LANES; lane++) {
      const char *from = job->values + ((first + min(lane, rows - 1) * (ptrdiff_t)job->groups) * words + start) * 4;
      square[lane] = (uvec)load(from);
    }
    transpose(square);
    if (job->type == FLOAT32) {
      UNROLLED(int i = 0; i < LANES; i++) values[start + i] = (vec)square[i];
    } else if (job->type == BFLOAT16) {
      UNROLLED(int i = 0; i < LANES; i++) {
        values[2 * (start + i)] = (vec)(square[i] << 16);
        values[2 * (start + i) + 1] = (vec)(square[i] & 0xffff0000);
      }
    } else {
      UNROLLED(int i = 0; i < LANES; i++) {
        values[2 * (start + i)] = from_half(__builtin_convertvector(square[i], hvec));
        values[2 * (start + i) + 1] = from_half(__builtin_convertvector(square[i] >> 16, hvec));
      }
    }
  }
}

// One group of each of up to LANES rows.
INLINE void round_group(const Rounding *job, int first_row, int group, const bool is_nonlinear, const int size) {
  const int rows = min(LANES, job->rows - first_row);
  const ptrdiff_t first = (ptrdiff_t)first_row * job->groups + group;
  const float *importance = job->importance + group * size;
  vec values[MAX_GROUP];
  load_group(job, first, rows, values);
  for (int i = 0; i < size; i++) values[i] *= job->gains[group * size + i];
  const vec best = is_nonlinear ? search_levels(job, values, importance) : search_even(job, values, importance, size);
  const hvec scales = to_half(best);
  const vec factor = inverse(from_half(scales));
  for (int lane = 0; lane < rows; lane++) job->scales[first + lane * job->groups] = scales[lane];

  for (int start = 0; start < size; start += 4 * LANES) {
    const int words = LANES < 16 ? LANES : min(LANES, size / 4); // A group has at least 8.
    uvec square[LANES] = {0}; // Each lane of a word gets four of its row's codes.
    for (int i = 0; i < words; i++) {
      UNROLLED(int j = 0; j < 4; j++) {
        const vec code = code_of(values[start + 4 * i + j] * factor, job->lowest, is_nonlinear);
        square[i] |= ((uvec)nearest_integers(code) & 255) << 8 * j;
      }
    }
    transpose(square);
    for (int lane = 0; lane < rows; lane++)
      memcpy(job->codes + (first + lane * job->groups) * size + start, &square[lane], 4 * words);
  }
}

void ad_round_groups(const Rounding *job) {
#pragma omp parallel for collapse(2)
  for (int first_row = 0; first_row < job->rows; first_row += LANES) {
    for (int group = 0; group < job->groups; group++) {
      if (job->is_nonlinear) round_group(job, first_row, group, true, NL_GROUP);
      else round_group(job, first_row, group, false, job->size);
    }
  }
}

void ad_pack_nibbles(const uint16_t *restrict pairs, int64_t count, uint8_t *restrict packed) {
#pragma omp parallel for simd
  for (int64_t i = 0; i < count; i++) packed[i] = ((pairs[i] & 15) | (pairs[i] >> 4 & 0xf0)) ^ 0x88;
}

void ad_unpack_nibbles(const uint8_t *restrict packed, int64_t count, uint16_t *restrict pairs) {
#pragma omp parallel for simd
  for (int64_t i = 0; i < count; i++) pairs[i] = (((packed[i] | packed[i] << 4) & 0x0f0f) + 0x7878) ^ 0x8080;
}
