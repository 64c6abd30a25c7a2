// Matrix products against packed weights, with the bias, activation and gate applied while the sums are in cache.
#include "functions.h"
#include "matmul.h"

enum {
  BLOCK_TILES = 144 / TILE_ROWS, // A block of input, these tiles by BLOCK_DEPTH, stays in the L2 cache.
  BLOCK_DEPTH = 1024,
  GROUP_PANELS = 256 / PANEL, // The most panels in one item of work.
};
_Static_assert(BLOCK_TILES * TILE_ROWS * GROUP_PANELS * PANEL <= OWN_FLOATS, "an item's sums fit a thread's scratch");

static void finish(const Product *product, float *sums, int first_row, int rows, int panel) {
  if (product->batch) project_up(product, sums, first_row, first_row + rows, panel);
  const Instruction *instruction = product->instruction;
  const Linear *op = &instruction->linear;
  vec low_bias = product->bias ? load(product->bias + panel * PANEL) : splat(0);
  vec high_bias = product->bias ? load(product->bias + panel * PANEL + LANES) : splat(0);
  const int width = product->pairs ? instruction->width / op->slots : instruction->width;
  const int column = panel * (op->gated ? LANES : PANEL), left = width - column;
  for (int r = first_row; r < first_row + rows; r++, sums += PANEL) {
    float *out = column + (product->pairs ? row_of(instruction->out, product->pairs[r] / op->slots) +
                                                product->pairs[r] % op->slots * width
                                          : row_of(instruction->out, r));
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
    const char *b = product->weight + panel * product->panel_bytes;
    Tile tile = {product->tiled, b, product->step, product->panel_bytes, sums, weight->depth, false, b + STREAM_AHEAD,
                 product->step};
    multiply(&tile, weight->type, rows, panels);
    for (int p = 0; p < panels; p++) finish(product, sums + p * rows * PANEL, 0, rows, panel++);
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
      const char *b = product->weight + panel * product->panel_bytes + k * product->step;
      const char *next = b + product->panel_bytes;
      if (panel + 1 == end) next += last_pass ? -k * product->step : depth * product->step - (end - first_panel) * product->panel_bytes;
      for (int t = 0; t < tiles; t++) {
        int row = first_row_of(product, first_tile + t);
        int rows = first_row_of(product, first_tile + t + 1) - row;
        float *mine = passes == 1 ? sums : sums + ((panel - first_panel) * tiles + t) * TILE_ROWS * PANEL;
        const float *a = product->tiled + (ptrdiff_t)row * product->padded_depth + k * rows;
        Tile tile = {a, b, product->step, 0, mine, depth, k > 0, next + t * share * depth, share};
        multiply(&tile, weight->type, rows, 1);
        if (last_pass) finish(product, mine, row, rows, panel);
      }
    }
  }
}

static void multiply_coded_panels(const Product *product, int first_tile, int tiles, int panel, int end, float *sums) {
  const ptrdiff_t share = product->panel_bytes / tiles;
  for (; panel < end; panel++) {
    const char *b = product->weight + panel * product->panel_bytes;
    for (int t = 0, row = first_row_of(product, first_tile), rows; t < tiles; t++, row += rows) {
      rows = first_row_of(product, first_tile + t + 1) - row;
      const Ahead ahead = ahead_from(b + (tiles == 1 ? LONE_AHEAD : product->panel_bytes + t * share), tiles);
      const float *a = product->tiled + (ptrdiff_t)row * product->padded_depth;
      multiply_coded(&product->instruction->linear.weight, a, b, sums, rows, ahead);
      finish(product, sums, row, rows, panel);
    }
  }
}

static void multiply_packed_panels(const Product *product, int first_tile, int tiles, int panel, int end, float *sums) {
  const int first = first_row_of(product, first_tile);
  for (; panel < end; panel++) {
    multiply_packed(product, first_tile, tiles, product->weight + panel * product->panel_bytes, sums);
    for (int t = first_tile, row = first, rows; t < first_tile + tiles; t++, row += rows) {
      rows = first_row_of(product, t + 1) - row;
      finish(product, sums + (row - first) * PANEL, row, rows, panel);
    }
  }
}

