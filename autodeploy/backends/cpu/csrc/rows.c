// The light kernels, which work row by row: norms, element-wise operations and gathers.
#include "functions.h"

static void normalise(const Norm *op, const float *x, float *out, int column) {
  const int size = op->group;
  float mean = 0;
  if (op->centered) {
    vec sums = splat(0);
    for (int i = 0; i < size; i += LANES) sums += load_some(x + column + i, size - i, 0);
    mean = sum_lanes(sums) / size;
  }
  vec squares = splat(0);
  for (int i = 0; i < size; i += LANES) {
    vec offset = load_some(x + column + i, size - i, mean) - mean;
    squares = mul_add(offset, offset, squares);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / size + op->eps);
  for (int i = column, end = column + size; i < end; i += LANES) {
    vec value = (load_some(x + i, end - i, 0) - mean) * scale;
    if (op->weight) value *= load_some(op->weight + i, end - i, 0);
    if (op->bias) value += load_some(op->bias + i, end - i, 0);
    store_some(out + i, end - i, value);
  }
}

void run_norm(const Instruction *instruction, int rows, Worker *worker) {
  const Norm *op = &instruction->norm;
  const int width = op->residual.data ? instruction->width / 2 : instruction->width;
  FOR_MY_SHARE(r, rows, worker) {
    float *x = row_of(op->x, r), *out = row_of(instruction->out, r);
    if (op->residual.data) {
      const float *residual = row_of(op->residual, r);
      for (int i = 0; i < width; i += LANES)
        store_some(out + width + i, width - i, load_some(x + i, width - i, 0) + load_some(residual + i, width - i, 0));
      x = out + width;
    }
    for (int column = 0; column < width; column += op->group) normalise(op, x, out, column);
  }
}

void run_elementwise(const Instruction *instruction, int rows, Worker *worker) {
  const Elementwise *op = &instruction->elementwise;
  FOR_MY_SHARE(r, rows, worker) {
    for (int i = 0, left = instruction->width; left > 0; i += LANES, left -= LANES) {
      vec value = load_some(row_of(op->x, r) + i, left, 0);
      if (instruction->kernel == ADD) value += load_some(row_of(op->y, r) + i, left, 0);
      else if (instruction->kernel == MUL) value *= load_some(row_of(op->y, r) + i, left, 0);
      else value = activate(op->activation, value);
      store_some(row_of(instruction->out, r) + i, left, value);
    }
  }
}

// Reads element first + i * stride of `table` into out[i].
static void gather(const Panels *table, ptrdiff_t first, ptrdiff_t stride, float *out) {
  if (table->type == FLOAT32) {
    for (int i = 0; i < table->depth; i++) out[i] = ((const float *)table->data)[first + i * stride];
    return;
  }
  for (int i = 0, left = table->depth; left > 0; i += LANES, left -= LANES) {
    hvec bits = {0};
    for (int j = 0; j < min(LANES, left); j++) bits[j] = ((const uint16_t *)table->data)[first + (i + j) * stride];
    store_some(out + i, left, table->type == FLOAT16 ? from_half(bits) : (vec)(__builtin_convertvector(bits, uvec) << 16));
  }
}

// A table that is tied to the output head is read from the head's panels, so it is held once.
void run_embedding(const Instruction *instruction, int rows, Worker *worker) {
  const Embedding *op = &instruction->embedding;
  FOR_MY_SHARE(r, rows, worker) {
    const ptrdiff_t id = op->ids[r], depth = op->table.depth;
    const int lane = op->table.type == BFLOAT16 ? id % LANES * 2 + id % PANEL / LANES : id % PANEL;
    if (op->packed) gather(&op->table, id / PANEL * PANEL * depth + lane, PANEL, row_of(instruction->out, r));
    else gather(&op->table, id * depth, 1, row_of(instruction->out, r));
  }
}

void run_overlay(const Instruction *instruction, int rows, Worker *worker) {
  const Batch *batch = worker->batch;
  const size_t width = instruction->width;
  FOR_MY_SHARE(r, rows, worker)
    memcpy(row_of(instruction->out, r), row_of(instruction->elementwise.x, r), width * sizeof(float));
  if (!batch->num_embeddings) return;
  barrier(worker);
  FOR_MY_SHARE(i, batch->num_embeddings, worker)
    memcpy(row_of(instruction->out, batch->embedding_rows[i]), batch->embeddings + i * width, width * sizeof(float));
}

void run_select_rows(const Instruction *instruction, int rows, Worker *worker) {
  FOR_MY_SHARE(r, rows, worker) {
    const float *x = row_of(instruction->elementwise.x, worker->batch->logit_rows[r]);
    memcpy(row_of(instruction->out, r), x, instruction->width * sizeof(float));
  }
}
