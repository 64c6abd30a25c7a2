// Ops with a state for each sequence: causal convolution and linear attention (the scan).
// Tokens must go in order, so threads share out sequences and columns.
#include "functions.h"

enum {
  CONV_COLUMNS = 256, // In one item of work.
  SCAN_PANELS = 8,    // The most in one item of work.
  SCAN_TOKENS = 8,    // Their queries and keys stay in the L1 cache, beside one panel of the state.
};

// One sequence's tokens in this step, and its `StateRoute`.
typedef struct {
  int first, tail, end;  // Tokens. Those from `tail` on come after the state that `middle` gets.
  const float *source;   // The state before the step. Null at position 0, where it is all zeros.
  float *middle, *final; // Either may be `source`. Without a tail, they are the same.
} SequenceSpan;

static SequenceSpan span_of(const Batch *batch, int sequence, Rows states) {
  const int first = batch->query_starts[sequence];
  const int end = batch->query_starts[sequence + 1];
  const int slot = batch->state_slots[sequence];
  const int32_t in_place[] = {slot, slot, 0};
  const int32_t *route = batch->has_state_routes ? batch->state_routes + 3 * sequence : in_place;
  const float *source = batch->context_lengths[sequence] == end - first ? NULL : row_of(states, route[0]);
  return (SequenceSpan){first, end - route[2], end, source, row_of(states, route[1]), row_of(states, slot)};
}

// The input of token t from `column` on, which the state holds if it came before this step.
INLINE const float *conv_input(const Instruction *instruction, const SequenceSpan *span, int t, int column) {
  static const float zeros[CONV_COLUMNS];
  if (t >= span->first) return row_of(instruction->conv.x, t) + column;
  if (!span->source) return zeros;
  return span->source + (t - span->first + instruction->conv.taps - 1) * instruction->width + column;
}

// Writes `count` columns of token t's output.
INLINE void conv_token(const Instruction *instruction, const SequenceSpan *span, int t, int column, int count) {
  const Conv *op = &instruction->conv;
  vec sums[CONV_COLUMNS / LANES];
  for (int i = 0; i < count; i += LANES)
    sums[i / LANES] = op->bias ? load_some(op->bias + column + i, count - i, 0) : splat(0);
  for (int tap = 0; tap < op->taps; tap++) {
    const float *x = conv_input(instruction, span, t - op->taps + 1 + tap, column);
    const float *weight = op->weight + tap * instruction->width + column;
    for (int i = 0; i < count; i += LANES)
      sums[i / LANES] = mul_add(load_some(x + i, count - i, 0), load_some(weight + i, count - i, 0), sums[i / LANES]);
  }
  const int activation = op->activation;
  float *out = row_of(instruction->out, t) + column;
  for (int i = 0; i < count; i += LANES) store_some(out + i, count - i, activate(activation, sums[i / LANES]));
}

void run_conv(const Instruction *instruction, int rows, Thread *thread) {
  const int width = instruction->width;
  const int kept = instruction->conv.taps - 1;
  const int blocks = ceil_div(width, CONV_COLUMNS);
  for (int item; (item = claim(thread, thread->batch->num_sequences * blocks)) >= 0;) {
    const SequenceSpan span = span_of(thread->batch, item / blocks, instruction->conv.states);
    const int column = item % blocks * CONV_COLUMNS;
    const int count = min(CONV_COLUMNS, width - column);
    for (int t = span.first; t < span.end; t++) {
      const int ahead = min(t + 2, span.end - 1); // Rows lie too far apart for the CPU to fetch them by itself.
      for (int i = column; i < column + count; i += LINE_FLOATS) {
        __builtin_prefetch(row_of(instruction->conv.x, ahead) + i);
        __builtin_prefetch(row_of(instruction->out, ahead) + i, 1);
      }
      if (count == CONV_COLUMNS) conv_token(instruction, &span, t, column, CONV_COLUMNS);
      else conv_token(instruction, &span, t, column, count);
    }
    for (int tap = 0; tap < kept; tap++) { // Each reads a later tap of `source` than it may overwrite.
      const size_t bytes = count * sizeof(float);
      const int entry = tap * width + column;
      if (span.tail < span.end)
        memcpy(span.middle + entry, conv_input(instruction, &span, span.tail - kept + tap, column), bytes);
      memcpy(span.final + entry, conv_input(instruction, &span, span.end - kept + tap, column), bytes);
    }
  }
}

// Columns of a scan's state do not depend on each other. So a head's state lies in panels of columns, as
// [panel][key_dim][PANEL], of which the last may be narrower. Nothing but this kernel reads that layout.

// What all panels of a head need of one token, for each key column.
typedef struct {
  float *query, *key;
  float *factors; // exp(decay), or 1 with `rates`.
  float *reading; // key * factors. The delta rule reads the state with it, before that has decayed.
} TokenKeys;