Product plan_product(const Instruction *instruction, int expert, int rows, int threads) {
  const Linear *op = &instruction->linear;
  Product product = {instruction, .rows = rows, .tiles = ceil_div(rows, TILE_ROWS)};
  product.padded_depth = round_up(op->weight.depth, PANEL), product.panels = ceil_div(op->weight.count, PANEL);
  product.step = PANEL * bytes_of(op->weight.type), product.panel_bytes = product.step * op->weight.depth;
  if (op->weight.type == PACKED) {
    if (rows <= FEW_PACKED_ROWS) product.tiles = ceil_div(rows, PACKED_ROWS);
    product.panel_bytes = ad_packed_panel_bytes(op->weight.depth);
    product.padded_depth = op->weight.depth / PACKED_BLOCK * (sizeof(Rounded16) / sizeof(float));
  } else if (is_coded(&op->weight)) {
    product.panel_bytes = coded_panel_bytes(&op->weight);
  }
  if (op->weight.type == INT8 || op->weight.type == INT4) {
    product.tiles = ceil_div(rows, CODED_ROWS);
    product.padded_depth = op->weight.terms * op->weight.depth / BLOCK * (sizeof(Rounded) / sizeof(float));
  }
  product.weight = (const char *)op->weight.data + (ptrdiff_t)expert * product.panels * product.panel_bytes;
  product.bias = op->bias ? op->bias + (ptrdiff_t)expert * product.panels * PANEL : NULL;
  // Items are small enough for the threads to end together, and no smaller: each one reads its block of input anew.
  product.blocks = ceil_div(product.tiles, BLOCK_TILES * (op->weight.terms ? TILE_ROWS / CODED_ROWS : 1));
  const int even = product.blocks * product.panels * max(1, op->slots) / (16 * threads);
  product.group = product.tiles == 1 && !is_coded(&op->weight) ? WIDE_PANELS(rows) : max(1, min(GROUP_PANELS, even));
  product.groups = ceil_div(product.panels, product.group);
  return product;
}

void tile_input(const Product *product, int tile) {
  const Linear *op = &product->instruction->linear;
  const int first = first_row_of(product, tile), end = first_row_of(product, tile + 1);
  float *tiled = (float *)product->tiled + (ptrdiff_t)first * product->padded_depth;
  for (int r = first; r < end; r++) {
    const float *x = row_of(op->x, product->pairs ? product->pairs[r] / op->slots : r);
    if (op->own_inputs) x += product->pairs[r] % op->slots * op->weight.inputs;
    if (op->weight.type == PACKED) tile_packed_row(&op->weight, tiled, end - first, r - first, x);
    else if (is_coded(&op->weight)) tile_coded_row(&op->weight, tiled, end - first, r - first, x);
    else tile_row(tiled, end - first, r - first, x, op->weight.depth, 1);
  }
}

void multiply_item(const Product *product, int item, float *sums) {
  const int block = item / product->groups, first_tile = cut(product->tiles, product->blocks, block);
  const int panel = item % product->groups * product->group, end = min(product->panels, panel + product->group);
  const int tiles = cut(product->tiles, product->blocks, block + 1) - first_tile;
  const Panels *weight = &product->instruction->linear.weight;
  if (weight->type == PACKED) multiply_packed_panels(product, first_tile, tiles, panel, end, sums);
  else if (is_coded(weight)) multiply_coded_panels(product, first_tile, tiles, panel, end, sums);
  else if (product->tiles == 1) stream_panels(product, panel, end, sums);
  else multiply_block(product, first_tile, tiles, panel, end, sums);
}

void run_linear(const Instruction *instruction, int rows, Worker *worker) {
  Product product = plan_product(instruction, 0, rows, worker->count);
  const Linear *op = &instruction->linear;
  if (op->adapters && worker->batch->projections.data) product.batch = worker->batch;
  // One row of floats is tiled as it stands. For quantized weights each thread makes its own copy, to save a barrier.
  const bool shares = rows > 1 || (is_coded(&op->weight) && product.padded_depth > OWN_FLOATS / 2);
  product.tiled = shares ? worker->shared : is_coded(&op->weight) ? worker->own + OWN_FLOATS / 2 : op->x.data;
  FOR_MY_SHARE(t, product.tiles, worker) {
    if (shares) tile_input(&product, t);
    if (product.batch) project_down(&product, first_row_of(&product, t), first_row_of(&product, t + 1), worker->own);
  }
  if (!shares && is_coded(&op->weight)) tile_input(&product, 0);
  if (shares || product.batch) barrier(worker);
  for (int item; (item = claim(worker, product.blocks * product.groups)) >= 0;) multiply_item(&product, item, worker->own);
}
