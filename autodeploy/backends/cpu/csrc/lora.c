// LoRA inside a matmul. Neighbouring rows of a tile that have the same adapter form a run, and a tile of their own.
#include "matmul.h"

enum { CHUNK = 1024 }; // Inputs that are tiled at once.

// The LoRA slot of a row.
INLINE int slot_of(const Matmul *matmul, int row) {
  const Batch *batch = matmul->batch;
  return batch->adapter_slots[matmul->instruction->on_logit_rows ? batch->logit_rows[row] : row];
}

// How many rows from `row` on have its adapter.
static int run_length(const Matmul *matmul, int row, int end) {
  int length = 1;
  while (row + length < end && slot_of(matmul, row + length) == slot_of(matmul, row)) length++;
  return length;
}

// Where a run's x @ down is kept. It comes out as [panel][row][PANEL], which is how `project_up` takes it.
INLINE float *projections(const Matmul *matmul, int row) { return row_of(matmul->batch->projections, row); }

// projections = x @ down
void project_down(const Matmul *matmul, int first_row, int end, float *scratch) {
  const Linear *op = &matmul->instruction->linear;
  const int inputs = op->weight.inputs;
  for (int row = first_row, rows; row < end; row += rows) {
    rows = run_length(matmul, row, end);
    const LoraWeights *change = &op->adapters[slot_of(matmul, row)];
    const ptrdiff_t step = PANEL * bytes_of(change->type);
    for (int k = 0; change->rank && k < inputs; k += CHUNK) {
      const int depth = min(CHUNK, inputs - k);
      const int panels = ceil_div(change->rank, PANEL);
      for (int r = 0; r < rows; r++) tile_row(scratch, rows, r, row_of(op->x, row + r) + k, depth, 1);
      for (int panel = 0, count; panel < panels; panel += count) {
        count = panels - panel >= WIDE_PANELS(rows) ? WIDE_PANELS(rows) : 1;
        const char *b = change->down + ((ptrdiff_t)panel * inputs + k) * step;
        Tile tile = {scratch, b, step, step * inputs, projections(matmul, row) + panel * rows * PANEL,
                     depth, k > 0, b + STREAM_AHEAD, step};
        multiply_tile(&tile, change->type, rows, count);
      }
    }
  }
}

// sums = (sums + projections @ up) * gains
void project_up(const Matmul *matmul, float *sums, int first_row, int end, int panel) {
  for (int row = first_row, rows; row < end; row += rows, sums += rows * PANEL) {
    rows = run_length(matmul, row, end);
    const LoraWeights *change = &matmul->instruction->linear.adapters[slot_of(matmul, row)];
    if (!change->rank) continue;
    const ptrdiff_t step = PANEL * bytes_of(change->type);
    const char *b = change->up + panel * step * change->rank;
    Tile tile = {projections(matmul, row), b, step, 0, sums, change->rank, true, b + step * change->rank, step};
    multiply_tile(&tile, change->type, rows, 1);
    for (int i = 0; change->gains && i < rows * PANEL; i += LANES)
      store(sums + i, load(sums + i) * load(change->gains + panel * PANEL + i % PANEL));
  }
}
