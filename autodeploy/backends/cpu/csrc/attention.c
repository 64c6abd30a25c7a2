// Causal attention over paged keys and values, for prefill and decode alike.
// A context is split into segments at fixed positions. Each segment gives a partial softmax, and the partials are
// merged in order. A query's result is thus the same in any tile, and whether or not threads share its segments.
#include "attention.h"

// A thread's scratch, which two partials follow.
typedef union {
  struct {
    float scores[TILE_ROWS * SEGMENT], query[TILE_ROWS * MAX_HEAD_DIM];
  };
  Int16Tile int16;
} Scratch;
_Static_assert(sizeof(Scratch) / 4 + TILE_ROWS * 2 * MAX_HEAD_DIM + 4 * ALIGNMENT <= OWN_FLOATS, "it all fits");

INLINE int partial_floats(const Cache *cache) { return 2 * ALIGNMENT + TILE_ROWS * round_up(cache->value_dim, PANEL); }

INLINE vec scales_at(const Queries *queries, const void *base, int position) {
  return load((const float *)kv_block_at(queries, base, position) +
              position % queries->instruction->attention.cache.block_size);
}

// Turns the scores of positions start..end into exp(score - peak), and records each row's peak and total.
static void softmax_weights(const Queries *queries, float *scores, int start, int end, Partial *partial) {
  const Attention *op = &queries->instruction->attention;
  for (int r = 0; r < queries->rows; r++) {
    const int first = first_visible(op, position_of(queries, r));
    const int last = last_visible(queries, r);
    vec peaks = splat(-INFINITY);
    vec totals = splat(0);
    for (int t = start; t < end; t += LANES) {
      float *at = scores + tiled_at(queries->rows, r, t - start);
      vec score = load(at);
      if (op->cache.key_scales) score *= scales_at(queries, op->cache.key_scales, t);
      score = adjust_scores(queries, r, t, first, last, score);
      store(at, score);
      peaks = larger(peaks, score);
    }
    const float peak = max_lanes(peaks);
    const float shift = peak == -INFINITY ? 0 : peak;
    for (int t = start; t < end; t += LANES) {
      float *at = scores + tiled_at(queries->rows, r, t - start);
      vec weight = exponential(load(at) - shift);
      totals += weight;
      if (op->cache.value_scales) weight *= scales_at(queries, op->cache.value_scales, t);
      store(at, weight);
    }
    partial->peak[r] = peak;
    partial->total[r] = sum_lanes(totals);
  }
}

// Computes the partial softmax of one tile of queries over one segment.
static void attend_segment(const Queries *queries, Scratch *scratch, int segment, Partial *partial) {
  const Attention *op = &queries->instruction->attention;
  const Cache *cache = &op->cache;
  const int rows = queries->rows;
  const int size = cache->block_size;
  const int bytes = bytes_of(cache->type);
  const int start = max(segment * SEGMENT, first_visible(op, position_of(queries, 0)) / ALIGNMENT * ALIGNMENT);
  const int end = min((segment + 1) * SEGMENT, last_visible(queries, rows - 1) + 1);
  if (start >= end) {
    memset(partial->total, 0, sizeof partial->total);
    return;
  }
  if (op->in_int16) return attend_int16(queries, &scratch->int16, start, end, partial);
  float *scores = scratch->scores;
  float *query = scratch->query;
  // Blocks lie anywhere, so each tile fetches its share of the block that is read next.
  for (int t = start; t < end; t += PANEL) {
    const int offset = t % size;
    const int next = t - offset + size;
    const char *ahead = next < end ? kv_block_at(queries, cache->keys, next)
                                   : kv_block_at(queries, cache->values, start);
    Tile tile = {query, kv_block_at(queries, cache->keys, t) + offset * bytes, size * bytes, 0,
                 scores + (t - start) * rows, cache->key_dim, false, ahead + offset * cache->key_dim * bytes,
                 PANEL * bytes};
    multiply_tile(&tile, cache->type, rows, 1);
  }
  softmax_weights(queries, scores, start, end, partial);
  const int row_bytes = round_up(cache->value_dim, ALIGNMENT) * bytes;
  for (int t = start, next; t < end; t = next) {
    next = min(end, t - t % size + size);
    const char *values = kv_block_at(queries, cache->values, t) + t % size * row_bytes;
    const char *ahead = next < end ? kv_block_at(queries, cache->values, next)
                                   : kv_block_at(queries, cache->keys, start) + cache->head_stride;
    for (int d = 0; d < cache->value_dim; d += PANEL) {
      Tile tile = {scores + (t - start) * rows, values + d * bytes, row_bytes, 0, partial->values + d * rows, next - t,
                   t > start, ahead + d * size * bytes, PANEL * bytes};
      multiply_tile(&tile, cache->type, rows, 1);
    }
  }
}

