// Reads keys and values at scattered positions of a KV cache of any type, as floats.
#pragma once
#include "functions.h"

enum { GATHERED = ALIGNMENT }; // Positions that are read at once.

// Where each of those positions lies: the bytes up to its block and head, and its place in the block.
typedef struct {
  ptrdiff_t block_bytes[GATHERED];
  int offsets[GATHERED];
} Places;

INLINE void set_place(Places *places, int i, const Cache *cache, const int32_t *block_table, int head, int position) {
  places->block_bytes[i] = block_table[position / cache->block_size] * cache->block_stride + head * cache->head_stride;
  places->offsets[i] = position % cache->block_size;
}

INLINE float scale_at(const void *scales, const Places *places, int i) {
  return scales ? ((const float *)((const char *)scales + places->block_bytes[i]))[places->offsets[i]] : 1;
}

// The sequence that a token of the step belongs to.
INLINE int sequence_of(const Batch *batch, int token) {
  int low = 0;
  for (int high = batch->num_sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (batch->query_starts[middle] <= token) low = middle;
    else high = middle;
  }
  return low;
}

INLINE int position_in(const Batch *batch, int sequence, int token) {
  return batch->context_lengths[sequence] - (batch->query_starts[sequence + 1] - token);
}

// Writes the keys as [key_dim][GATHERED].
void gather_keys(const Cache *cache, const Places *places, float *out);
// Writes the values as [GATHERED][padded value_dim].
void gather_values(const Cache *cache, const Places *places, float *out);
// scores = queries @ keys, for a tile of queries and the result of `gather_keys`. Queries and scores are tiled.
void score_gathered(const float *queries, int rows, const float *keys, int key_dim, float *scores);
