// LoRA inside a product. Neighbouring rows of a tile that have the same adapter form a run, and a tile of their own.
#include "matmul.h"

enum { CHUNK = 1024 }; // Inputs that are tiled at once.

INLINE int slot_of(const Product *product, int row) {
  const Batch *batch = product->batch;
  return batch->adapter_slots[product->instruction->on_logit_rows ? batch->logit_rows[row] : row];
}

static int run_length(const Product *product, int row, int end) {
  int length = 1;
  while (row + length < end && slot_of(product, row + length) == slot_of(product, row)) length++;
  return length;
}

// Where a run's projections are kept. They come out as [panel][row][PANEL], which is how the next product takes them.
INLINE float *projections(const Product *product, int row) { return row_of(product->batch->projections, row); }

void project_down(const Product *product, int first_row, int end, float *scratch) {
  const Linear *op = &product->instruction->linear;
  const int inputs = op->weight.inputs;
  for (int row = first_row, rows; row < end; row += rows) {
    rows = run_length(product, row, end);
    const LoraWeights *change = &op->adapters[slot_of(product, row)];
    const ptrdiff_t step = PANEL * bytes_of(change->type);
    for (int k = 0; change->rank && k < inputs; k += CHUNK) {
      const int depth = min(CHUNK, inputs - k), panels = ceil_div(change->rank, PANEL);
      for (int r = 0; r < rows; r++) tile_row(scratch, rows, r, row_of(op->x, row + r) + k, depth, 1);
      for (int panel = 0, count; panel < panels; panel += count) {
        count = panels - panel >= WIDE_PANELS(rows) ? WIDE_PANELS(rows) : 1;
        const char *b = change->down + ((ptrdiff_t)panel * inputs + k) * step;
        Tile tile = {scratch, b, step, step * inputs, projections(product, row) + panel * rows * PANEL,
                     depth, k > 0, b + STREAM_AHEAD, step};
        multiply(&tile, change->type, rows, count);
      }
    }
  }
}

void project_up(const Product *product, float *sums, int first_row, int end, int panel) {
  for (int row = first_row, rows; row < end; row += rows, sums += rows * PANEL) {
    rows = run_length(product, row, end);
    const LoraWeights *change = &product->instruction->linear.adapters[slot_of(product, row)];
    if (!change->rank) continue;
    const ptrdiff_t step = PANEL * bytes_of(change->type);
    const char *b = change->up + panel * step * change->rank;
    Tile tile = {projections(product, row), b, step, 0, sums, change->rank, true, b + step * change->rank, step};
    multiply(&tile, change->type, rows, 1);
    for (int i = 0; change->gains && i < rows * PANEL; i += LANES)
      store(sums + i, load(sums + i) * load(change->gains + panel * PANEL + i % PANEL));
  }
}