// Starts `merged` with nothing, or with each head's sink, which is a score with no value.
static void begin_merge(const Queries *queries, Partial *merged) {
  const Attention *op = &queries->instruction->attention;
  memset(merged->values, 0, queries->rows * round_up(op->cache.value_dim, PANEL) * sizeof(float));
  for (int r = 0; r < queries->rows; r++) {
    merged->peak[r] = op->sinks.data ? row_of(op->sinks, token_of(queries, r))[head_of(queries, r)] : -INFINITY;
    merged->total[r] = op->sinks.data ? 1 : 0;
  }
}

// Adds a partial softmax to `merged`. Both are rescaled to the larger peak.
static void merge(const Queries *queries, Partial *merged, const Partial *partial) {
  float kept[ALIGNMENT];
  float added[ALIGNMENT];
  for (int r = 0; r < queries->rows; r += LANES) {
    const vec old_peaks = load_some(merged->peak + r, queries->rows - r, 0);
    const vec new_peaks = load_some(partial->peak + r, queries->rows - r, 0);
    const vec peaks = choose(old_peaks > new_peaks, old_peaks, new_peaks);
    store(kept + r, exponential(old_peaks - peaks));
    store(added + r, exponential(new_peaks - peaks));
  }
  const int dim = queries->instruction->attention.cache.value_dim;
  for (int r = 0; r < queries->rows; r++) {
    if (partial->total[r] == 0) continue; // The row sees nothing of this segment.
    for (int d = 0; d < dim; d += LANES) {
      const ptrdiff_t at = tiled_at(queries->rows, r, d);
      const vec values = load(partial->values + at) * added[r];
      store(merged->values + at, mul_add(load(merged->values + at), splat(kept[r]), values));
    }
    merged->peak[r] = merged->peak[r] > partial->peak[r] ? merged->peak[r] : partial->peak[r];
    merged->total[r] = merged->total[r] * kept[r] + partial->total[r] * added[r];
  }
}

// Divides by the softmax's totals, and writes the output rows.
static void write_out(const Queries *queries, const Partial *merged) {
  const int dim = queries->instruction->attention.cache.value_dim;
  for (int r = 0; r < queries->rows; r++) {
    float *out = row_of(queries->instruction->out, token_of(queries, r)) + head_of(queries, r) * dim;
    const float inverse = 1 / merged->total[r];
    for (int d = 0; d < dim; d += LANES)
      store_some(out + d, dim - d, load(merged->values + tiled_at(queries->rows, r, d)) * inverse);
  }
}

// Copies the queries into the scratch, times the attention's scale.
static void tile_queries(const Queries *queries, Scratch *scratch) {
  const Attention *op = &queries->instruction->attention;
  if (op->in_int16) return round_queries(queries, &scratch->int16);
  for (int r = 0; r < queries->rows; r++) {
    const float *query = row_of(op->query, token_of(queries, r)) + head_of(queries, r) * op->cache.key_dim;
    tile_row(scratch->query, queries->rows, r, query, op->cache.key_dim, op->scale);
  }
}

// Fetches this tile's output for writing, and the queries of the next tile, if the sequence has `rows` enough.
static void prefetch_rows(const Queries *queries, int rows) {
  const Attention *op = &queries->instruction->attention;
  for (int r = 0; r < queries->rows; r++) {
    float *out = row_of(queries->instruction->out, token_of(queries, r)) + head_of(queries, r) * op->cache.value_dim;
    for (int d = 0; d < op->cache.value_dim; d += LINE_FLOATS) prefetch_to_write(out + d);
  }
  for (int r = TILE_ROWS; r < min(2 * TILE_ROWS, rows - queries->first_row); r++) {
    const float *query = row_of(op->query, token_of(queries, r)) + head_of(queries, r) * op->cache.key_dim;
    for (int d = 0; d < op->cache.key_dim; d += LINE_FLOATS) prefetch(query + d);
  }
}

