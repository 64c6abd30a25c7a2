// The indexer of sparse attention: scores every earlier key for each token, and selects the best.
// A candidate is a group of positions, whose key is that of its last one.
#include "attention.h"
#include "gathered.h"

enum { TOKENS_AT_ONCE = 16 }; // They share the work of gathering their keys.

typedef struct {
  float keys[MAX_HEAD_DIM * GATHERED], queries[TILE_ROWS * MAX_HEAD_DIM], products[TILE_ROWS * GATHERED];
} Scratch;
_Static_assert(sizeof(Scratch) / 4 <= OWN_FLOATS, "it fits");

// The scores of consecutive tokens of the step, with a row of `width` candidates for each.
typedef struct {
  float *data;
  int first_token, width;
} Scores;

INLINE float *scores_of(const Scores *scores, int token) {
  return scores->data + (ptrdiff_t)(token - scores->first_token) * scores->width;
}

// Scores the GATHERED candidates from `first` on, for the tokens start..end of one sequence.
static void score(const SelectKeys *op, const Thread *thread, const Scores *scores, int start, int end, int first) {
  const Batch *batch = thread->batch;
  const int sequence = sequence_of(batch, start);
  const int candidates = (position_in(batch, sequence, end - 1) + 1) / op->group;
  if (candidates <= op->count || first >= candidates) return;
  Scratch *scratch = (Scratch *)thread->own;
  const int32_t *block_table = batch->block_table + batch->block_table_starts[sequence];
  Places places;
  for (int i = 0; i < GATHERED; i++)
    set_place(&places, i, &op->cache, block_table, 0, min(first + i + 1, candidates) * op->group - 1);
  gather_keys(&op->cache, &places, scratch->keys);

  const int dim = op->cache.key_dim;
  for (int row = start * op->heads; row < end * op->heads; row += TILE_ROWS) {
    const int rows = min(TILE_ROWS, end * op->heads - row);
    for (int r = 0; r < rows; r++) {
      const float *query = row_of(op->query, (row + r) / op->heads) + (row + r) % op->heads * dim;
      tile_row(scratch->queries, rows, r, query, dim, 1);
    }
    score_gathered(scratch->queries, rows, scratch->keys, dim, scratch->products);
    for (int r = 0; r < rows; r++) {
      const int token = (row + r) / op->heads;
      const int head = (row + r) % op->heads;
      const vec weight = splat(op->weights.data ? row_of(op->weights, token)[head] : 1);
      float *sums = scores_of(scores, token) + first;
      for (int i = 0; i < GATHERED; i += LANES) {
        const vec product = activate(RELU, load(scratch->products + tiled_at(rows, r, i)));
        store(sums + i, mul_add(product, weight, head ? load(sums + i) : splat(0)));
      }
    }
  }
}

// An integer that is ordered as the scores are.
INLINE uint32_t rank_of(float score) {
  uint32_t bits;
  score += 0; // Makes -0 equal to 0.
  memcpy(&bits, &score, sizeof bits);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Returns the rank of the `*count`-th best score, by a radix select. `*count` becomes the number of those that tie with
// it and are among the best.
static uint32_t lowest_selected(const float *scores, int size, int *count) {
  uint32_t found = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    int histogram[256] = {0};
    for (int i = 0; i < size; i++) {
      const uint32_t digits = rank_of(scores[i]) >> shift;
      histogram[digits & 255] += digits >> 8 == found;
    }
    int digit = 255;
    for (; histogram[digit] < *count; digit--) *count -= histogram[digit];
    found = found << 8 | digit;
  }
  return found;
}

// Writes the selected positions of the token at `position`.
static void select_best(const SelectKeys *op, const float *scores, int position, float *out, int width) {
  const int candidates = (position + 1) / op->group;
  int written = 0;
  int rest = 0; // The positions from here on are all selected.
  if (candidates > op->count) {
    int ties = op->count;
    const uint32_t lowest = lowest_selected(scores, candidates, &ties);
    for (int i = 0; i < candidates; i++) {
      const uint32_t rank = rank_of(scores[i]);
      if (rank < lowest || (rank == lowest && ties-- <= 0)) continue;
      for (int member = 0; member < op->group; member++) out[written++] = i * op->group + member;
    }
    rest = candidates * op->group;
  }
  while (rest <= position) out[written++] = rest++;
  while (written < width) out[written++] = -1;
}

void run_select_keys(const Instruction *instruction, int rows, Thread *thread) {
  const SelectKeys *op = &instruction->select_keys;
  const Batch *batch = thread->batch;
  int candidates = 1;
  for (int s = 0; s < batch->num_sequences; s++) candidates = max(candidates, batch->context_lengths[s] / op->group);
  const int runs = ceil_div(candidates, GATHERED);
  Scores scores = {thread->shared, 0, runs * GATHERED};
  const int capacity = thread->shared_floats / scores.width < rows ? thread->shared_floats / scores.width : rows;

  for (; scores.first_token < rows; scores.first_token += capacity) {
    const int tokens = min(capacity, rows - scores.first_token);
    if (scores.first_token) barrier(thread);
    const int tasks = candidates > op->count ? ceil_div(tokens, TOKENS_AT_ONCE) * runs : 0;
    for (int task; (task = claim(thread, tasks)) >= 0;) {
      int start = scores.first_token + task / runs * TOKENS_AT_ONCE;
      for (const int stop = min(start + TOKENS_AT_ONCE, scores.first_token + tokens); start < stop;) {
        const int end = min(stop, batch->query_starts[sequence_of(batch, start) + 1]);
        score(op, thread, &scores, start, end, task % runs * GATHERED);
        start = end;
      }
    }
    barrier(thread);
    for (int task; (task = claim(thread, tokens)) >= 0;) {
      const int token = scores.first_token + task;
      const int position = position_in(batch, sequence_of(batch, token), token);
      select_best(op, scores_of(&scores, token), position, row_of(instruction->out, token), instruction->width);
    }
  }
}
