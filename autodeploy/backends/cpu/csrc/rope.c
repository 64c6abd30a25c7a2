// Rotary position embedding, alone or on the way into the cache.
#include "kernels.h"

static void rotate(const Rotation *rotation, int token, const float *x, float *out, int head_dim) {
  const int dim = rotation->dim, half = dim / 2;
  memcpy(out + dim, x + dim, (head_dim - dim) * sizeof(float));
  if (!dim) return;
  const float *cos = row_of(rotation->cos, token), *sin = row_of(rotation->sin, token);
  if (rotation->interleaved) {
    for (int i = 0; i < dim; i += 2) {
      out[i] = x[i] * cos[i] - x[i + 1] * sin[i];
      out[i + 1] = x[i + 1] * cos[i + 1] + x[i] * sin[i + 1];
    }
    return;
  }
  for (int i = 0, j = half; i < half; i += LANES, j += LANES) {
    const int left = half - i;
    vec first = load_some(x + i, left, 0), second = load_some(x + j, left, 0);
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

static void write_cache(const Rope *op, int token, int slot, float *key) {
  const Cache *cache = &op->cache;
  const int bytes = bytes_of(cache->type), offset = slot % cache->page_size;
  for (int head = 0; head < cache->heads; head++) {
    const ptrdiff_t page = slot / cache->page_size * cache->page_stride + head * cache->head_stride;
    rotate(&op->rotation, token, row_of(op->key, token) + head * cache->key_dim, key, cache->key_dim);
    scatter((char *)cache->keys + page + offset * bytes, cache->type, cache->page_size, key, cache->key_dim);
    scatter((char *)cache->values + page + offset * round_up(cache->value_dim, ALIGNMENT) * bytes, cache->type, 1,
            row_of(op->value, token) + head * cache->value_dim, cache->value_dim);
  }
}

void run_rope(const Instruction *instruction, int rows, Worker *worker) {
  const Rope *op = &instruction->rope;
  FOR_MY_SHARE(token, rows, worker) {
    const float *query = row_of(op->query, token);
    for (int i = 0; i < instruction->width; i += op->head_dim)
      rotate(&op->rotation, token, query + i, row_of(instruction->out, token) + i, op->head_dim);
    if (instruction->kernel == WRITE_CACHE) write_cache(op, token, worker->batch->slots[token], worker->own);
  }
}
