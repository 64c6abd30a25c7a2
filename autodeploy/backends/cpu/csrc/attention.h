// What attention over a float or int8 KV cache shares with attention over an int16 one.
#pragma once
#include "functions.h"

enum { SEGMENT = 256 }; // Positions of the context in one partial softmax.

// Rows of one sequence that attend through one KV head. Row i is query head i % group of token i / group.
typedef struct {
  const Instruction *instruction;
  const int32_t *block_table;
  int kv_head, group, first_row, rows;
  int first_token, first_position; // Of the sequence's part of this step.
  const int32_t *horizons;         // By token. Null where all tokens are causal.
  const int32_t *blocks_after;     // For prefetching: the block table of the next sequence, or of the last one.
  int length_after;
} Queries;

// A partial softmax over some of the context, as in FlashAttention.
typedef struct {
  float peak[ALIGNMENT], total[ALIGNMENT]; // For each row: the largest score, and the sum of exp(score - peak).
  float values[];                          // Tiled, and weighted by exp(score - peak).
} Partial;

INLINE int position_of(const Queries *queries, int r) {
  return queries->first_position + (queries->first_row + r) / queries->group;
}
INLINE int token_of(const Queries *queries, int r) {
  return queries->first_token + (queries->first_row + r) / queries->group;
}
INLINE int head_of(const Queries *queries, int r) {
  return queries->kv_head * queries->group + (queries->first_row + r) % queries->group;
}
INLINE int last_visible(const Queries *queries, int r) {
  return queries->horizons ? queries->horizons[token_of(queries, r)] : position_of(queries, r);
}
INLINE int first_visible(const Attention *op, int position) {
  if (!op->window) return 0;
  return op->chunked ? position - position % op->window : max(0, position - op->window + 1);
}
// The index of row `r` and column `k` in the tiled layout of `Tile`.
INLINE ptrdiff_t tiled_at(int rows, int r, int k) { return (k / PANEL * rows + r) * PANEL + k % PANEL; }

// The start of this KV head in the block that holds `position`. `base` is the keys, the values or their scales.
INLINE const char *kv_block_at(const Queries *queries, const void *base, int position) {
  const Cache *cache = &queries->instruction->attention.cache;
  return (const char *)base + queries->block_table[position / cache->block_size] * cache->block_stride +
         queries->kv_head * cache->head_stride;
}

// Applies the soft cap, ALiBi, the biases and the mask to the scores of row `r` for the positions from `t` on.
INLINE vec adjust_scores(const Queries *queries, int r, int t, int first, int last, vec score) {
  const Attention *op = &queries->instruction->attention;
  if (op->softcap) score = op->softcap * hyperbolic_tangent(score / op->softcap);
  if (op->slopes) {
    const vec distances = __builtin_convertvector(lane_numbers() + (t - position_of(queries, r)), vec);
    score = mul_add(splat(op->slopes[head_of(queries, r)]), distances, score);
  }
  if (op->biases.data && position_of(queries, r) - t < op->num_biases + LANES) {
    const float *biases = row_of(op->biases, token_of(queries, r)) + head_of(queries, r) * op->num_biases;
    for (int i = 0, distance = position_of(queries, r) - t; i < LANES && distance >= 0; i++, distance--)
      if (distance < op->num_biases) score[i] += biases[distance];
  }
  if (t >= first && t + LANES <= last + 1) return score;
  const ivec positions = lane_numbers() + t;
  return choose((positions >= first) & (positions <= last), score, splat(-INFINITY));
}

// attention_int16.c
typedef struct {
  float scores[TILE_ROWS][SEGMENT + LANES], value_scales[SEGMENT], query_scales[ALIGNMENT];
  // The rows are padded to spread over the sets of the CPU's cache.
  int16_t weights[TILE_ROWS][SEGMENT + ALIGNMENT], queries[TILE_ROWS][MAX_HEAD_DIM + ALIGNMENT];
} Int16Tile;
void round_queries(const Queries *queries, Int16Tile *tile);
void attend_int16(const Queries *queries, Int16Tile *tile, int start, int end, Partial *partial);
