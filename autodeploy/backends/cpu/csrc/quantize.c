// Rounds weights to int4 or int8: the kernel of `round_groups` in autodeploy/quantization/quantize.py.
// Each lane takes one row, and no multiply-add is fused, so every instruction set gives the same codes.
#include "kernels.h"

enum { MAX_GROUP = 64 };

INLINE vec inverse(vec scales) { return 1 / choose(scales != 0, scales, splat(1)); }
INLINE vec magnitude(vec v) { return (vec)((ivec)v & 0x7fffffff); }

// For a NaN it gives any code. The parabolas here and below are those of autodeploy/quantization/levels.py.
INLINE vec code_of(vec scaled, float lowest, const bool is_nonlinear) {
  const vec clamped = smaller(larger(scaled, splat(lowest)), splat(is_nonlinear ? 28 : -lowest - 1));
  return nearest(is_nonlinear ? (magnitude(clamped) * -0.0036f + 0.352f) * clamped : clamped);
}

INLINE vec level_of(vec code, const bool is_nonlinear) {
  return is_nonlinear ? nearest((magnitude(code) * (15.0f / 64) + 37.0f / 16) * code) : code;
}

// Returns the best scale for each lane's group. It is NaN if a value is not finite.
INLINE vec search_scales(const Rounding *job, const vec *values, const float *importance, const bool is_nonlinear) {
  const float lowest = job->lowest;
  vec low = values[0];
  vec high = values[0];
  vec poison = splat(0);
  for (int i = 0; i < job->size; i++) {
    low = smaller(low, values[i]);
    high = larger(high, values[i]);
    poison += values[i] * 0;
  }
  const vec peaks = choose(-low > high, low, high);
  vec best = peaks / lowest;
  vec best_gain = splat(0);
  for (int trial = 0; trial < job->num_factors; trial++) {
    const vec factor = inverse(peaks / (lowest * job->factors[trial]));
    vec overlap = splat(0);
    vec squares = splat(0);
    for (int i = 0; i < job->size; i++) {
      const vec level = level_of(code_of(values[i] * factor, lowest, is_nonlinear), is_nonlinear);
      const vec weighted = level * importance[i];
      overlap += weighted * values[i];
      squares += weighted * level;
    }
    const vec scales = overlap / larger(squares, splat(1e-20f));
    const vec gain = scales * overlap;
    const ivec is_better = gain > best_gain;
    best = choose(is_better, scales, best);
    best_gain = choose(is_better, gain, best_gain);
  }
  return best + poison;
}

// Reads one group of each of `rows` rows, with a row in each lane. `first` counts the groups before the first.
static void load_group(const Rounding *job, ptrdiff_t first, int rows, vec *values) {
  const int words = job->size * bytes_of(job->type) / 4;
  uint32_t transposed[MAX_GROUP][LANES];
  if (rows < LANES) memset(transposed, 0, sizeof transposed);
  for (int lane = 0; lane < rows; lane++) {
    const char *from = job->values + (first + lane * job->groups) * words * 4;
    prefetch(from + 8 * words);
    for (int i = 0; i < words; i++) memcpy(&transposed[i][lane], from + 4 * i, 4);
  }
  for (int i = 0; i < words; i++) {
    const uvec bits = (uvec)load(transposed[i]);
    if (job->type == FLOAT32) {
      values[i] = (vec)bits;
    } else if (job->type == BFLOAT16) {
      values[2 * i] = (vec)(bits << 16);
      values[2 * i + 1] = (vec)(bits & 0xffff0000);
    } else {
      values[2 * i] = from_half(__builtin_convertvector(bits, hvec));
      values[2 * i + 1] = from_half(__builtin_convertvector(bits >> 16, hvec));
    }
  }
}

// One group of each of up to LANES rows.
INLINE void round_group(const Rounding *job, int first_row, int group, const bool is_nonlinear) {
  const int rows = min(LANES, job->rows - first_row);
  const int size = job->size;
  const ptrdiff_t first = (ptrdiff_t)first_row * job->groups + group;
  vec values[MAX_GROUP];
  load_group(job, first, rows, values);
  for (int i = 0; i < size; i++) values[i] *= job->gains[group * size + i];
  const hvec scales = to_half(search_scales(job, values, job->importance + group * size, is_nonlinear));
  const vec factor = inverse(from_half(scales));
  // Each lane of a word gets four of its row's codes.
  uint32_t words[MAX_GROUP / 4][LANES];
  for (int i = 0; i < size; i += 4) {
    uvec word = {0};
    UNROLLED(int j = 0; j < 4; j++) {
      word |= ((uvec)nearest_integers(code_of(values[i + j] * factor, job->lowest, is_nonlinear)) & 255) << 8 * j;
    }
    memcpy(words[i / 4], &word, sizeof word);
  }
  for (int lane = 0; lane < rows; lane++) {
    const ptrdiff_t index = first + lane * job->groups;
    job->scales[index] = scales[lane];
    for (int i = 0; i < size; i += 4) memcpy(job->codes + index * size + i, &words[i / 4][lane], 4);
  }
}

void ad_round_groups(const Rounding *job) {
#pragma omp parallel for collapse(2)
  for (int first_row = 0; first_row < job->rows; first_row += LANES) {
    for (int group = 0; group < job->groups; group++) {
      if (job->is_nonlinear) round_group(job, first_row, group, true);
      else round_group(job, first_row, group, false);
    }
  }
}

void ad_dequantize(const int8_t *codes, const uint16_t *scales, int64_t groups, float *out) {
#pragma omp parallel for
  for (int64_t group = 0; group < groups; group++) {
    const vec scale = from_half(scales[group] - (hvec){0});
    UNROLLED(int i = 0; i < 32; i += LANES) {
      const vec code = __builtin_convertvector(widen_bytes(load_bytes(codes + 32 * group + i)), vec);
      store(out + 32 * group + i, level_of(code, true) * scale);
    }
  }
}
