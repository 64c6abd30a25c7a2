// Linear layers: plans a matmul, and runs each item of work on the kernel for its type of weight.
// The bias, activation and gate are applied while the sums are in cache.
#include "functions.h"
#include "matmul.h"

enum {
  BLOCK_TILES = 144 / TILE_ROWS, // A block of input, these tiles by BLOCK_DEPTH, stays in the L2 cache.
  BLOCK_DEPTH = 1024,
  GROUP_PANELS = 256 / PANEL, // The most panels in one item of work.
};
_Static_assert(BLOCK_TILES * TILE_ROWS * GROUP_PANELS * PANEL <= OWN_FLOATS, "an item's sums fit a thread's scratch");

INLINE int width_of(const Matmul *matmul) {
  return matmul->pairs ? matmul->instruction->width / matmul->instruction->linear.slots : matmul->instruction->width;
}

// The start of a row's output.
INLINE float *output_of(const Matmul *matmul, int row) {
  const Instruction *instruction = matmul->instruction;
  if (!matmul->pairs) return row_of(instruction->out, row);
  const int slots = instruction->linear.slots;
  return row_of(instruction->out, matmul->pairs[row] / slots) + matmul->pairs[row] % slots * width_of(matmul);
}

void prefetch_output(const Matmul *matmul, int first_row, int rows, int panel) {
  const int columns = matmul->instruction->linear.gated ? LANES : PANEL;
  for (int r = first_row; r < first_row + rows; r++) {
    float *out = output_of(matmul, r) + panel * columns;
    for (int i = 0; i < columns; i += LINE_FLOATS) prefetch_to_write(out + i);
  }
}

INLINE void write_rows(const Matmul *matmul, float *sums, int first_row, int rows, int panel, const int activation) {
  const bool gated = matmul->instruction->linear.gated;
  const vec low_bias = matmul->bias ? load(matmul->bias + panel * PANEL) : splat(0);
  const vec high_bias = matmul->bias ? load(matmul->bias + panel * PANEL + LANES) : splat(0);
  const int column = panel * (gated ? LANES : PANEL);
  const int left = width_of(matmul) - column;
  for (int r = first_row; r < first_row + rows; r++, sums += PANEL) {
    float *out = output_of(matmul, r) + column;
    const vec low = activate(activation, load(sums) + low_bias);
    const vec high = load(sums + LANES) + high_bias;
    if (gated) {
      store_some(out, left, low * high);
    } else {
      store_some(out, left, low);
      store_some(out + LANES, left - LANES, activate(activation, high));
    }
  }
}

void epilogue(const Matmul *matmul, float *sums, int first_row, int rows, int panel) {
  if (matmul->batch) project_up(matmul, sums, first_row, first_row + rows, panel);
  const int activation = matmul->instruction->linear.activation;
  if (activation == IDENTITY) write_rows(matmul, sums, first_row, rows, panel, IDENTITY);
  else if (activation == SILU) write_rows(matmul, sums, first_row, rows, panel, SILU);
  else write_rows(matmul, sums, first_row, rows, panel, activation);
}

// Float weights and one tile of rows. Memory is the limit, so several panels stream at once.
static void stream_panels(const Matmul *matmul, int panel, int end, float *sums) {
  const Panels *weight = &matmul->instruction->linear.weight;
  const int rows = matmul->rows;
  const int wide = WIDE_PANELS(rows);
  while (panel < end) {
    int panels = end - panel >= wide ? wide : 1;
    const char *b = matmul->weight + panel * matmul->panel_bytes;
    Tile tile = {matmul->tiled, b, matmul->step, matmul->panel_bytes, sums, weight->depth, false, b + STREAM_AHEAD,
                 matmul->step};
    multiply_tile(&tile, weight->type, rows, panels);
    for (int p = 0; p < panels; p++) epilogue(matmul, sums + p * rows * PANEL, 0, rows, panel++);
  }
}

