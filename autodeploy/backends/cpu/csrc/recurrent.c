// Ops with a state for each sequence: causal convolution and linear attention (the scan).
// Tokens must go in order, so threads share out sequences and columns.
#include "functions.h"

enum { CONV_COLUMNS = 256 }; // In one item of work.

_Static_assert(MAX_HEAD_DIM * (PANEL + 1) <= OWN_FLOATS, "a panel of a scan's state fits a thread's scratch");

// One sequence's tokens in this step, and its state.
typedef struct {
  int first, end; // Tokens.
  bool fresh;     // It starts at position 0, so its slot holds another sequence's state.
  float *state;
} SequenceSpan;

static SequenceSpan span_of(const Batch *batch, int sequence, Rows states) {
  const int first = batch->query_starts[sequence];
  const int end = batch->query_starts[sequence + 1];
  return (SequenceSpan){first, end, batch->context_lengths[sequence] == end - first,
                        row_of(states, batch->state_slots[sequence])};
}

// The input of token t, which the state holds if it came before this step.
INLINE vec conv_input(const Instruction *instruction, const SequenceSpan *span, int t, int column) {
  const int width = instruction->width;
  if (t >= span->first) return load_some(row_of(instruction->conv.x, t) + column, width - column, 0);
  if (span->fresh) return splat(0);
  return load_some(span->state + (t - span->first + instruction->conv.taps - 1) * width + column, width - column, 0);
}

void run_conv(const Instruction *instruction, int rows, Thread *thread) {
  const Conv *op = &instruction->conv;
  const int width = instruction->width;
  const int kept = op->taps - 1;
  const int blocks = ceil_div(width, CONV_COLUMNS);
  for (int item; (item = claim(thread, thread->batch->num_sequences * blocks)) >= 0;) {
    const SequenceSpan span = span_of(thread->batch, item / blocks, op->states);
    const int start = item % blocks * CONV_COLUMNS;
    const int stop = min(width, start + CONV_COLUMNS);
    for (int t = span.first; t < span.end; t++) {
      for (int i = start; i < stop; i += LANES) {
        vec sum = op->bias ? load_some(op->bias + i, width - i, 0) : splat(0);
        for (int tap = 0; tap <= kept; tap++) {
          vec weight = load_some(op->weight + tap * width + i, width - i, 0);
          sum = mul_add(conv_input(instruction, &span, t - kept + tap, i), weight, sum);
        }
        store_some(row_of(instruction->out, t) + i, width - i, activate(op->activation, sum));
      }
    }
    for (int tap = 0; tap < kept; tap++)
      for (int i = start; i < stop; i += LANES)
        store_some(span.state + tap * width + i, width - i, conv_input(instruction, &span, span.end - kept + tap, i));
  }
}

// PANEL columns of one head's state, as [key_dim][2], and the token that is being taken in.
typedef struct {
  vec *memory;
  float *factors; // exp(decay) for each key column.
  int head, column, token;
} Columns;

// Computes the token's `factors`. With `rates` it decays the state itself instead, and the factors are 1.
static void apply_decay(const Scan *op, const Columns *at) {
  const float *decay = row_of(op->decay, at->token);
  if (op->rates) {
    for (int half = 0; half < 2; half++) {
      const int column = at->column + half * LANES;
      const int left = op->value_dim - column;
      vec step = load_some(decay + at->head * op->value_dim + column, left, 0);
      const float *rates = op->rates + (ptrdiff_t)at->head * op->key_dim * op->value_dim + column;
      for (int k = 0; k < op->key_dim; k++)
        at->memory[2 * k + half] *= exponential(step * load_some(rates + k * op->value_dim, left, 0));
    }
  }
  const vec common = op->rates || op->decay_by_key ? splat(1) : exponential(splat(decay[at->head]));
  for (int k = 0; k < op->key_dim; k += LANES) {
    const float *own = decay + at->head * op->key_dim + k;
    store(at->factors + k, op->decay_by_key ? exponential(load_some(own, op->key_dim - k, 0)) : common);
  }
}

// Updates these columns of the state with one token, and writes their output.
static void scan_token(const Instruction *instruction, const Columns *at) {
  const Scan *op = &instruction->scan;
  const int shared = at->head / (op->heads / op->key_heads) * op->key_dim;
  const int left = op->value_dim - at->column;
  const int offset = at->head * op->value_dim + at->column;
  const int depth = op->key_dim;
  const float *query = row_of(op->query, at->token) + shared;
  const float *key = row_of(op->key, at->token) + shared;
  const float *value = row_of(op->value, at->token) + offset;
  const float *factors = at->factors;
  vec *restrict memory = at->memory;
  vec low = load_some(value, left, 0);
  vec high = load_some(value + LANES, left - LANES, 0);
  apply_decay(op, at);
  if (op->beta.data) {
    for (int k = 0; k < depth; k++) {
      vec weight = splat(-key[k] * factors[k]);
      low = mul_add(memory[2 * k], weight, low);
      high = mul_add(memory[2 * k + 1], weight, high);
    }
    const float beta = row_of(op->beta, at->token)[at->head];
    low *= beta;
    high *= beta;
  }
  vec low_sum = splat(0);
  vec high_sum = splat(0);
  for (int k = 0; k < depth; k++) {
    vec first = mul_add(memory[2 * k], splat(factors[k]), low * key[k]);
    vec second = mul_add(memory[2 * k + 1], splat(factors[k]), high * key[k]);
    low_sum = mul_add(first, splat(query[k]), low_sum);
    high_sum = mul_add(second, splat(query[k]), high_sum);
    memory[2 * k] = first;
    memory[2 * k + 1] = second;
  }
  float *out = row_of(instruction->out, at->token) + offset;
  store_some(out, left, low_sum);
  store_some(out + LANES, left - LANES, high_sum);
}

// Columns of the state do not depend on each other, so a panel of them stays in the L1 cache for a whole span.
void run_scan(const Instruction *instruction, int rows, Thread *thread) {
  const Scan *op = &instruction->scan;
  const int panels = ceil_div(op->value_dim, PANEL);
  const int per_sequence = op->heads * panels;
  vec *memory = (vec *)(((uintptr_t)thread->own + sizeof(vec) - 1) / sizeof(vec) * sizeof(vec));
  for (int item; (item = claim(thread, thread->batch->num_sequences * per_sequence)) >= 0;) {
    const SequenceSpan span = span_of(thread->batch, item / per_sequence, op->states);
    Columns at = {memory, (float *)(memory + 2 * op->key_dim), item % per_sequence / panels, item % panels * PANEL};
    float *state = span.state + (ptrdiff_t)at.head * op->key_dim * op->value_dim + at.column;
    const int left = op->value_dim - at.column;
    for (int i = 0; i < 2 * op->key_dim; i++)
      memory[i] = load_some(state + i / 2 * op->value_dim + i % 2 * LANES, span.fresh ? 0 : left - i % 2 * LANES, 0);
    for (at.token = span.first; at.token < span.end; at.token++) scan_token(instruction, &at);
    for (int i = 0; i < 2 * op->key_dim; i++)
      store_some(state + i / 2 * op->value_dim + i % 2 * LANES, left - i % 2 * LANES, memory[i]);
  }
}