_Static_assert(MAX_HEAD_DIM * (4 * SCAN_TOKENS + PANEL) <= OWN_FLOATS, "a scan's operands fit a thread's scratch");

// Some panels of one head, and up to SCAN_TOKENS tokens for them to take in.
typedef struct {
  const Instruction *instruction;
  int head, first_column, end_column;
  int first_token, num_tokens;
  TokenKeys keys[SCAN_TOKENS];
  float *rates; // Those of one panel, as [key_dim][PANEL].
} ScanTile;

typedef struct {
  vec low, high;
} PanelRow;

INLINE PanelRow load_row(const float *from, int width) {
  return (PanelRow){load_some(from, width, 0), load_some(from + LANES, width - LANES, 0)};
}

INLINE void store_row(float *to, int width, PanelRow row) {
  store_some(to, width, row.low);
  store_some(to + LANES, width - LANES, row.high);
}

INLINE PanelRow add_scaled(PanelRow sum, PanelRow row, float scale) {
  return (PanelRow){mul_add(row.low, splat(scale), sum.low), mul_add(row.high, splat(scale), sum.high)};
}

INLINE PanelRow add_rows(PanelRow a, PanelRow b) { return (PanelRow){a.low + b.low, a.high + b.high}; }

// Runs BODY(k, chain) for each key column. Even and odd ones are summed apart, for twice as many chains in flight.
#define FOR_KEYS(depth, BODY)                                                                                          \
  {                                                                                                                    \
    int k = 0;                                                                                                         \
    for (; k + 1 < depth; k += 2) {                                                                                    \
      BODY(k, 0);                                                                                                      \
      BODY(k + 1, 1);                                                                                                  \
    }                                                                                                                  \
    if (k < depth) BODY(k, 0);                                                                                         \
  }

// Returns reading @ panel.
INLINE PanelRow read_panel(const float *panel, int depth, int width, const float *reading) {
  PanelRow sums[2] = {0};
#define READ(k, chain) sums[chain] = add_scaled(sums[chain], load_row(panel + (k) * width, width), reading[k])
  FOR_KEYS(depth, READ)
  return add_rows(sums[0], sums[1]);
}

// One token's pass over a panel.
typedef struct {
  const float *from;
  float *to;
  int depth;
  PanelRow written;
  PanelRow out;       // The result: query @ panel.
  PanelRow next_read; // With `reads_next`: the very bits that `read_panel` would give for the next token.
} PanelPass;

INLINE void update_row(const PanelPass *pass, int k, int width, float factor, float key, PanelRow *row) {
  *row = load_row(pass->from + k * width, width);
  *row = add_scaled((PanelRow){row->low * factor, row->high * factor}, pass->written, key);
  store_row(pass->to + k * width, width, *row);
}

// Decays the panel, adds outer(key, written) to it and reads it, all in one pass.
INLINE void update_panel(PanelPass *pass, const TokenKeys *keys, int width, bool by_key, bool reads_next) {
  const PanelPass at = *pass; // Copies, which no store to the panel can alias.
  const TokenKeys own = keys[0];
  const float *next_reading = reads_next ? keys[1].reading : NULL;
  const float factor = own.factors[0];
  PanelRow outs[2] = {0};
  PanelRow reads[2] = {0};
#define UPDATE(k, chain)                                                                                               \
  do {                                                                                                                 \
    PanelRow row;                                                                                                      \
    update_row(&at, k, width, by_key ? own.factors[k] : factor, own.key[k], &row);                                     \
    outs[chain] = add_scaled(outs[chain], row, own.query[k]);                                                          \
    if (reads_next) reads[chain] = add_scaled(reads[chain], row, next_reading[k]);                                     \
  } while (0)
  FOR_KEYS(at.depth, UPDATE)
  pass->out = add_rows(outs[0], outs[1]);
  pass->next_read = add_rows(reads[0], reads[1]);
}

// Multiplies each entry of a panel by exp(step * rate), as Mamba does.
INLINE void decay_panel(const PanelPass *pass, int width, PanelRow steps, const float *rates) {
  for (int k = 0; k < pass->depth; k++) {
    PanelRow row = load_row(pass->from + k * width, width);
    row.low *= exponential(steps.low * load(rates + k * PANEL));
    row.high *= exponential(steps.high * load(rates + k * PANEL + LANES));
    store_row(pass->to + k * width, width, row);
  }
}

