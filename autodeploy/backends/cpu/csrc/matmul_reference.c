// The float32 matmul with which the model's own code reads quantized weights, to give verification its reference.
// It shares no layout and no decoding with the matmuls that it checks: the weights are the rows of its tiles.
#include "kernels.h"

enum { ITEM_ROWS = 8 * TILE_ROWS, CHUNK = 512 }; // A chunk of all inputs stays in the L2 cache for an item's tiles.

// The parabola is that of autodeploy/quantization/levels.py.
INLINE vec level_of(vec code) { return nearest(((vec)((ivec)code & 0x7fffffff) * (15.0f / 64) + 37.0f / 16) * code); }

// Dequantizes `depth` inputs of one row from input `start` on, into a tile of `rows` rows.
static void dequantize_row(const CodeMatmul *job, int row, int start, int depth, float *tiled, int rows) {
  const int8_t *codes = job->codes + (ptrdiff_t)row * job->depth + start;
  const float *scales = job->scales + ((ptrdiff_t)row * job->depth + start) / job->group;
  for (int k = 0, end = job->group; k < depth; end += job->group, scales++) {
    for (; k < end; k += PANEL, tiled += rows * PANEL) {
      prefetch(codes + k + (ptrdiff_t)TILE_ROWS * job->depth);
      UNROLLED(int i = 0; i < PANEL; i += LANES) {
        const vec code = __builtin_convertvector(widen_bytes(load_bytes(codes + k + i)), vec);
        store(tiled + i, (job->is_nonlinear ? level_of(code) : code) * *scales);
      }
    }
  }
}

void ad_multiply_codes(const CodeMatmul *job) {
#pragma omp parallel for schedule(dynamic)
  for (int first = 0; first < job->height; first += ITEM_ROWS) {
    _Alignas(64) float tiled[TILE_ROWS * CHUNK];
    for (int start = 0; start < job->depth; start += CHUNK) {
      const int depth = min(CHUNK, job->depth - start);
      for (int row = first; row < min(first + ITEM_ROWS, job->height); row += TILE_ROWS) {
        const int rows = min(TILE_ROWS, job->height - row);
        for (int r = 0; r < rows; r++) dequantize_row(job, row + r, start, depth, tiled + r * PANEL, rows);
        for (ptrdiff_t panel = 0; panel < job->panels; panel++) {
          const char *x = (const char *)(job->x + (panel * job->depth + start) * PANEL);
          float *sums = job->out + (panel * job->height + row) * PANEL;
          const Tile tile = {tiled, x, PANEL * sizeof(float), 0, sums, depth, start > 0, x, 0};
          multiply_tile(&tile, FLOAT32, rows, 1);
        }
      }
    }
  }
}