// Float weights and several tiles of rows. Arithmetic is the limit. While the tiles pass over one panel, each
// prefetches its share of the next.
static void multiply_block(const Matmul *matmul, int first_tile, int tiles, int first_panel, int end, float *sums) {
  const Panels *weight = &matmul->instruction->linear.weight;
  const int passes = ceil_div(weight->depth, BLOCK_DEPTH);
  const int pass_depth = round_up(ceil_div(weight->depth, passes), PANEL);
  const ptrdiff_t share = ceil_div(matmul->step, tiles);
  for (int k = 0; k < weight->depth; k += pass_depth) {
    const int depth = min(pass_depth, weight->depth - k);
    const bool last_pass = k + depth == weight->depth;
    for (int panel = first_panel; panel < end; panel++) {
      const char *b = matmul->weight + panel * matmul->panel_bytes + k * matmul->step;
      const char *next = b + matmul->panel_bytes;
      if (panel + 1 == end)
        next += last_pass ? -k * matmul->step : depth * matmul->step - (end - first_panel) * matmul->panel_bytes;
      for (int t = 0; t < tiles; t++) {
        int row = first_row_of(matmul, first_tile + t);
        int rows = first_row_of(matmul, first_tile + t + 1) - row;
        float *mine = passes == 1 ? sums : sums + ((panel - first_panel) * tiles + t) * TILE_ROWS * PANEL;
        const float *a = matmul->tiled + (ptrdiff_t)row * matmul->padded_depth + k * rows;
        Tile tile = {a, b, matmul->step, 0, mine, depth, k > 0, next + t * share * depth, share};
        if (last_pass) prefetch_output(matmul, row, rows, panel);
        multiply_tile(&tile, weight->type, rows, 1);
        if (last_pass) epilogue(matmul, mine, row, rows, panel);
      }
    }
  }
}

// One item of work with quantized weights.
static void multiply_quant_panels(const Matmul *matmul, int first_tile, int tiles, int panel, int end, float *sums) {
  const ptrdiff_t share = matmul->panel_bytes / tiles;
  for (; panel < end; panel++) {
    const char *b = matmul->weight + panel * matmul->panel_bytes;
    for (int t = 0, row = first_row_of(matmul, first_tile), rows; t < tiles; t++, row += rows) {
      rows = first_row_of(matmul, first_tile + t + 1) - row;
      const Prefetcher ahead = prefetcher_from(b + (tiles == 1 ? LONE_AHEAD : matmul->panel_bytes + t * share), tiles);
      const float *a = matmul->tiled + (ptrdiff_t)row * matmul->padded_depth;
      prefetch_output(matmul, row, rows, panel);
      multiply_quant(&matmul->instruction->linear.weight, a, b, sums, rows, ahead);
      epilogue(matmul, sums, row, rows, panel);
    }
  }
}

Matmul plan_matmul(const Instruction *instruction, int expert, int rows, int threads) {
  const Linear *op = &instruction->linear;
  Matmul matmul = {instruction, .rows = rows, .tiles = ceil_div(rows, TILE_ROWS)};
  matmul.padded_depth = round_up(op->weight.depth, PANEL);
  matmul.panels = ceil_div(op->weight.count, PANEL);
  matmul.step = PANEL * bytes_of(op->weight.type);
  matmul.panel_bytes = matmul.step * op->weight.depth;
  if (op->weight.type == PACKED) {
    if (rows <= FEW_PACKED_ROWS) matmul.tiles = ceil_div(rows, PACKED_ROWS);
    matmul.panel_bytes = ad_packed_panel_bytes(op->weight.depth);
    matmul.padded_depth = op->weight.depth / PACKED_BLOCK * (sizeof(Int16Block) / sizeof(float));
  } else if (is_quantized(&op->weight)) {
    matmul.panel_bytes = quant_panel_bytes(&op->weight);
  }
  if (op->weight.terms) {
    matmul.tiles = ceil_div(rows, QUANT_ROWS);
    matmul.padded_depth = op->weight.terms * op->weight.depth / BLOCK * (sizeof(Int8Block) / sizeof(float));
  }
  matmul.weight = (const char *)op->weight.data + (ptrdiff_t)expert * matmul.panels * matmul.panel_bytes;
  matmul.bias = op->bias ? op->bias + (ptrdiff_t)expert * matmul.panels * PANEL : NULL;
  // Items are small enough for the threads to end together, and no smaller: each one reads its block of input anew.
  matmul.blocks = ceil_div(matmul.tiles, BLOCK_TILES * (op->weight.terms ? TILE_ROWS / QUANT_ROWS : 1));
  const int even = matmul.blocks * matmul.panels * max(1, op->slots) / (16 * threads);
  matmul.group = matmul.tiles == 1 && !is_quantized(&op->weight) ? WIDE_PANELS(rows) : max(1, min(GROUP_PANELS, even));
  matmul.groups = ceil_div(matmul.panels, matmul.group);
  return matmul;
}

