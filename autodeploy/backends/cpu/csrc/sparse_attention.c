// Attention of each token over the positions that were selected for it. Its work does not grow with the context.
// With compression, a token reads a window of the first KV head, and the last position of each group in the second.
// A task takes some heads of one token. It gathers their keys and values a few at a time, with an online softmax.
#include "attention.h"
#include "gathered.h"

enum { MAX_HEADS = 64 }; // Of one task.

typedef struct {
  const Attention *op;
  int heads, key_floats, value_floats; // The last two are padded to the alignment.
  float *gathered;
  float *queries, *weights, *sums; // Each tile of heads is tiled by itself.
  float peaks[MAX_HEADS], totals[MAX_HEADS];
} Task;

// Turns the scores of `count` keys into weights, and rescales what the earlier keys have summed up.
static void update_softmax(Task *task, int first_head, int rows, int count) {
  float *weights = task->weights + first_head * GATHERED;
  float *sums = task->sums + first_head * task->value_floats;
  for (int r = 0; r < rows; r++) {
    const int head = first_head + r;
    vec scores[GATHERED / LANES];
    vec peaks = splat(task->peaks[head]);
    for (int i = 0; i < GATHERED; i += LANES) {
      scores[i / LANES] = choose(lane_numbers() + i < count, load(weights + tiled_at(rows, r, i)), splat(-INFINITY));
      peaks = larger(peaks, scores[i / LANES]);
    }
    const float peak = max_lanes(peaks);
    if (peak != task->peaks[head]) {
      const vec kept = exponential(splat(task->peaks[head] - peak));
      for (int d = 0; d < task->value_floats; d += LANES)
        store(sums + tiled_at(rows, r, d), load(sums + tiled_at(rows, r, d)) * kept);
      task->totals[head] *= kept[0];
      task->peaks[head] = peak;
    }
    vec totals = splat(0);
    for (int i = 0; i < GATHERED; i += LANES) {
      const vec weight = exponential(scores[i / LANES] - peak);
      store(weights + tiled_at(rows, r, i), weight);
      totals += weight;
    }
    task->totals[head] += sum_lanes(totals);
  }
}

// Adds the first `count` of these places to the sums of all heads.
static void attend_places(Task *task, const Places *places, int count) {
  const Cache *cache = &task->op->cache;
  gather_keys(cache, places, task->gathered);
  for (int head = 0; head < task->heads; head += TILE_ROWS) {
    const int rows = min(TILE_ROWS, task->heads - head);
    score_gathered(task->queries + head * task->key_floats, rows, task->gathered, cache->key_dim,
                   task->weights + head * GATHERED);
    update_softmax(task, head, rows, count);
  }
  gather_values(cache, places, task->gathered);
  for (int head = 0; head < task->heads; head += TILE_ROWS) {
    const int rows = min(TILE_ROWS, task->heads - head);
    for (int d = 0; d < cache->value_dim; d += PANEL) {
      const char *values = (const char *)(task->gathered + d);
      Tile tile = {task->weights + head * GATHERED, values, task->value_floats * sizeof(float), 0,
                   task->sums + head * task->value_floats + d * rows, count, true, values, 0};
      multiply_tile(&tile, FLOAT32, rows, 1);
    }
  }
}

// Tiles the queries, and starts each softmax with nothing or with its sink.
static void begin(Task *task, int token, int first_head) {
  const Attention *op = task->op;
  memset(task->sums, 0, task->heads * task->value_floats * sizeof(float));
  for (int head = 0; head < task->heads; head++) {
    const int tile = head - head % TILE_ROWS;
    const float *query = row_of(op->query, token) + (first_head + head) * op->cache.key_dim;
    tile_row(task->queries + tile * task->key_floats, min(TILE_ROWS, task->heads - tile), head - tile, query,
             op->cache.key_dim, op->scale);
    task->peaks[head] = op->sinks.data ? row_of(op->sinks, token)[first_head + head] : -INFINITY;
    task->totals[head] = op->sinks.data ? 1 : 0;
  }
}

// Goes through a token's window and its groups. A selection ends at the first entry that is no position of the context.
static void attend_selected(Task *task, const Batch *batch, int token, int kv_head) {
  const Attention *op = task->op;
  const int sequence = sequence_of(batch, token);
  const int32_t *block_table = batch->block_table + batch->block_table_starts[sequence];
  const float *selected = op->selected.data ? row_of(op->selected, token) : NULL;
  const int position = position_in(batch, sequence, token);
  int num_selected = selected ? 0 : position + 1;
  while (num_selected < op->num_selected && selected[num_selected] >= 0 && selected[num_selected] <= position)
    num_selected++;
  const int recent = min(op->recent, position + 1);
  const int total = recent + num_selected / op->group;
  for (int first = 0; first < total; first += GATHERED) {
    Places places;
    for (int i = 0; i < GATHERED; i++) {
      const int key = min(first + i, total - 1);
      const int last = (key - recent + 1) * op->group - 1;
      if (key < recent) set_place(&places, i, &op->cache, block_table, 0, position - key);
      else set_place(&places, i, &op->cache, block_table, op->recent ? 1 : kv_head, selected ? selected[last] : last);
    }
    attend_places(task, &places, min(GATHERED, total - first));
  }
}

static void finish(const Task *task, float *out) {
  const int dim = task->op->cache.value_dim;
  for (int head = 0; head < task->heads; head++) {
    const int tile = head - head % TILE_ROWS;
    const float *sums = task->sums + tile * task->value_floats;
    const float inverse = 1 / task->totals[head];
    for (int d = 0; d < dim; d += LANES) {
      const vec sum = load(sums + tiled_at(min(TILE_ROWS, task->heads - tile), head - tile, d));
      store_some(out + head * dim + d, dim - d, sum * inverse);
    }
  }
}

void run_sparse_attention(const Instruction *instruction, int rows, Thread *thread) {
  const Attention *op = &instruction->attention;
  const Cache *cache = &op->cache;
  Task task = {op, 0, round_up(cache->key_dim, ALIGNMENT), round_up(cache->value_dim, ALIGNMENT), thread->own};
  const int gathered_floats = GATHERED * max(task.key_floats, task.value_floats);
  const int head_floats = task.key_floats + GATHERED + task.value_floats;
  const int most_heads = min(MAX_HEADS, (OWN_FLOATS - gathered_floats) / head_floats);
  task.queries = task.gathered + gathered_floats;
  task.weights = task.queries + most_heads * task.key_floats;
  task.sums = task.weights + most_heads * GATHERED;

  // The heads of a group are divided as far as the scratch demands, and further if threads would be idle.
  const int kv_heads = op->recent ? 1 : cache->heads;
  const int group = op->heads / kv_heads;
  const int parts = min(group, max(ceil_div(group, most_heads), thread->count / (rows * kv_heads)));
  for (int item; (item = claim(thread, rows * kv_heads * parts)) >= 0;) {
    const int token = item / parts / kv_heads;
    const int kv_head = item / parts % kv_heads;
    const int start = part_start(group, parts, item % parts);
    const int first_head = kv_head * group + start;
    task.heads = part_start(group, parts, item % parts + 1) - start;
    begin(&task, token, first_head);
    attend_selected(&task, thread->batch, token, kv_head);
    finish(&task, row_of(instruction->out, token) + first_head * cache->value_dim);
  }
}
