// One segment of attention over an int16 KV cache, or an int8 one that is widened as it is read.
// The queries and the softmax's weights are rounded to int16 too.
// Both matmuls have exact sums: queries, keys and weights have norms below 2^15, and a segment of values below 2^16.
#include "attention.h"
#include "int16.h"

_Static_assert((int64_t)SEGMENT * MAX_VALUE_CODE * MAX_VALUE_CODE < 1ll << 32, "a segment's values have a small norm");
enum { RUN = ALIGNMENT }; // A run of positions lies in one block.
static const float LOG2_E = 1.44269504f;

void round_queries(const Queries *queries, Int16Tile *tile) {
  const Attention *op = &queries->instruction->attention;
  for (int r = 0; r < queries->rows; r++) {
    const float *query = row_of(op->query, token_of(queries, r)) + head_of(queries, r) * op->cache.key_dim;
    tile->query_scales[r] = round_to_int16(tile->queries[r], query, op->cache.key_dim) * op->scale;
  }
}

// sums[row][half] += the products of `pairs` pairs of each row of `a` with one panel. As much is fetched from `ahead`.
// In int16 the two of a pair lie side by side. In int8 each has a row of its own, and `b_step` passes both.
INLINE void accumulate(ivec sums[][2], const int16_t *a, const int a_step, const char *b, ptrdiff_t b_step, int pairs,
                       const char *ahead, const int type, const int rows) {
  const int panel_bytes = 2 * PANEL * bytes_of(type);
#pragma GCC unroll 2
  for (const int16_t *end = a + 2 * pairs; a < end; a += 2, b += b_step, ahead += panel_bytes) {
    UNROLLED(int line = 0; line < panel_bytes; line += 64) prefetch(ahead + line);
    svec halves[2];
    if (type == INT8) {
      load_byte_pairs(b, b + b_step / 2, halves);
    } else {
      UNROLLED(int half = 0; half < 2; half++) halves[half] = (svec)load(b + half * sizeof(svec));
    }
    UNROLLED(int r = 0; r < rows; r++) add_pair(sums[r], halves[0], halves[1], a + r * a_step);
  }
}

// The bytes from one column of a panel to the next.
INLINE int column_bytes(int type) { return type == INT8 ? 1 : 2 * sizeof(int16_t); }

// For each run of a segment: the bytes up to its block and head, and its place in the block.
typedef struct {
  int count;
  ptrdiff_t block_bytes[SEGMENT / RUN];
  int offsets[SEGMENT / RUN];
} Runs;

// Locates the runs of positions start..end, as far as one segment reaches.
static Runs runs_of(const Cache *cache, const int32_t *block_table, int kv_head, int start, int end) {
  Runs runs;
  runs.count = ceil_div(min(end - start, SEGMENT), RUN);
  for (int i = 0, block = start / cache->block_size, offset = start % cache->block_size; i < runs.count; i++) {
    runs.block_bytes[i] = block_table[block] * cache->block_stride + kv_head * cache->head_stride;
    runs.offsets[i] = offset;
    offset += RUN;
    if (offset == cache->block_size) {
      block++;
      offset = 0;
    }
  }
  return runs;
}

// What a decode step reads after the segment that stops at `end`: the next segment, head or sequence.
static Runs runs_after(const Queries *queries, int end) {
  const Attention *op = &queries->instruction->attention;
  const int length = last_visible(queries, queries->rows - 1) + 1;
  const int head = queries->kv_head;
  if (end < length) return runs_of(&op->cache, queries->block_table, head, end, length);
  if (head + 1 < op->cache.heads)
    return runs_of(&op->cache, queries->block_table, head + 1, first_visible(op, length - 1) / RUN * RUN, length);
  const int first = first_visible(op, queries->length_after - 1) / RUN * RUN;
  return runs_of(&op->cache, queries->blocks_after, 0, first, queries->length_after);
}

