// Mixture of experts. The rows that chose an expert form one matmul, so no other expert's weights are read.
#include "functions.h"
#include "matmul.h"

// The first of the largest values.
static int argmax(const float *values, int count) {
  int best = 0;
  for (int i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  return best;
}

// The softmax or sigmoid of one token's router logits.
static void score_experts(const Route *op, const float *logits, float *scores) {
  const int count = op->experts;
  const float peak = logits[argmax(logits, count)];
  vec totals = splat(0);
  for (int i = 0; i < count; i += LANES) {
    vec x = load_some(logits + i, count - i, -INFINITY);
    vec value = op->softmax ? exponential(x - peak) : sigmoid(x);
    store(scores + i, value);
    totals += value;
  }
  const float total = op->softmax ? sum_lanes(totals) : 1;
  for (int i = 0; i < count; i += LANES) store(scores + i, load(scores + i) / total);
}

// Rules out the experts of all but the best groups.
static void keep_groups(const Route *op, float *biased_scores, float *sums) {
  const int size = op->experts / op->groups;
  float *rest = sums + op->groups;
  for (int g = 0; g < op->groups; g++) {
    memcpy(rest, biased_scores + g * size, size * sizeof(float));
    sums[g] = 0;
    for (int i = 0; i < op->group_best; i++) {
      const int best = argmax(rest, size);
      sums[g] += rest[best];
      rest[best] = -INFINITY;
    }
  }
  for (int i = 0; i < op->kept_groups; i++) sums[argmax(sums, op->groups)] = -INFINITY;
  for (int i = 0; i < op->experts; i++) biased_scores[i] = sums[i / size] == -INFINITY ? biased_scores[i] : -INFINITY;
}

// Writes each token's top-k weights, and then the ids of those experts.
void run_route(const Instruction *instruction, int rows, Thread *thread) {
  const Route *op = &instruction->route;
  const int count = instruction->width / 2;
  float *scores = thread->own;
  float *biased_scores = scores + round_up(op->experts, LANES);
  FOR_MY_SHARE(r, rows, thread) {
    score_experts(op, row_of(op->logits, r), scores);
    for (int i = 0; i < op->experts; i++) biased_scores[i] = scores[i] + (op->bias ? op->bias[i] : 0);
    if (op->groups > 1) keep_groups(op, biased_scores, biased_scores + op->experts);
    float *out = row_of(instruction->out, r);
    float total = op->eps;
    for (int i = 0; i < count; i++) {
      const int best = argmax(biased_scores, op->experts);
      out[i] = scores[best];
      out[count + i] = best;
      biased_scores[best] = -INFINITY;
      total += out[i];
    }
    for (int i = 0; i < count; i++) out[i] = (op->normalised ? out[i] / total : out[i]) * op->scale;
  }
}

// The step's (token, slot) pairs by expert. Those whose id is no expert's come last.
typedef struct {
  int32_t *pairs, *pair_starts, *item_starts;
  float *tiled;
} Sorted;

// The expert of a (token, slot) pair, or `op->experts` if its id is no expert's.
INLINE int expert_of(const Linear *op, int pair) {
  const float id = op->ids.data ? row_of(op->ids, pair / op->slots)[pair % op->slots] : pair % op->slots;
  return id >= 0 && id < op->experts ? (int)id : op->experts;
}

// The matmul of one expert, over the pairs that chose it.
static Matmul matmul_of(const Instruction *instruction, const Sorted *sorted, int expert, int threads) {
  const int first = sorted->pair_starts[expert];
  Matmul matmul = plan_matmul(instruction, expert, sorted->pair_starts[expert + 1] - first, threads);
  matmul.pairs = sorted->pairs + first;
  matmul.tiled = sorted->tiled + (ptrdiff_t)first * matmul.padded_depth;
  return matmul;
}

// Fills `sorted` by a counting sort, and zeroes the output of the pairs that have no expert.
static void sort_pairs(const Instruction *instruction, const Sorted *sorted, int count, int threads) {
  const Linear *op = &instruction->linear;
  int32_t *starts = sorted->pair_starts;
  memset(starts, 0, (op->experts + 1) * sizeof *starts);
  for (int pair = 0; pair < count; pair++) starts[expert_of(op, pair)]++;
  for (int e = 0; e < op->experts; e++) starts[e + 1] += starts[e];
  for (int pair = count - 1; pair >= 0; pair--) sorted->pairs[--starts[expert_of(op, pair)]] = pair;
  sorted->item_starts[0] = 0;
  for (int e = 0; e < op->experts; e++) {
    sorted->item_starts[e + 1] = sorted->item_starts[e];
    if (starts[e + 1] == starts[e]) continue;
    const Matmul matmul = matmul_of(instruction, sorted, e, threads);
    sorted->item_starts[e + 1] += matmul.blocks * matmul.groups;
  }
  const int width = instruction->width / op->slots;
  for (const int32_t *pair = sorted->pairs + starts[op->experts]; pair < sorted->pairs + count; pair++)
    memset(row_of(instruction->out, *pair / op->slots) + *pair % op->slots * width, 0, width * sizeof(float));
}

// Three phases: one thread sorts the pairs, all tile the inputs, and all multiply.
void run_experts(const Instruction *instruction, int rows, Thread *thread) {
  const Linear *op = &instruction->linear;
  const int count = rows * op->slots;
  int32_t *table = (int32_t *)(thread->shared + (ptrdiff_t)count * plan_matmul(instruction, 0, 1, 1).padded_depth);
  const Sorted sorted = {table, table + count, table + count + op->experts + 1, thread->shared};
  if (thread->index == 0) sort_pairs(instruction, &sorted, count, thread->count);
  barrier(thread);
  for (int e = 0, turn = 0; e < op->experts; e++) {
    if (sorted.pair_starts[e + 1] == sorted.pair_starts[e]) continue;
    const Matmul matmul = matmul_of(instruction, &sorted, e, thread->count);
    for (int t = 0; t < matmul.tiles; t++)
      if (turn++ % thread->count == thread->index) tile_input(&matmul, t);
  }
  barrier(thread);
  Matmul matmul;
  for (int item, e = -1; (item = claim(thread, sorted.item_starts[op->experts])) >= 0;) {
    if (e < 0 || item < sorted.item_starts[e] || item >= sorted.item_starts[e + 1]) {
      for (e = 0; item >= sorted.item_starts[e + 1];) e++;
      matmul = matmul_of(instruction, &sorted, e, thread->count);
    }
    multiply_item(&matmul, item - sorted.item_starts[e], thread->own);
  }
}

// The weighted sum of each token's expert outputs.
void run_mix(const Instruction *instruction, int rows, Thread *thread) {
  const Elementwise *op = &instruction->elementwise;
  FOR_MY_SHARE(r, rows, thread) {
    for (int i = 0, left = instruction->width; left > 0; i += LANES, left -= LANES) {
      vec sum = splat(0);
      for (int part = 0; part < op->y_width; part++) {
        vec value = load_some(row_of(op->x, r) + part * instruction->width + i, left, 0);
        sum = mul_add(value, splat(row_of(op->y, r)[part]), sum);
      }
      store_some(row_of(instruction->out, r) + i, left, sum);
    }
  }
}
