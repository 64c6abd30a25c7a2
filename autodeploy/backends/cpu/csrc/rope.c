// Rotary position embedding (RoPE), and the writing of keys and values into the KV cache.
#include "int16.h"

// Applies RoPE to one head of one token.
static void rotate(const Rotation *rotation, int token, const float *x, float *out, int head_dim) {
  const int dim = rotation->dim;
  const int half = dim / 2;
  memcpy(out + dim, x + dim, (head_dim - dim) * sizeof(float));
  if (!dim) return;
  const float *cos = row_of(rotation->cos, token);
  const float *sin = row_of(rotation->sin, token);
  if (rotation->interleaved) {
    for (int i = 0; i < dim; i += 2) {
      out[i] = x[i] * cos[i] - x[i + 1] * sin[i];
      out[i + 1] = x[i + 1] * cos[i + 1] + x[i] * sin[i + 1];
    }
    return;
  }
  for (int i = 0, j = half; i < half; i += LANES, j += LANES) {
    const int left = half - i;
    vec first = load_some(x + i, left, 0);
    vec second = load_some(x + j, left, 0);
    store_some(out + i, left, first * load_some(cos + i, left, 0) - second * load_some(sin + i, left, 0));
    store_some(out + j, left, second * load_some(cos + j, left, 0) + first * load_some(sin + j, left, 0));
  }
}

// Writes x[i] to element i * stride of `to`.
INLINE void scatter(char *to, int type, ptrdiff_t stride, const float *x, int count) {
  if (type == FLOAT32) {
    for (int i = 0; i < count; i++) ((float *)to)[i * stride] = x[i];
    return;
  }
  for (int i = 0; i < count; i += LANES) {
    uint16_t halves[LANES];
    hvec converted = to_half(load_some(x + i, count - i, 0));
    memcpy(halves, &converted, sizeof halves);
    for (int j = 0; j < min(LANES, count - i); j++) ((uint16_t *)to)[(i + j) * stride] = halves[j];
  }
}

// As `scatter`, but as int8 codes, of which the largest is 127 or -127. Returns their scale.
static float scatter_int8(int8_t *to, ptrdiff_t stride, const float *x, int count) {
  vec peaks = splat(0);
  for (int i = 0; i < count; i += LANES) peaks = larger_magnitude(peaks, load_some(x + i, count - i, 0));
  const float peak = max_magnitude(peaks);
  const float factor = 127 / (peak > 1e-30f ? peak : 1e-30f);
  for (int i = 0; i < count; i += LANES) {
    int8_t codes[LANES];
    store_bytes(codes, load_some(x + i, count - i, 0) * factor);
    for (int j = 0; j < min(LANES, count - i); j++) to[(i + j) * stride] = codes[j];
  }
  return peak / 127 + peak * 0; // NaN unless all are finite.
}

// As `scatter`, but as pairs of int16 codes. attention_int16.c says how large they may be. Returns their scale.
static float scatter_int16_key(int32_t *to, ptrdiff_t stride, const float *x, int count) {
  int16_t codes[MAX_HEAD_DIM];
  const float scale = round_to_int16(codes, x, count);
  for (int i = 0; i < count / 2; i++) memcpy(to + i * stride, codes + 2 * i, sizeof *to);
  return scale;
}

// Writes the first or the second int16 of each pair, and returns the scale. Another thread may be writing the other.
static float scatter_int16_value(int16_t *to, const float *x, int count) {
  vec peaks = splat(0);
  for (int i = 0; i < count; i += LANES) peaks = larger_magnitude(peaks, load_some(x + i, count - i, 0));
  const float peak = max_magnitude(peaks);
  const float factor = MAX_VALUE_CODE / (peak > 1e-30f ? peak : 1e-30f);
  for (int i = 0; i < count; i += LANES) store_spaced_int16(to + 2 * i, load_some(x + i, count - i, 0) * factor);
  return peak / MAX_VALUE_CODE + peak * 0;
}

// Rotates one token's keys, and stores them and its values in a slot of the KV cache. `key` is scratch for one head.
static void write_cache(const Rope *op, int token, int slot, float *key) {
  const Cache *cache = &op->cache;
  const int bytes = bytes_of(cache->type);
  const int offset = slot % cache->block_size;
  for (int head = 0; head < cache->heads; head++) {
    const ptrdiff_t block_offset = slot / cache->block_size * cache->block_stride + head * cache->head_stride;
    rotate(&op->rotation, token, row_of(op->key, token) + head * cache->key_dim, key, cache->key_dim);
    char *keys = (char *)cache->keys + block_offset + offset * bytes;
    char *values = (char *)cache->values + block_offset + offset * round_up(cache->value_dim, ALIGNMENT) * bytes;
    const float *value = row_of(op->value, token) + head * cache->value_dim;
    if (!cache->key_scales) {
      scatter(keys, cache->type, cache->block_size, key, cache->key_dim);
      scatter(values, cache->type, 1, value, cache->value_dim);
      continue;
    }
    float *key_scale = (float *)((char *)cache->key_scales + block_offset) + offset;
    float *value_scale = (float *)((char *)cache->value_scales + block_offset) + offset;
    if (cache->type == INT8) {
      *key_scale = scatter_int8((int8_t *)keys, cache->block_size, key, cache->key_dim);
      *value_scale = scatter_int8((int8_t *)values, 1, value, cache->value_dim);
    } else {
      int16_t *pairs = (int16_t *)values - offset % 2 * (round_up(cache->value_dim, ALIGNMENT) - 1);
      *key_scale = scatter_int16_key((int32_t *)(keys + offset * bytes), cache->block_size, key, cache->key_dim);
      *value_scale = scatter_int16_value(pairs, value, cache->value_dim);
    }
  }
}

void run_rope(const Instruction *instruction, int rows, Thread *thread) {
  const Rope *op = &instruction->rope;
  FOR_MY_SHARE(token, rows, thread) {
    const float *query = row_of(op->query, token);
    for (int i = 0; i < instruction->width; i += op->head_dim)
      rotate(&op->rotation, token, query + i, row_of(instruction->out, token) + i, op->head_dim);
    if (instruction->kernel == WRITE_CACHE) write_cache(op, token, thread->batch->slots[token], thread->own);
  }
}