// scores = queries @ keys, for one segment. Meanwhile it prefetches the values.
INLINE void compute_scores(const Cache *cache, const Runs *runs, Int16Tile *tile, const int type, const int rows) {
  const ptrdiff_t value_bytes = round_up(cache->value_dim, ALIGNMENT) * bytes_of(type);
  for (int t = 0; t < runs->count * RUN; t += PANEL) {
    const ptrdiff_t block_offset = runs->block_bytes[t / RUN];
    const ptrdiff_t offset = runs->offsets[t / RUN] + t % RUN;
    ivec sums[TILE_ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (ivec){0};
    accumulate(sums, tile->queries[0], sizeof tile->queries[0] / 2,
               (const char *)cache->keys + block_offset + offset * column_bytes(type),
               2 * cache->block_size * bytes_of(type), cache->key_dim / 2,
               (const char *)cache->values + block_offset + offset * value_bytes, type, rows);
    UNROLLED(int half = 0; half < 2; half++) {
      const ptrdiff_t at = block_offset + (offset + half * LANES) * sizeof(float);
      const vec scales = load((const char *)cache->key_scales + at);
      store(tile->value_scales + t + half * LANES, load((const char *)cache->value_scales + at));
      UNROLLED(int r = 0; r < rows; r++)
        store(tile->scores[r] + t + half * LANES,
              __builtin_convertvector(sums[r][half], vec) * (scales * tile->query_scales[r]));
    }
  }
}

// Turns the scores into weights, which take over the values' scales. Each stage runs over all rows, so that one row's
// sum across lanes overlaps with the next row's work.
static void softmax_weights(const Queries *queries, Int16Tile *tile, int start, int end, Partial *partial,
                            float *scales) {
  const Attention *op = &queries->instruction->attention;
  const int count = round_up(end - start, RUN);
  const int rows = queries->rows;
  const bool is_plain = !op->softcap && !op->slopes && !op->biases.data &&
                        start + count <= last_visible(queries, 0) + 1 &&
                        start >= first_visible(op, position_of(queries, rows - 1));
  for (int t = end - start; t < count; t++) tile->value_scales[t] = 0; // Nothing has written these.
  for (int r = 0; r < rows; r++) {
    float *scores = tile->scores[r];
    if (!is_plain) {
      const int first = first_visible(op, position_of(queries, r));
      const int last = last_visible(queries, r);
      for (int t = 0; t < count; t += LANES)
        store(scores + t, adjust_scores(queries, r, start + t, first, last, load(scores + t)));
    }
    vec peaks = splat(-INFINITY);
    for (int t = 0; t < count; t += PANEL) peaks = larger(peaks, larger(load(scores + t), load(scores + t + LANES)));
    partial->peak[r] = max_lanes(peaks);
  }
  for (int r = 0; r < rows; r++) {
    const float shift = partial->peak[r] == -INFINITY ? 0 : partial->peak[r];
    vec totals = splat(0);
    vec squares = splat(0);
#pragma GCC unroll 2
    for (int t = 0; t < count; t += LANES) {
      const vec weight = power_of_two((load(tile->scores[r] + t) - shift) * LOG2_E);
      const vec scaled = weight * load(tile->value_scales + t);
      totals += weight;
      squares = mul_add(scaled, scaled, squares);
      store(tile->scores[r] + t, scaled);
    }
    partial->total[r] = sum_lanes(totals);
    scales[r] = scale_for(squares);
  }
  for (int r = 0; r < rows; r++) {
    const float factor = 1 / scales[r];
    for (int t = 0; t < count; t += PANEL)
      store_scaled_int16(tile->weights[r] + t, load(tile->scores[r] + t), load(tile->scores[r] + t + LANES), factor);
  }
}

// out = weights @ values, for one segment. Meanwhile it prefetches the keys of `later`.
INLINE void sum_values(const Cache *cache, const Runs *runs, const Runs *later, const Int16Tile *tile,
                       const float *scales, float *out, const int type, const int rows) {
  const ptrdiff_t step = 2 * round_up(cache->value_dim, ALIGNMENT) * bytes_of(type);
  for (int d = 0; d < cache->value_dim; d += PANEL) {
    ivec sums[TILE_ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (ivec){0};
    for (int i = 0; i < runs->count; i++) {
      const int next = min(i, later->count - 1);
      const char *values =
          (const char *)cache->values + runs->block_bytes[i] + runs->offsets[i] / 2 * step + d * column_bytes(type);
      const char *ahead = (const char *)cache->keys + later->block_bytes[next] +
                          (later->offsets[next] * cache->key_dim + d * RUN) * bytes_of(type);
      const char *scales_ahead = (const char *)(d ? cache->value_scales : cache->key_scales) +
                                 later->block_bytes[next] + later->offsets[next] * 4;
      prefetch(scales_ahead);
      prefetch(scales_ahead + 64);
      accumulate(sums, tile->weights[0] + i * RUN, sizeof tile->weights[0] / 2, values, step, RUN / 2, ahead, type,
                 rows);
    }
    UNROLLED(int i = 0; i < 2 * rows; i++)
      store(out + d * rows + i * LANES, __builtin_convertvector(sums[i / 2][i % 2], vec) * scales[i / 2]);
  }
}

INLINE void attend_as(const Queries *queries, Int16Tile *tile, int start, int end, Partial *partial, const int type) {
  const Attention *op = &queries->instruction->attention;
  const int rows = queries->rows;
  const Runs runs = runs_of(&op->cache, queries->block_table, queries->kv_head, start, end);
  const Runs later = runs_after(queries, end);
  float scales[TILE_ROWS];
#define SCORE(n) compute_scores(&op->cache, &runs, tile, type, n)
  DISPATCH_ROWS(rows, TILE_ROWS, SCORE)
  softmax_weights(queries, tile, start, end, partial, scales);
#define MIX_VALUES(n) sum_values(&op->cache, &runs, &later, tile, scales, partial->values, type, n)
  DISPATCH_ROWS(rows, TILE_ROWS, MIX_VALUES)
}

void attend_int16(const Queries *queries, Int16Tile *tile, int start, int end, Partial *partial) {
  if (queries->instruction->attention.cache.type == INT8) attend_as(queries, tile, start, end, partial, INT8);
  else attend_as(queries, tile, start, end, partial, INT16);
}
