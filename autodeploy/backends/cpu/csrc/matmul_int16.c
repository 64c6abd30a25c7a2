// Matmuls with bfloat16 weights as int16 (the PACKED type), which multiply up to twice as fast as floats.
// A bfloat16 has 8 significant bits, so its integer is held in 12: a signed 9-bit head, and a shift of 0 to 7.
// In a block the weights of a column have a norm below 2^16, and the inputs one below 2^15. So their sum is exact, and
// blocks are added in order, whatever the shape of the tile.
#include "matmul.h"
#include "int16.h"
#include "transpose.h"

// Four inputs of a panel (a quad) are four vectors of 16 bits, [pair of inputs][half][lane][2]. Each value has its head
// at the top and its shift at the bottom. The four bits between them, in the first three vectors, hold the fourth.
enum { HEAD = 0xff80, SHIFT = 7, SPARE = 0x78, VECTOR = 4 * LANES, QUAD_BYTES = 3 * VECTOR };
enum { SCALE_BYTES = PANEL * sizeof(float), BLOCK_BYTES = PACKED_BLOCK / 4 * QUAD_BYTES };

int64_t ad_packed_panel_bytes(int32_t depth) { return SCALE_BYTES + (int64_t)depth / PACKED_BLOCK * BLOCK_BYTES; }

INLINE svec decode_weights(u16vec encoded) { return shift_down((svec)(encoded & HEAD), (svec)(encoded & SHIFT)); }

// Reads a quad from its three stored vectors.
INLINE void unpack(const char *b, svec integers[4]) {
  u16vec held[3];
  UNROLLED(int i = 0; i < 3; i++) {
    held[i] = (u16vec)load(b + i * VECTOR);
    integers[i] = decode_weights(held[i]);
  }
  const u16vec last = held[2] & SPARE;
  const u16vec head = (held[0] << 9 & 0xf000) | (held[1] << 5 & 0x0f00) | (last << 1 & 0x80);
  integers[3] = shift_down((svec)head, (svec)(last >> 3 & SHIFT));
}

// Stores a quad as three vectors: the inverse of `unpack`.
INLINE void pack_quad(const u16vec quad[4], char *b) {
  const u16vec spare[3] = {quad[3] >> 9, quad[3] >> 5, (quad[3] >> 1 & 0x40) | (quad[3] & SHIFT) << 3};
  for (int i = 0; i < 3; i++) store((float *)(b + i * VECTOR), (vec)(quad[i] | (spare[i] & SPARE)));
}

// The smallest power of two under which a column's weights fit. It is not finite if one of them is not.
static float scale_of(const uint16_t *column, int depth) {
  vec peaks = splat(0);
  for (int k = 0; k < depth; k += PANEL) {
    const uvec pairs = (uvec)load(column + k);
    peaks = larger_magnitude(larger_magnitude(peaks, (vec)(pairs << 16)), (vec)(pairs & 0xffff0000));
  }
  const float peak = max_magnitude(peaks);
  if (!isfinite(peak)) return NAN;
  const float scale = ldexpf(1, max(peak > 0 ? ilogbf(peak) : 0, -100) - 14);
  float largest = 0;
  for (int block = 0; block < depth; block += PACKED_BLOCK) {
    vec squares = splat(0);
    for (int k = block; k < block + PACKED_BLOCK; k += PANEL) {
      const uvec pairs = (uvec)load(column + k);
      const vec even = (vec)(pairs << 16) * (1 / scale);
      const vec odd = (vec)(pairs & 0xffff0000) * (1 / scale);
      squares += even * even + odd * odd;
    }
    const float square = sum_lanes(squares);
    largest = square > largest ? square : largest;
  }
  int factor = 1;
  while (sqrtf(largest) > 65500 * factor) factor *= 2;
  return scale * factor;
}

// The head and shift of each scaled weight. From 128 on a value is a whole number already. Smaller ones are rounded.
INLINE uvec encode_weights(vec value) {
  ivec shift = 127 + 14 - ((ivec)value >> 23 & 0xff);
  shift = (shift | (shift > SHIFT)) & SHIFT;
  const vec head = nearest(value * (vec)((127 - SHIFT + shift) << 23));
  return ((uvec)__builtin_convertvector(head, ivec) << 7 & HEAD) | (uvec)shift;
}

