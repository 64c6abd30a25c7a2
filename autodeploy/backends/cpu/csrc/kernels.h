// What the kernels share. Every thread of the team enters every kernel and takes its part of the work.
// No result depends on which thread computed it, or on which other rows were in the step.
#pragma once
#include "simd.h"

#pragma GCC visibility push(default)
#include "program.h"
#pragma GCC visibility pop

typedef struct Team Team;

typedef struct {
  Team *team;
  int index, count; // This thread, and all of them.
  int phase;        // Barriers passed so far.
  int victim;       // Whose work `claim` is taking, counted from this thread.
  const Batch *batch;
  float *shared, *own;
  int64_t shared_floats;
} Worker;

// Waits for the whole team.
void barrier(Worker *worker);
// The next of `total` items, or -1. A thread walks its own stretch in order, then helps the others with theirs.
// One round of claims fits between two barriers.
int claim(Worker *worker, int total);

// Between two looks at what another core will write.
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
// Where part `index` starts when `total` is cut into `parts` of nearly equal size.
INLINE int cut(int total, int parts, int index) { return (int)((int64_t)total * index / parts); }
INLINE int bytes_of(int type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE bool is_coded(const Panels *weight) { return weight->type >= INT8; }
INLINE float *row_of(Rows rows, int index) { return rows.data + index * rows.stride; }

#define FOR_MY_SHARE(i, total, worker)                                                                                 \
  for (int i = cut(total, (worker)->count, (worker)->index), end_ = cut(total, (worker)->count, (worker)->index + 1);  \
       i < end_; i++)

// Calls CALL with `rows` as a constant, which is at most `most`.
#define HEIGHT(n, most, CALL)                                                                                          \
  case n:                                                                                                              \
    if (n <= most) CALL(n);                                                                                            \
    break;
#define FOR_HEIGHT(rows, most, CALL)                                                                                   \
  switch (rows) {                                                                                                      \
    HEIGHT(1, most, CALL) HEIGHT(2, most, CALL) HEIGHT(3, most, CALL) HEIGHT(4, most, CALL)                            \
    HEIGHT(5, most, CALL) HEIGHT(6, most, CALL) HEIGHT(7, most, CALL) HEIGHT(8, most, CALL)                            \
    HEIGHT(9, most, CALL) HEIGHT(10, most, CALL) HEIGHT(11, most, CALL) HEIGHT(12, most, CALL)                         \
  }

// The float product loop, under both the linear layers and attention: sums[r][c] (+)= sum over k of a[r][k] * b[k][c].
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
void multiply(const Tile *tile, int type, int rows, int panels);
// Writes `scale * x` as row `row` of a tiled operand that has `rows` rows.
void tile_row(float *tiled, int rows, int row, const float *x, int depth, float scale);

// Row `id` of a quantized matrix.
void look_up_coded(const Panels *table, ptrdiff_t id, float *out);
void look_up_packed(const Panels *table, ptrdiff_t id, float *out);

typedef void Kernel(const Instruction *instruction, int rows, Worker *worker);
Kernel run_linear, run_norm, run_elementwise, run_embedding, run_overlay, run_select_rows, run_rope, run_attention,
    run_gather, run_route, run_experts, run_mix, run_conv, run_scan, run_exchange, run_sample;