void tile_input(const Matmul *matmul, int tile) {
  const Linear *op = &matmul->instruction->linear;
  const int first = first_row_of(matmul, tile);
  const int end = first_row_of(matmul, tile + 1);
  float *tiled = (float *)matmul->tiled + (ptrdiff_t)first * matmul->padded_depth;
  for (int r = first; r < end; r++) {
    const float *x = row_of(op->x, matmul->pairs ? matmul->pairs[r] / op->slots : r);
    if (op->own_inputs) x += matmul->pairs[r] % op->slots * op->weight.inputs;
    if (op->weight.type == PACKED) tile_packed_row(&op->weight, tiled, end - first, r - first, x);
    else if (is_quantized(&op->weight)) tile_quant_row(&op->weight, tiled, end - first, r - first, x);
    else tile_row(tiled, end - first, r - first, x, op->weight.depth, 1);
  }
}

void multiply_item(const Matmul *matmul, int item, float *sums) {
  const int block = item / matmul->groups;
  const int first_tile = part_start(matmul->tiles, matmul->blocks, block);
  const int panel = item % matmul->groups * matmul->group;
  const int end = min(matmul->panels, panel + matmul->group);
  const int tiles = part_start(matmul->tiles, matmul->blocks, block + 1) - first_tile;
  const Panels *weight = &matmul->instruction->linear.weight;
  if (weight->type == PACKED) {
    for (int p = panel; p < end; p++) multiply_packed(matmul, first_tile, tiles, p, sums);
  } else if (is_quantized(weight)) {
    multiply_quant_panels(matmul, first_tile, tiles, panel, end, sums);
  } else if (matmul->tiles == 1) {
    stream_panels(matmul, panel, end, sums);
  } else {
    multiply_block(matmul, first_tile, tiles, panel, end, sums);
  }
}

void run_linear(const Instruction *instruction, int rows, Thread *thread) {
  Matmul matmul = plan_matmul(instruction, 0, rows, thread->count);
  const Linear *op = &instruction->linear;
  if (op->adapters && thread->batch->projections.data) matmul.batch = thread->batch;
  // One row of floats is tiled as it stands. For quantized weights each thread makes its own copy, to save a barrier.
  const bool shares = rows > 1 || (is_quantized(&op->weight) && matmul.padded_depth > OWN_FLOATS / 2);
  matmul.tiled = shares ? thread->shared : is_quantized(&op->weight) ? thread->own + OWN_FLOATS / 2 : op->x.data;
  FOR_MY_SHARE(t, matmul.tiles, thread) {
    if (shares) tile_input(&matmul, t);
    if (matmul.batch) project_down(&matmul, first_row_of(&matmul, t), first_row_of(&matmul, t + 1), thread->own);
  }
  if (!shares && is_quantized(&op->weight)) tile_input(&matmul, 0);
  if (shares || matmul.batch) barrier(thread);
  for (int item; (item = claim(thread, matmul.blocks * matmul.groups)) >= 0;)
    multiply_item(&matmul, item, thread->own);
}
