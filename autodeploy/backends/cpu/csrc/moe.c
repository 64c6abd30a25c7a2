// Mixture of experts. The rows that chose an expert form one product, so no other expert's weights are read.
#include "functions.h"
#include "matmul.h"

// The first of the largest values.
static int best_of(const float *values, int count) {
  int best = 0;
  for (int i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  return best;
}

static void score(const Route *op, const float *logits, float *scores) {
  const int count = op->experts;
  const float peak = logits[best_of(logits, count)];
  vec totals = splat(0);
  for (int i = 0; i < count; i += LANES) {
    vec x = load_some(logits + i, count - i, -INFINITY), value = op->softmax ? exponential(x - peak) : sigmoid(x);
    store(scores + i, value);
    totals += value;
  }
  const float total = op->softmax ? sum_lanes(totals) : 1;
  for (int i = 0; i < count; i += LANES) store(scores + i, load(scores + i) / total);
}

// Rules out the experts of all but the best groups.
static void keep_groups(const Route *op, float *merits, float *sums) {
  const int size = op->experts / op->groups;
  float *rest = sums + op->groups;
  for (int g = 0; g < op->groups; g++) {
    memcpy(rest, merits + g * size, size * sizeof(float));
    sums[g] = 0;
    for (int i = 0; i < op->group_best; i++) {
      const int best = best_of(rest, size);
      sums[g] += rest[best], rest[best] = -INFINITY;
    }
  }
  for (int i = 0; i < op->kept_groups; i++) sums[best_of(sums, op->groups)] = -INFINITY;
  for (int i = 0; i < op->experts; i++) merits[i] = sums[i / size] == -INFINITY ? merits[i] : -INFINITY;
}

void run_route(const Instruction *instruction, int rows, Worker *worker) {
  const Route *op = &instruction->route;
  const int count = instruction->width / 2;
  float *scores = worker->own, *merits = scores + round_up(op->experts, LANES);
  FOR_MY_SHARE(r, rows, worker) {
    score(op, row_of(op->logits, r), scores);
    for (int i = 0; i < op->experts; i++) merits[i] = scores[i] + (op->bias ? op->bias[i] : 0);
    if (op->groups > 1) keep_groups(op, merits, merits + op->experts);
    float *out = row_of(instruction->out, r), total = op->eps;
    for (int i = 0; i < count; i++) {
      const int best = best_of(merits, op->experts);
      out[i] = scores[best], out[count + i] = best, merits[best] = -INFINITY, total += out[i];
    }
    for (int i = 0; i < count; i++) out[i] = (op->normalised ? out[i] / total : out[i]) * op->scale;
  }
}

// The step's (token, slot) pairs by expert. Those whose id is no expert's come last.
typedef struct {
  int32_t *pairs, *pair_starts, *item_starts;
  float *tiled;
} Sorted;

INLINE int expert_of(const Linear *op, int pair) {
  const float id = op->ids.data ? row_of(op->ids, pair / op->slots)[pair % op->slots] : pair % op->slots;
  return id >= 0 && id < op->experts ? (int)id : op->experts;
}

static Product product_of(const Instruction *instruction, const Sorted *sorted, int expert, int threads) {
  const int first = sorted->pair_starts[expert];
  Product product = plan_product(instruction, expert, sorted->pair_starts[expert + 1] - first, threads);
  product.pairs = sorted->pairs + first, product.tiled = sorted->tiled + (ptrdiff_t)first * product.padded_depth;
  return product;
}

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
    const Product product = product_of(instruction, sorted, e, threads);
    sorted->item_starts[e + 1] += product.blocks * product.groups;
  }
  const int width = instruction->width / op->slots;
  for (const int32_t *pair = sorted->pairs + starts[op->experts]; pair < sorted->pairs + count; pair++)
    memset(row_of(instruction->out, *pair / op->slots) + *pair % op->slots * width, 0, width * sizeof(float));
}

void run_experts(const Instruction *instruction, int rows, Worker *worker) {
  const Linear *op = &instruction->linear;
  const int count = rows * op->slots;
  int32_t *table = (int32_t *)(worker->shared + (ptrdiff_t)count * round_up(op->weight.depth, PANEL));
  const Sorted sorted = {table, table + count, table + count + op->experts + 1, worker->shared};
  if (worker->index == 0) sort_pairs(instruction, &sorted, count, worker->count);
  barrier(worker);
  for (int e = 0, turn = 0; e < op->experts; e++) {
    if (sorted.pair_starts[e + 1] == sorted.pair_starts[e]) continue;
    const Product product = product_of(instruction, &sorted, e, worker->count);
    for (int t = 0; t < product.tiles; t++)
      if (turn++ % worker->count == worker->index) tile_input(&product, t);
  }
  barrier(worker);
  Product product;
  for (int item, e = -1; (item = claim(worker, sorted.item_starts[op->experts])) >= 0;) {
    if (e < 0 || item < sorted.item_starts[e] || item >= sorted.item_starts[e + 1]) {
      for (e = 0; item >= sorted.item_starts[e + 1];) e++;
      product = product_of(instruction, &sorted, e, worker->count);
    }
    multiply_item(&product, item - sorted.item_starts[e], worker->own);
  }
}

void run_mix(const Instruction *instruction, int rows, Worker *worker) {
  const Elementwise *op = &instruction->elementwise;
  FOR_MY_SHARE(r, rows, worker) {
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