// A sequence's query rows for each KV head.
INLINE int rows_of(const Attention *op, const Batch *batch, int sequence) {
  return (batch->query_starts[sequence + 1] - batch->query_starts[sequence]) * (op->heads / op->cache.heads);
}

// Items run by sequence, then KV head, then tile. A thread's items mostly ascend, so the search resumes.
typedef struct {
  int sequence, first_item;
} Cursor;

// The tile of queries that an item of work stands for.
static Queries find_item(const Instruction *instruction, const Batch *batch, Cursor *cursor, int item) {
  const Attention *op = &instruction->attention;
  if (item < cursor->first_item) *cursor = (Cursor){0, 0};
  for (;; cursor->sequence++) {
    const int s = cursor->sequence;
    const int rows = rows_of(op, batch, s);
    const int tiles = ceil_div(rows, TILE_ROWS);
    const int index = item - cursor->first_item;
    const int first_row = index % tiles * TILE_ROWS;
    if (index < tiles * op->cache.heads) {
      const int tokens = batch->query_starts[s + 1] - batch->query_starts[s];
      const int after = min(s + 1, batch->num_sequences - 1);
      return (Queries){
          .instruction = instruction,
          .block_table = batch->block_table + batch->block_table_starts[s],
          .kv_head = index / tiles,
          .group = op->heads / op->cache.heads,
          .first_row = first_row,
          .rows = min(TILE_ROWS, rows - first_row),
          .first_token = batch->query_starts[s],
          .first_position = batch->context_lengths[s] - tokens,
          .horizons = batch->num_horizons && !op->always_causal ? batch->horizons : NULL,
          .blocks_after = batch->block_table + batch->block_table_starts[after],
          .length_after = batch->context_lengths[after],
      };
    }
    cursor->first_item += tiles * op->cache.heads;
  }
}

void run_attention(const Instruction *instruction, int rows, Thread *thread) {
  const Attention *op = &instruction->attention;
  const Batch *batch = thread->batch;
  int items = 0;
  int segments = 1;
  for (int s = 0; s < batch->num_sequences; s++) {
    items += ceil_div(rows_of(op, batch, s), TILE_ROWS) * op->cache.heads;
    segments = max(segments, ceil_div(batch->context_lengths[s], SEGMENT));
  }
  const ptrdiff_t floats = partial_floats(&op->cache);
  Scratch *scratch = (Scratch *)thread->own;
  Partial *merged = (Partial *)(scratch + 1);
  Partial *own_partial = (Partial *)((float *)merged + floats);
  Cursor cursor = {0, 0};

  // With too few items to go round, as in one long decode, the threads first share out the segments.
  const bool split = segments > 1 && thread->count > 1 && items < 4 * thread->count &&
                     floats * items * segments <= thread->shared_floats;
  if (split) {
    for (int task; (task = claim(thread, items * segments)) >= 0;) {
      Queries queries = find_item(instruction, batch, &cursor, task / segments);
      tile_queries(&queries, scratch);
      attend_segment(&queries, scratch, task % segments, (Partial *)(thread->shared + task * floats));
    }
    barrier(thread);
  }
  for (int item; (item = claim(thread, items)) >= 0;) {
    Queries queries = find_item(instruction, batch, &cursor, item);
    if (!split) tile_queries(&queries, scratch);
    prefetch_rows(&queries, rows_of(op, batch, cursor.sequence));
    begin_merge(&queries, merged);
    const int last = last_visible(&queries, queries.rows - 1) / SEGMENT;
    for (int segment = first_visible(op, position_of(&queries, 0)) / SEGMENT; segment <= last; segment++) {
      if (!split) attend_segment(&queries, scratch, segment, own_partial);
      merge(&queries, merged, split ? (Partial *)(thread->shared + (item * segments + segment) * floats) : own_partial);
    }
    write_out(&queries, merged);
  }
}
