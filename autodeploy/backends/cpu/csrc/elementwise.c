// The kernels that work row by row: norms, element-wise ops, gathers and embedding lookups.
#include "functions.h"

// RMS norm or layer norm of the group that starts at `column`.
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

void run_norm(const Instruction *instruction, int rows, Thread *thread) {
  const Norm *op = &instruction->norm;
  const int width = op->residual.data ? instruction->width / 2 : instruction->width;
  FOR_MY_SHARE(r, rows, thread) {
    float *x = row_of(op->x, r);
    float *out = row_of(instruction->out, r);
    if (op->residual.data) {
      const float *residual = row_of(op->residual, r);
      for (int i = 0; i < width; i += LANES)
        store_some(out + width + i, width - i, load_some(x + i, width - i, 0) + load_some(residual + i, width - i, 0));
      x = out + width;
    }
    for (int column = 0; column < width; column += op->group) normalise(op, x, out, column);
  }
}

INLINE vec combine(const Instruction *instruction, vec x, vec y) {
  const Elementwise *op = &instruction->elementwise;
  switch (instruction->kernel) {
  case ADD: return x + y;
  case MUL: return x * y;
  case CLAMP: return choose(x < op->low, splat(op->low), choose(x > op->high, splat(op->high), x));
  default: return activate(op->activation, x);
  }
}

// ADD, MUL, CLAMP and ACTIVATE. A row goes in runs: along y, or each with one value of y.
void run_elementwise(const Instruction *instruction, int rows, Thread *thread) {
  const Elementwise *op = &instruction->elementwise;
  const bool along = op->y.data && op->repeat == 1 && op->y_width > 1;
  const int size = along ? op->y_width : op->y_width > 1 ? op->repeat : instruction->width;
  FOR_MY_SHARE(r, rows, thread) {
    const float *x = row_of(op->x, r);
    const float *y = row_of(op->y, r);
    float *out = row_of(instruction->out, r);
    for (int run = 0; run * size < instruction->width; run++, x += size, out += size) {
      const vec one = splat(op->y.data ? y[run % op->y_width] : 0);
      for (int i = 0, left = size; left > 0; i += LANES, left -= LANES)
        store_some(out + i, left,
                   combine(instruction, load_some(x + i, left, 0), along ? load_some(y + i, left, 0) : one));
    }
  }
}

void run_gather(const Instruction *instruction, int rows, Thread *thread) {
  const Gather *op = &instruction->gather;
  const int width = instruction->width;
  const int border = op->x_width;
  FOR_MY_SHARE(r, rows, thread) {
    const float *x = row_of(op->x, r);
    const float *y = row_of(op->y, r);
    float *out = row_of(instruction->out, r);
    for (int i = 0; i < width; i++) out[i] = op->index[i] < border ? x[op->index[i]] : y[op->index[i] - border];
  }
}

// Reads element first + i * stride of `table` into out[i].
static void look_up(const Panels *table, ptrdiff_t first, ptrdiff_t stride, float *out) {
  if (table->type == FLOAT32) {
    for (int i = 0; i < table->depth; i++) out[i] = ((const float *)table->data)[first + i * stride];
    return;
  }
  for (int i = 0, left = table->depth; left > 0; i += LANES, left -= LANES) {
    hvec bits = {0};
    for (int j = 0; j < min(LANES, left); j++) bits[j] = ((const uint16_t *)table->data)[first + (i + j) * stride];
    store_some(out + i, left,
               table->type == FLOAT16 ? from_half(bits) : (vec)(__builtin_convertvector(bits, uvec) << 16));
  }
}

// Embedding lookup. A table that is tied to the output head is read from the head's panels, so it is held once.
void run_embedding(const Instruction *instruction, int rows, Thread *thread) {
  const Embedding *op = &instruction->embedding;
  FOR_MY_SHARE(r, rows, thread) {
    const double wanted = op->ids ? (double)op->ids[r] - op->first : *row_of(op->computed, r);
    if (!(wanted >= 0 && wanted < op->count)) {
      for (int i = 0; i < instruction->width; i++) row_of(instruction->out, r)[i] = op->ids ? 0 : NAN;
      continue;
    }
    const ptrdiff_t id = (ptrdiff_t)wanted;
    const ptrdiff_t depth = op->table.depth;
    const int lane = op->table.type == BFLOAT16 ? id % LANES * 2 + id % PANEL / LANES : id % PANEL;
    if (op->table.type == PACKED) look_up_packed(&op->table, id, row_of(instruction->out, r));
    else if (is_quantized(&op->table)) look_up_quantized(&op->table, id, row_of(instruction->out, r));
    else if (op->in_panels) look_up(&op->table, id / PANEL * PANEL * depth + lane, PANEL, row_of(instruction->out, r));
    else look_up(&op->table, id * depth, 1, row_of(instruction->out, r));
  }
}

// Copies the rows, and then replaces those whose embeddings came with the step, such as an image's.
void run_overlay(const Instruction *instruction, int rows, Thread *thread) {
  const Batch *batch = thread->batch;
  const size_t width = instruction->width;
  FOR_MY_SHARE(r, rows, thread)
    memcpy(row_of(instruction->out, r), row_of(instruction->elementwise.x, r), width * sizeof(float));
  if (!batch->num_embeddings) return;
  barrier(thread);
  FOR_MY_SHARE(i, batch->num_embeddings, thread)
    memcpy(row_of(instruction->out, batch->embedding_rows[i]), batch->embeddings + i * width, width * sizeof(float));
}

// Keeps the tokens whose logits are wanted.
void run_select_rows(const Instruction *instruction, int rows, Thread *thread) {
  FOR_MY_SHARE(r, rows, thread) {
    const float *x = row_of(instruction->elementwise.x, thread->batch->logit_rows[r]);
    memcpy(row_of(instruction->out, r), x, instruction->width * sizeof(float));
  }
}
