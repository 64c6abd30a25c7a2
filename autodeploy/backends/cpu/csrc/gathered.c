#include "gathered.h"

// Reads element `index` from each of LANES places.
INLINE vec load_lanes(const char *const *starts, ptrdiff_t index, const int type) {
  if (type == FLOAT16) {
    hvec halves = {0};
    UNROLLED(int i = 0; i < LANES; i++) halves[i] = ((const uint16_t *)starts[i])[index];
    return from_half(halves);
  }
  ivec lanes = {0};
  UNROLLED(int i = 0; i < LANES; i++) {
    if (type == FLOAT32) lanes[i] = ((const int32_t *)starts[i])[index];
    else lanes[i] = type == INT8 ? ((const int8_t *)starts[i])[index] : ((const int16_t *)starts[i])[index];
  }
  return type == FLOAT32 ? (vec)lanes : __builtin_convertvector(lanes, vec);
}

INLINE void gather_keys_as(const Cache *cache, const Places *places, float *out, const int type) {
  const int pair = type == INT16 ? 2 : 1;
  const ptrdiff_t size = cache->block_size;
  for (int first = 0; first < GATHERED; first += LANES) {
    const char *starts[LANES];
    vec scales;
    for (int i = 0; i < LANES; i++) {
      const ptrdiff_t offset = places->offsets[first + i] * pair * bytes_of(type);
      starts[i] = (const char *)cache->keys + places->block_bytes[first + i] + offset;
      scales[i] = scale_at(cache->key_scales, places, first + i);
    }
    for (int k = 0; k < cache->key_dim; k++)
      store(out + k * GATHERED + first, load_lanes(starts, k / pair * pair * size + k % pair, type) * scales);
  }
}

void gather_keys(const Cache *cache, const Places *places, float *out) {
  switch (cache->type) {
  case FLOAT32: return gather_keys_as(cache, places, out, FLOAT32);
  case FLOAT16: return gather_keys_as(cache, places, out, FLOAT16);
  case INT16: return gather_keys_as(cache, places, out, INT16);
  default: return gather_keys_as(cache, places, out, INT8);
  }
}

void gather_values(const Cache *cache, const Places *places, float *out) {
  const int dim = round_up(cache->value_dim, ALIGNMENT);
  for (int i = 0; i < GATHERED; i++, out += dim) {
    const char *block = (const char *)cache->values + places->block_bytes[i];
    const ptrdiff_t offset = places->offsets[i];
    const float scale = scale_at(cache->value_scales, places, i);
    if (cache->type == FLOAT32) {
      memcpy(out, (const float *)block + offset * dim, dim * sizeof(float));
    } else if (cache->type == FLOAT16) {
      for (int d = 0; d < dim; d += LANES) {
        hvec halves;
        memcpy(&halves, (const uint16_t *)block + offset * dim + d, sizeof halves);
        store(out + d, from_half(halves));
      }
    } else if (cache->type == INT8) {
      const int8_t *restrict codes = (const int8_t *)block + offset * dim;
      for (int d = 0; d < dim; d++) out[d] = codes[d] * scale;
    } else {
      const int16_t *codes = (const int16_t *)block + offset / 2 * 2 * dim + offset % 2;
      for (int d = 0; d < dim; d++) out[d] = codes[2 * d] * scale;
    }
  }
}

void score_gathered(const float *queries, int rows, const float *keys, int key_dim, float *scores) {
  for (int i = 0; i < GATHERED; i += PANEL) {
    const char *panel = (const char *)(keys + i);
    Tile tile = {queries, panel, GATHERED * sizeof(float), 0, scores + i * rows, key_dim, false, panel, 0};
    multiply_tile(&tile, FLOAT32, rows, 1);
  }
}