// Takes the tile's tokens into the panel at `column`, and writes their outputs.
INLINE void scan_panel(const ScanTile *tile, int column, int width, const float *from, float *to) {
  const Scan *op = &tile->instruction->scan;
  const int offset = tile->head * op->value_dim + column;
  PanelPass pass = {from, to, op->key_dim};
  if (op->rates) {
    const float *rates = op->rates + (ptrdiff_t)tile->head * op->key_dim * op->value_dim + column;
    for (int k = 0; k < op->key_dim; k++)
      store_row(tile->rates + k * PANEL, PANEL, load_row(rates + k * op->value_dim, width));
  }
  bool has_read = false;
  for (int i = 0; i < tile->num_tokens; i++) {
    const int token = tile->first_token + i;
    if (op->rates) {
      decay_panel(&pass, width, load_row(row_of(op->decay, token) + offset, width), tile->rates);
      pass.from = to;
    }
    pass.written = load_row(row_of(op->value, token) + offset, width);
    if (op->beta.data) {
      const PanelRow read = has_read ? pass.next_read : read_panel(pass.from, pass.depth, width, tile->keys[i].reading);
      const float beta = row_of(op->beta, token)[tile->head];
      pass.written = (PanelRow){(pass.written.low - read.low) * beta, (pass.written.high - read.high) * beta};
    }
    has_read = op->beta.data && !op->rates && i + 1 < tile->num_tokens;
    if (op->decay_by_key && has_read) update_panel(&pass, &tile->keys[i], width, true, true);
    else if (op->decay_by_key) update_panel(&pass, &tile->keys[i], width, true, false);
    else if (has_read) update_panel(&pass, &tile->keys[i], width, false, true);
    else update_panel(&pass, &tile->keys[i], width, false, false);
    store_row(row_of(tile->instruction->out, token) + offset, width, pass.out);
    pass.from = to;
  }
}

// Fills in the tile's `keys`.
static void gather_keys(const ScanTile *tile) {
  const Scan *op = &tile->instruction->scan;
  const int depth = op->key_dim;
  const int shared = tile->head / (op->heads / op->key_heads) * depth;
  for (int i = 0; i < tile->num_tokens; i++) {
    const int token = tile->first_token + i;
    const TokenKeys keys = tile->keys[i];
    const float *query = row_of(op->query, token) + shared;
    const float *key = row_of(op->key, token) + shared;
    const float *decay = row_of(op->decay, token);
    vec factors = op->rates || op->decay_by_key ? splat(1) : exponential(splat(decay[tile->head]));
    for (int k = 0; k < depth; k += LANES) {
      if (op->decay_by_key) factors = exponential(load_some(decay + tile->head * depth + k, depth - k, 0));
      const vec own = load_some(key + k, depth - k, 0);
      store(keys.query + k, load_some(query + k, depth - k, 0));
      store(keys.key + k, own);
      store(keys.factors + k, factors);
      store(keys.reading + k, own * factors);
    }
  }
}

// Takes the tokens from `first` to `end` into the tile's columns. `from` is a whole state, or null for zeros.
static void scan_tokens(ScanTile *tile, int first, int end, const float *from, float *to) {
  const Scan *op = &tile->instruction->scan;
  const ptrdiff_t head_start = (ptrdiff_t)tile->head * op->key_dim * op->value_dim;
  if (!from) {
    const size_t bytes = sizeof(float) * (tile->end_column - tile->first_column) * op->key_dim;
    memset(to + head_start + tile->first_column * op->key_dim, 0, bytes);
    from = to;
  }
  for (tile->first_token = first; tile->first_token < end; tile->first_token += SCAN_TOKENS) {
    tile->num_tokens = min(SCAN_TOKENS, end - tile->first_token);
    gather_keys(tile);
    for (int column = tile->first_column; column < tile->end_column; column += PANEL) {
      const ptrdiff_t start = head_start + column * op->key_dim;
      const int width = op->value_dim - column;
      if (width >= PANEL) scan_panel(tile, column, PANEL, from + start, to + start);
      else scan_panel(tile, column, width, from + start, to + start);
    }
    from = to;
  }
}

void run_scan(const Instruction *instruction, int rows, Thread *thread) {
  const Scan *op = &instruction->scan;
  ScanTile tile = {instruction};
  const int padded_depth = round_up(op->key_dim, LANES);
  float *scratch = thread->own;
  for (int i = 0; i < SCAN_TOKENS; i++, scratch += 4 * padded_depth)
    tile.keys[i] = (TokenKeys){scratch, scratch + padded_depth, scratch + 2 * padded_depth, scratch + 3 * padded_depth};
  tile.rates = scratch;

  // Even one sequence must give each thread several items.
  const int panels = op->heads * ceil_div(op->value_dim, PANEL);
  const int item_columns = PANEL * max(1, min(SCAN_PANELS, panels / (4 * thread->count)));
  const int per_head = ceil_div(op->value_dim, item_columns);
  const int per_sequence = op->heads * per_head;
  for (int item; (item = claim(thread, thread->batch->num_sequences * per_sequence)) >= 0;) {
    const SequenceSpan span = span_of(thread->batch, item / per_sequence, op->states);
    tile.head = item % per_sequence / per_head;
    tile.first_column = item % per_head * item_columns;
    tile.end_column = min(op->value_dim, tile.first_column + item_columns);
    scan_tokens(&tile, span.first, span.tail, span.source, span.middle);
    scan_tokens(&tile, span.tail, span.end, span.middle, span.final);
  }
}
