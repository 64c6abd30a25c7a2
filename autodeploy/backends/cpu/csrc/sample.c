// Picks one token for each row of logits, with no sort: the top-k and top-p cut-offs are found by bisection.
#include "functions.h"

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM };

// The first of the largest logits, or -1 when they give no distribution.
static int best_token(const float *logits, int count) {
  vec peaks = splat(-INFINITY);
  ivec places = {0}, broken = {0};
  for (int i = 0; i < count; i += LANES) {
    vec value = load_some(logits + i, count - i, -INFINITY);
    ivec better = value > peaks;
    places = (better & i) | (~better & places);
    peaks = choose(better, value, peaks);
    broken |= value != value;
  }
  const float peak = max_lanes(peaks);
  int best = count;
  for (int lane = 0; lane < LANES; lane++) {
    if (broken[lane]) return -1;
    if (peaks[lane] == peak) best = min(best, places[lane] + lane);
  }
  return isfinite(peak) ? best : -1;
}

INLINE float from_bits(int32_t bits) { return ((vec)((ivec){0} + bits))[0]; }

// The largest distance below `peak` at which fewer than k logits are closer. Non-negative floats order as their bits.
static float top_k_distance(const float *logits, int count, float peak, int k) {
  int32_t bits = 0;
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    const float distance = from_bits(bits | bit);
    if (distance != distance) continue;
    ivec closer = {0};
    for (int i = 0; i < count; i += LANES) closer -= peak - load_some(logits + i, count - i, -INFINITY) < distance;
    if (sum_lanes(__builtin_convertvector(closer, vec)) < k) bits |= bit;
  }
  return from_bits(bits);
}

// The sum of the weights that reach `floor`. `count` is a multiple of PANEL.
static float mass(const float *weights, int count, float floor) {
  vec low = splat(0), high = splat(0);
  for (int i = 0; i < count; i += PANEL) {
    vec first = load(weights + i), second = load(weights + i + LANES);
    low += choose(first >= floor, first, splat(0)), high += choose(second >= floor, second, splat(0));
  }
  return sum_lanes(low + high);
}

// The largest floor that keeps `top_p` of the mass. The largest weight is 1.
static float top_p_floor(const float *weights, int count, float top_p) {
  const float wanted = top_p * mass(weights, count, 0);
  int32_t bits = 0;
  for (int32_t bit = 1 << 29; bit; bit >>= 1)
    if (from_bits(bits | bit) <= 1 && mass(weights, count, from_bits(bits | bit)) >= wanted) bits |= bit;
  return from_bits(bits);
}

// The token at which the running sum of the kept weights passes `uniform` of their total.
static int draw(const float *weights, int count, float floor, float uniform) {
  enum { BLOCK = 8 * PANEL };
  double total = 0;
  for (int i = 0; i < count; i += BLOCK) total += mass(weights + i, min(BLOCK, count - i), floor);
  double left = uniform * total;
  int block = 0, token = -1;
  for (int i = 0; i < count; i += BLOCK) {
    const float here = mass(weights + i, min(BLOCK, count - i), floor);
    if (here > 0) block = i;
    if (here > left) break;
    left -= here;
  }
  for (int i = block; i < min(count, block + BLOCK) && left >= 0; i++)
    if (weights[i] >= floor && weights[i] > 0) token = i, left -= weights[i];
  return token;
}

static int sample_row(const float *logits, int count, const float *settings, float *weights) {
  const int best = best_token(logits, count), padded = round_up(count, PANEL);
  if (best < 0 || !settings || settings[TEMPERATURE] == 0) return best;
  const float peak = logits[best], k = settings[TOP_K];
  const float reach = k > 0 && k < count ? top_k_distance(logits, count, peak, (int)k) : INFINITY;
  for (int i = 0; i < padded; i += LANES) {
    vec distance = peak - load_some(logits + i, count - i, -INFINITY);
    store(weights + i, choose(distance <= reach, exponential(-distance / settings[TEMPERATURE]), splat(0)));
  }
  const float floor = settings[TOP_P] < 1 ? top_p_floor(weights, padded, settings[TOP_P]) : 0;
  return draw(weights, padded, floor > settings[MIN_P] ? floor : settings[MIN_P], settings[UNIFORM]);
}

void run_sample(const Instruction *instruction, int rows, Worker *worker) {
  const Sample *op = &instruction->sample;
  for (int r; (r = claim(worker, rows)) >= 0;) {
    const float *settings = op->settings.data ? row_of(op->settings, r) : NULL;
    op->tokens[r] = sample_row(row_of(op->logits, r), instruction->width, settings, worker->own);
  }
}