void ad_pack(const uint16_t *columns, int64_t panels, int32_t depth, char *out) {
#pragma omp parallel for
  for (int64_t panel = 0; panel < panels; panel++) {
    const uint16_t *first = columns + panel * PANEL * depth;
    char *b = out + panel * ad_packed_panel_bytes(depth);
    float scales[PANEL];
    float inverses[PANEL];
    for (int c = 0; c < PANEL; c++) {
      scales[c] = scale_of(first + (ptrdiff_t)c * depth, depth);
      inverses[c] = isnan(scales[c]) ? 0 : 1 / scales[c];
    }
    memcpy(b, scales, SCALE_BYTES);
    b += SCALE_BYTES;
    for (int k = 0; k < depth; k += PANEL) {
      uvec halves[2][LANES];
      UNROLLED(int c = 0; c < PANEL; c++) {
        const uvec pairs = inverses[c] ? (uvec)load(first + (ptrdiff_t)c * depth + k) : (uvec){0};
        const uvec even = encode_weights((vec)(pairs << 16) * inverses[c]);
        halves[c / LANES][c % LANES] = even | encode_weights((vec)(pairs & 0xffff0000) * inverses[c]) << 16;
      }
      transpose(halves[0]);
      transpose(halves[1]);
      UNROLLED(int pair = 0; pair < LANES; pair += 2, b += QUAD_BYTES) {
        u16vec quad[4];
        UNROLLED(int i = 0; i < 4; i++) quad[i] = (u16vec)halves[i % 2][pair + i / 2];
        pack_quad(quad, b);
      }
    }
  }
}

// Rounds one row of input to int16, block by block.
void tile_packed_row(const Panels *weight, float *tiled, int rows, int row, const float *x) {
  Int16Block *rounded = (Int16Block *)tiled + row;
  int left = weight->inputs;
  for (; left >= PACKED_BLOCK; left -= PACKED_BLOCK, x += PACKED_BLOCK, rounded += rows)
    rounded->scale = round_to_int16(rounded->codes, x, PACKED_BLOCK);
  if (!left) return;
  memset(rounded->codes, 0, sizeof rounded->codes);
  rounded->scale = round_to_int16(rounded->codes, x, left);
}

