// What attention over floats shares with attention over 16-bit integers.
#pragma once
#include "functions.h"

enum { SEGMENT = 256 };

// Rows of one sequence that attend through one KV head. Row i is query head i % group of token i / group.
typedef struct {
  const Instruction *instruction;
  const int32_t *block_table;
  int kv_head, group, first_row, rows;
  int first_token, first_position; // Of the sequence's part of this step.
  const int32_t *horizons;         // By token. Null where all tokens are causal.
  const int32_t *blocks_after;      // Of the step's next sequence, or of this one if it is the last.
  int length_after;
} Queries;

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
INLINE ptrdiff_t tiled_at(int rows, int r, int k) { return (k / PANEL * rows + r) * PANEL + k % PANEL; }

INLINE const char *kv_block_at(const Queries *queries, const void *base, int position) {
  const Cache *cache = &queries->instruction->attention.cache;
  return (const char *)base + queries->block_table[position / cache->block_size] * cache->block_stride +
         queries->kv_head * cache->head_stride;
}

// Applies all that changes the scores of row `r` for the positions from `t` on, before the softmax.
INLINE vec amended(const Queries *queries, int r, int t, int first, int last, vec score) {
  const Attention *op = &queries->instruction->attention;
  if (op->softcap) score = op->softcap * hyperbolic_tangent(score / op->softcap);
  if (op->slopes) {
    const vec distances = __builtin_convertvector(lane_numbers() + (t - position_of(queries, r)), vec);
    score = mul_add(splat(op->slopes[head_of(queries, r)]), distances, score);
  }
  if (t >= first && t + LANES <= last + 1) return score;
  const ivec positions = lane_numbers() + t;
  return choose((positions >= first) & (positions <= last), score, splat(-INFINITY));
}

// attention_int16.c
typedef struct {
  float scores[TILE_ROWS][SEGMENT + LANES], value_scales[SEGMENT], query_scales[ALIGNMENT];
  int16_t weights[TILE_ROWS][SEGMENT + ALIGNMENT], queries[TILE_ROWS][MAX_HEAD_DIM + ALIGNMENT]; // Padded to spread over the cache.
} WordTile;
void round_queries(const Queries *queries, WordTile *tile);
void attend_words(const Queries *queries, WordTile *tile, int start, int end, Partial *partial);
