// Picks one token for each row of logits, with no sort: the top-k and top-p cut-offs are found by bisection.
#include "functions.h"

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM }; // The columns of `settings`.
enum { FEW = 2048 };

// The first of the largest logits, or -1 when they give no distribution.
static int best_token(const float *logits, int count) {
  vec peaks = splat(-INFINITY);
  ivec indices = {0};
  ivec is_nan = {0};
  for (int i = 0; i < count; i += LANES) {
    vec value = load_some(logits + i, count - i, -INFINITY);
    ivec better = value > peaks;
    indices = (better & i) | (~better & indices);
    peaks = choose(better, value, peaks);
    is_nan |= value != value;
  }
  const float peak = max_lanes(peaks);
  int best = count;
  for (int lane = 0; lane < LANES; lane++) {
    if (is_nan[lane]) return -1;
    if (peaks[lane] == peak) best = min(best, indices[lane] + lane);
  }
  return isfinite(peak) ? best : -1;
}

// Floats as integers that have the same order, and back.
INLINE int32_t flipped(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
INLINE int32_t to_ordered(float value) { return flipped(((ivec)splat(value))[0]); }
INLINE float from_ordered(int32_t ordered) { return ((vec)((ivec){0} + flipped(ordered)))[0]; }

typedef struct {
  int count;
  float sum;
} Tally;

// The count and the sum of the values that reach `floor`, which is not NaN.
INLINE Tally tally(const float *values, int count, float floor) {
  vec sums[4] = {0};
  ivec counts = {0};
  int i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES) UNROLLED(int j = 0; j < 4; j++) {
    const vec value = load(values + i + j * LANES);
    sums[j] += choose(value >= floor, value, splat(0));
    counts -= value >= floor;
  }
  for (; i < count; i += LANES) {
    const vec value = load_some(values + i, count - i, NAN);
    sums[0] += choose(value >= floor, value, splat(0));
    counts -= value >= floor;
  }
  return (Tally){sum_lanes(__builtin_convertvector(counts, vec)), sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]))};
}

static float mass(const float *weights, int count, float floor) { return tally(weights, count, floor).sum; }

// The largest floor from `least` to `most` that keeps `wanted`: so many values, or so much of their sum.
// Once few values are left between the bounds, the search goes on with a copy of those.
INLINE float cut_off(const float *values, int count, float least, float most, float wanted, const bool by_sum) {
  float few[FEW + LANES];
  int64_t low = to_ordered(least);
  int64_t high = (int64_t)to_ordered(most + 0.0f) + 1; // Adding 0 turns -0 into 0.
  Tally from_low = {count, 0};
  Tally from_high = {0, 0};
  for (float kept = 0; high - low > 1;) {
    if (count > FEW && from_low.count - from_high.count <= FEW) {
      int size = 0;
      for (int i = 0; i < count; i += LANES)
        size += store_between(few + size, load_some(values + i, count - i, NAN), from_ordered(low), from_ordered(high));
      values = few;
      count = size;
      kept = by_sum ? from_high.sum : from_high.count;
    }
    const int32_t middle = (low + high) >> 1;
    const Tally here = tally(values, count, from_ordered(middle));
    if (kept + (by_sum ? here.sum : here.count) >= wanted) {
      low = middle;
      from_low = here;
    } else {
      high = middle;
      from_high = here;
    }
  }
  return from_ordered(low);
}

// The smallest weight that top-p keeps. The largest weight is 1, and weights below the first bound cannot add up to the
// mass that is cut off.
static float top_p_floor(const float *weights, int count, float top_p) {
  const float total = mass(weights, count, 0);
  return cut_off(weights, count, (1 - top_p) * total / count / 2, 1, top_p * total, true);
}

// The token at which the running sum of the kept weights passes `uniform` of their total.
static int draw(const float *weights, int count, float floor, float uniform) {
  enum { BLOCK = 8 * PANEL };
  double total = 0;
  for (int i = 0; i < count; i += BLOCK) total += mass(weights + i, min(BLOCK, count - i), floor);
  double left = uniform * total;
  int block = 0;
  int token = -1;
  for (int i = 0; i < count; i += BLOCK) {
    const float here = mass(weights + i, min(BLOCK, count - i), floor);
    if (here > 0) block = i;
    if (here > left) break;
    left -= here;
  }
  for (int i = block; i < min(count, block + BLOCK) && left >= 0; i++) {
    if (weights[i] >= floor && weights[i] > 0) {
      token = i;
      left -= weights[i];
    }
  }
  return token;
}

// Applies top-k, temperature, top-p and min-p to one row, and draws its token. `weights` is scratch.
static int sample_row(const float *logits, int count, const float *settings, float *weights) {
  const int best = best_token(logits, count);
  const int padded = round_up(count, PANEL);
  if (best < 0 || !settings || settings[TEMPERATURE] == 0) return best;
  const float peak = logits[best];
  const float k = settings[TOP_K];
  const float least = k > 0 && k < count ? cut_off(logits, count, -INFINITY, peak, k, false) : -INFINITY;
  const float inverse_temperature = 1 / fminf(settings[TEMPERATURE], 1e30f); // Never 0, which would unban a token.
  for (int i = 0; i < padded; i += LANES) {
    const vec logit = load_some(logits + i, count - i, -INFINITY);
    store(weights + i, choose(logit >= least, exponential((logit - peak) * inverse_temperature), splat(0)));
  }
  const float floor = settings[TOP_P] < 1 ? top_p_floor(weights, padded, settings[TOP_P]) : 0;
  return draw(weights, padded, floor > settings[MIN_P] ? floor : settings[MIN_P], settings[UNIFORM]);
}

void run_sample(const Instruction *instruction, int rows, Thread *thread) {
  const Sample *op = &instruction->sample;
  for (int r; (r = claim(thread, rows)) >= 0;) {
    const float *settings = op->settings.data ? row_of(op->settings, r) : NULL;
    op->tokens[r] = sample_row(row_of(op->logits, r), instruction->width, settings, thread->own);
  }
}
