// Matrix products against packed weights, with the bias, activation and gate applied while the sums are in cache.
#include "functions.h"

enum {
  BLOCK_TILES = 144 / TILE_ROWS, // A block of input, these tiles by BLOCK_DEPTH, stays in the L2 cache.
  BLOCK_DEPTH = 1024,
  GROUP_PANELS = 256 / PANEL, // The most panels in one item of work.
  STREAM_AHEAD = 2048,        // Bytes by which prefetching leads when each weight is read once.
};
_Static_assert(BLOCK_TILES * TILE_ROWS * GROUP_PANELS * PANEL <= OWN_FLOATS, "an item's sums fit a thread's scratch");

typedef struct {
  const Instruction *instruction;
  const float *tiled; // The input. A tile that starts at row r starts at r * padded_depth.
  int rows, tiles, padded_depth;
  ptrdiff_t step, panel_bytes; // Bytes of weights for one k of a panel, and for a whole panel.
} Product;

static void finish(const Instruction *instruction, const float *sums, int first_row, int rows, int panel) {
  const Linear *op = &instruction->linear;
  vec low_bias = op->bias ? load(op->bias + panel * PANEL) : splat(0);
  vec high_bias = op->bias ? load(op->bias + panel * PANEL + LANES) : splat(0);
  int column = panel * (op->gated ? LANES : PANEL), left = instruction->width - column;
  for (int r = 0; r < rows; r++, sums += PANEL) {
    float *out = row_of(instruction->out, first_row + r) + column;
    vec low = activate(op->activation, load(sums) + low_bias), high = load(sums + LANES) + high_bias;
    if (op->gated) {
      store_some(out, left, low * high);
    } else {
      store_some(out, left, low);
      store_some(out + LANES, left - LANES, activate(op->activation, high));
    }
  }
}

// One tile of rows: memory is the limit, so several panels stream at once.
static void stream_panels(const Product *product, int panel, int end, float *sums) {
  const Panels *weight = &product->instruction->linear.weight;
  const int rows = product->rows, wide = WIDE_PANELS(rows);
  while (panel < end) {
    int panels = end - panel >= wide ? wide : 1;
    const char *b = (const char *)weight->data + panel * product->panel_bytes;
    Tile tile = {product->tiled, b, product->step, product->panel_bytes, sums, weight->depth, false, b + STREAM_AHEAD,
                 product->step};
    multiply(&tile, weight->type, rows, panels);
    for (int p = 0; p < panels; p++) finish(product->instruction, sums + p * rows * PANEL, 0, rows, panel++);
  }
}

// Several tiles of rows: arithmetic is the limit. While they pass over one panel, they fetch the next between them.
static void multiply_block(const Product *product, int first_tile, int tiles, int first_panel, int end, float *sums) {
  const Panels *weight = &product->instruction->linear.weight;
  const int passes = ceil_div(weight->depth, BLOCK_DEPTH), pass_depth = round_up(ceil_div(weight->depth, passes), PANEL);
  const ptrdiff_t share = ceil_div(product->step, tiles);
  for (int k = 0; k < weight->depth; k += pass_depth) {
    const int depth = min(pass_depth, weight->depth - k);
    const bool last_pass = k + depth == weight->depth;
    for (int panel = first_panel; panel < end; panel++) {
      const char *b = (const char *)weight->data + panel * product->panel_bytes + k * product->step;
      const char *next = b + product->panel_bytes;
      if (panel + 1 == end) next += last_pass ? -k * product->step : depth * product->step - (end - first_panel) * product->panel_bytes;
      for (int t = 0; t < tiles; t++) {
        int row = cut(product->rows, product->tiles, first_tile + t);
        int rows = cut(product->rows, product->tiles, first_tile + t + 1) - row;
        float *mine = passes == 1 ? sums : sums + ((panel - first_panel) * tiles + t) * TILE_ROWS * PANEL;
        const float *a = product->tiled + (ptrdiff_t)row * product->padded_depth + k * rows;
        Tile tile = {a, b, product->step, 0, mine, depth, k > 0, next + t * share * depth, share};
        multiply(&tile, weight->type, rows, 1);
        if (last_pass) finish(product->instruction, mine, row, rows, panel);
      }
    }
  }
}

void run_linear(const Instruction *instruction, int rows, Worker *worker) {
  const Linear *op = &instruction->linear;
  const int depth = op->weight.depth, panels = ceil_div(op->weight.count, PANEL), tiles = ceil_div(rows, TILE_ROWS);
  const ptrdiff_t step = PANEL * bytes_of(op->weight.type);
  Product product = {instruction, op->x.data, rows, tiles, round_up(depth, PANEL), step, step * depth};
  if (rows > 1) { // One row is tiled as it stands.
    FOR_MY_SHARE(t, tiles, worker) {
      int first = cut(rows, tiles, t), height = cut(rows, tiles, t + 1) - first;
      float *tiled = worker->shared + (ptrdiff_t)first * product.padded_depth;
      for (int r = 0; r < height; r++) tile_row(tiled, height, r, row_of(op->x, first + r), depth, 1);
    }
    product.tiled = worker->shared;
    barrier(worker);
  }
  // Items are small enough for the threads to end together, and no smaller: each one reads its block of input anew.
  const int blocks = ceil_div(tiles, BLOCK_TILES);
  const int group = tiles == 1 ? WIDE_PANELS(rows) : max(1, min(GROUP_PANELS, blocks * panels / (16 * worker->count)));
  const int groups = ceil_div(panels, group);
  for (int item; (item = claim(worker, blocks * groups)) >= 0;) {
    int first_tile = cut(tiles, blocks, item / groups), end_tile = cut(tiles, blocks, item / groups + 1);
    int panel = item % groups * group, end = min(panels, panel + group);
    if (tiles == 1) stream_panels(&product, panel, end, worker->own);
    else multiply_block(&product, first_tile, end_tile - first_tile, panel, end, worker->own);
  }
}