// Adds the products of `blocks` blocks to the sums. The weights at `b` are packed, or else plain integers.
INLINE void multiply_rows(const Int16Block *a, const char *b, int blocks, float *sums, Prefetcher *shared,
                          const bool is_packed, const int rows) {
  Prefetcher ahead = *shared;
  for (; blocks > 0; blocks--, a += rows) {
    ivec dots[TILE_ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = (ivec){0};
#pragma GCC unroll 1
    for (int k = 0; k < PACKED_BLOCK; k += 8) {
      prefetch_due(&ahead, 2 * QUAD_BYTES);
      UNROLLED(int quad = 0; quad < 2; quad++, b += is_packed ? QUAD_BYTES : 4 * VECTOR) {
        svec integers[4];
        if (is_packed) unpack(b, integers);
        UNROLLED(int pair = 0; pair < 2; pair++) {
          const svec low = is_packed ? integers[2 * pair] : (svec)load(b + 2 * pair * VECTOR);
          const svec high = is_packed ? integers[2 * pair + 1] : (svec)load(b + (2 * pair + 1) * VECTOR);
          UNROLLED(int r = 0; r < rows; r++) add_pair(dots[r], low, high, a[r].codes + k + 4 * quad + 2 * pair);
        }
      }
    }
    UNROLLED(int i = 0; i < 2 * rows; i++) {
      const vec dot = __builtin_convertvector(dots[i / 2][i % 2], vec);
      store(sums + i * LANES, mul_add(dot, splat(a[i / 2].scale), load(sums + i * LANES)));
    }
  }
  *shared = ahead;
}

INLINE void clear_sums(float *sums, int rows) {
  for (int i = 0; i < 2 * rows; i++) store(sums + i * LANES, splat(0));
}

// Applies the scales of the weights, which start the panel, and writes one tile out.
static void finish_tile(const Matmul *matmul, float *sums, int row, int rows, int panel) {
  const char *scales = matmul->weight + panel * matmul->panel_bytes;
  for (int i = 0; i < 2 * rows; i++) store(sums + i * LANES, load(sums + i * LANES) * load(scales + i % 2 * VECTOR));
  epilogue(matmul, sums, row, rows, panel);
}

// Few rows: each tile unpacks the panel in its registers.
static void multiply_few(const Matmul *matmul, int first_tile, int tiles, int panel, const char *b, float *sums) {
  const int blocks = matmul->instruction->linear.weight.depth / PACKED_BLOCK;
  Prefetcher ahead = prefetcher_from(b + (tiles == 1 ? LONE_AHEAD : matmul->panel_bytes), tiles);
  for (int t = first_tile, row = first_row_of(matmul, t), rows; t < first_tile + tiles; t++, row += rows) {
    rows = first_row_of(matmul, t + 1) - row;
    const Int16Block *a = (const Int16Block *)matmul->tiled + (ptrdiff_t)row * blocks;
    prefetch_output(matmul, row, rows, panel);
    clear_sums(sums, rows);
#define MULTIPLY_FEW(n) multiply_rows(a, b, blocks, sums, &ahead, true, n)
    DISPATCH_ROWS(rows, PACKED_ROWS, MULTIPLY_FEW)
    finish_tile(matmul, sums, row, rows, panel);
  }
}

// Many rows: a chunk of the panel is unpacked once for all tiles.
static void multiply_many(const Matmul *matmul, int first_tile, int tiles, int panel, const char *b, float *all_sums) {
  enum { CHUNK_BLOCKS = 6 }; // So many stay in the L1 cache.
  svec integers[CHUNK_BLOCKS * PACKED_BLOCK];
  const int blocks = matmul->instruction->linear.weight.depth / PACKED_BLOCK;
  const int first = first_row_of(matmul, first_tile);
  Prefetcher ahead = prefetcher_from(b + matmul->panel_bytes, tiles);
  for (int block = 0; block < blocks; block += CHUNK_BLOCKS) {
    const int count = min(CHUNK_BLOCKS, blocks - block);
    const bool is_last = block + count == blocks;
    for (int k = 0; k < count * PACKED_BLOCK; k += 4, b += QUAD_BYTES) unpack(b, integers + k);
    for (int t = first_tile, row = first, rows; t < first_tile + tiles; t++, row += rows) {
      rows = first_row_of(matmul, t + 1) - row;
      const Int16Block *a = (const Int16Block *)matmul->tiled + (ptrdiff_t)row * blocks + block * rows;
      float *sums = all_sums + (row - first) * PANEL;
      if (block == 0) clear_sums(sums, rows);
      if (is_last) prefetch_output(matmul, row, rows, panel);
#define MULTIPLY_MANY(n) multiply_rows(a, (const char *)integers, count, sums, &ahead, false, n)
      DISPATCH_ROWS(rows, TILE_ROWS, MULTIPLY_MANY)
      if (is_last) finish_tile(matmul, sums, row, rows, panel);
    }
  }
}

void multiply_packed(const Matmul *matmul, int first_tile, int tiles, int panel, float *sums) {
  const char *b = matmul->weight + panel * matmul->panel_bytes + SCALE_BYTES;
  (matmul->rows <= FEW_PACKED_ROWS ? multiply_few : multiply_many)(matmul, first_tile, tiles, panel, b, sums);
}

void look_up_packed(const Panels *table, ptrdiff_t id, float *out) {
  const char *b = (const char *)table->data + id / PANEL * ad_packed_panel_bytes(table->depth);
  const int half = id % PANEL / LANES;
  const int lane = id % LANES;
  const float scale = load(b + half * VECTOR)[lane];
  for (int k = 0; k < table->inputs; k += 4) {
    svec integers[4];
    unpack(b + SCALE_BYTES + k / 4 * QUAD_BYTES, integers);
    for (int i = 0; i < min(4, table->inputs - k); i++)
      out[k + i] = integers[i / 2 * 2 + half][2 * lane + i % 2] * scale;
  }
}
