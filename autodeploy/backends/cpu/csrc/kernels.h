// What all kernels share: threads, index arithmetic and the float microkernel.
// Every thread enters every kernel and takes its part of the work.
// No result depends on which thread computed it, or on which other rows were in the step.
#pragma once
#include "simd.h"

#pragma GCC visibility push(default)
#include "program.h"
#pragma GCC visibility pop

enum { LINE_FLOATS = 16 }; // In a line of the CPU's cache.

typedef struct ThreadSync ThreadSync; // The counters behind `barrier` and `claim`.

// What one thread knows while it runs the kernels.
typedef struct {
  ThreadSync *sync;
  int index, count; // This thread's number, and the number of threads.
  int phase;        // Barriers passed so far.
  int steal_from;   // The thread whose work `claim` is taking, counted from this one.
  const Batch *batch;
  float *shared, *own;
  int64_t shared_floats;
  double wait_seconds; // CPU time in long waits at barriers.
} Thread;

// Waits for all threads.
void barrier(Thread *thread);
// Returns the next of `total` items of work, or -1. A thread walks its own range in order, then steals from the others.
// One round of claims fits between two barriers.
int claim(Thread *thread, int total);

// Tells the CPU that this is a spin loop.
INLINE void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return ceil_div(a, b) * b; }
// Where part `index` starts when `total` is split into `parts` of nearly equal size.
INLINE int part_start(int total, int parts, int index) { return (int)((int64_t)total * index / parts); }
INLINE int bytes_of(int type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE bool is_quantized(const Panels *weight) { return weight->type >= INT8; }
INLINE float *row_of(Rows rows, int index) { return rows.data + index * rows.stride; }

// Loops over this thread's fixed share of `total` items.
#define FOR_MY_SHARE(i, total, thread)                                                                                 \
  for (int i = part_start(total, (thread)->count, (thread)->index),                                                    \
           end_ = part_start(total, (thread)->count, (thread)->index + 1);                                             \
       i < end_; i++)

// DISPATCH_ROWS calls CALL with `rows` as a compile-time constant, which is at most `most`.
#define ROWS_CASE(n, most, CALL)                                                                                       \
  case n:                                                                                                              \
    if (n <= most) CALL(n);                                                                                            \
    break;
#define DISPATCH_ROWS(rows, most, CALL)                                                                                \
  switch (rows) {                                                                                                      \
    ROWS_CASE(1, most, CALL) ROWS_CASE(2, most, CALL) ROWS_CASE(3, most, CALL) ROWS_CASE(4, most, CALL)                \
    ROWS_CASE(5, most, CALL) ROWS_CASE(6, most, CALL) ROWS_CASE(7, most, CALL) ROWS_CASE(8, most, CALL)                \
    ROWS_CASE(9, most, CALL) ROWS_CASE(10, most, CALL) ROWS_CASE(11, most, CALL) ROWS_CASE(12, most, CALL)             \
  }

// The arguments of the float microkernel, which linear layers and attention both use:
// sums[r][c] (+)= sum over k of a[r][k] * b[k][c].
// Each sum is one chain in the order of k, whatever the shape of the tile.
typedef struct {
  const float *a; // Tiled: [k / PANEL][row][PANEL].
  const char *b;
  ptrdiff_t b_step, panel_step; // Bytes from one k to the next, and from one panel to the next.
  float *sums;                  // [panel][row][PANEL]
  int depth;
  bool resume;       // Go on from `sums`, not from 0.
  const char *ahead; // What a later tile will read, fetched meanwhile by `ahead_step` bytes for each k.
  ptrdiff_t ahead_step;
} Tile;

// How many panels a tile of few rows takes at once, to have enough chains and memory streams in flight.
#define WIDE_PANELS(rows) ((rows) * 4 <= TILE_ROWS ? 4 : (rows) * 2 <= TILE_ROWS ? 2 : 1)

// `panels` is 1 or WIDE_PANELS(rows).
void multiply_tile(const Tile *tile, int type, int rows, int panels);
// Writes `scale * x` as row `row` of a tiled operand that has `rows` rows.
void tile_row(float *tiled, int rows, int row, const float *x, int depth, float scale);

// These write row `id` of a quantized or PACKED matrix as floats, for embeddings.
void look_up_quantized(const Panels *table, ptrdiff_t id, float *out);
void look_up_packed(const Panels *table, ptrdiff_t id, float *out);

// Computes this thread's part of one instruction, for `rows` rows.
typedef void Kernel(const Instruction *instruction, int rows, Thread *thread);
Kernel run_linear, run_norm, run_elementwise, run_embedding, run_overlay, run_select_rows, run_rope, run_attention,
    run_gather, run_route, run_experts, run_mix, run_conv, run_scan, run_collective, run_sample, run_sinusoids,
    run_select_keys, run_sparse_attention;
