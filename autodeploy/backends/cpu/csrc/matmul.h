// What the matmul kernels share. A linear layer is one matmul, and each expert of a mixture is one.
#pragma once
#include "kernels.h"

// One matmul, split into items of work for the threads.
typedef struct {
  const Instruction *instruction;
  const float *tiled;   // The input. A tile that starts at row r starts at r * padded_depth.
  const int32_t *pairs; // For experts: each row's token * slots + slot. Otherwise null, and a row is a token.
  const char *weight;
  const float *bias;
  int rows, tiles, padded_depth, panels;
  int blocks, group, groups;   // An item is one of `blocks` blocks of tiles by one of `groups` groups of panels.
  ptrdiff_t step, panel_bytes; // Bytes of weights for one k of a panel, and for a whole panel.
  const Batch *batch;          // Null unless rows may have adapters.
} Matmul;

enum { STREAM_AHEAD = 4096 }; // Bytes by which prefetching leads when each weight is read once.

INLINE int first_row_of(const Matmul *matmul, int tile) { return part_start(matmul->rows, matmul->tiles, tile); }

// Plans the matmul of `rows` rows with one expert's matrix. The caller sets `tiled` and `pairs`.
Matmul plan_matmul(const Instruction *instruction, int expert, int rows, int threads);
// Copies one tile of the input into `tiled`.
void tile_input(const Matmul *matmul, int tile);
// Computes one item of work and writes it to the output. `sums` is scratch.
void multiply_item(const Matmul *matmul, int item, float *sums);

// Fetches the output of some rows and one panel for writing, which would otherwise stall the tiles that follow.
void prefetch_output(const Matmul *matmul, int first_row, int rows, int panel);
// Applies LoRA, the bias, the activation and the gate to the sums of one tile and panel, and writes them out.
void epilogue(const Matmul *matmul, float *sums, int first_row, int rows, int panel);

// Tracks the weights that an integer kernel prefetches while it reads its own.
typedef struct {
  const char *next, *due;
  ptrdiff_t step; // For every 64 bytes that it reads.
} Prefetcher;

// `sharers` tiles divide the prefetching among them.
INLINE Prefetcher prefetcher_from(const char *start, int sharers) {
  return (Prefetcher){start, start, ceil_div(64, sharers)};
}

// A core may read two streams faster than one. So a lone tile fetches from both halves of each WINDOW in turn.
enum { LONE_AHEAD = WINDOW ? WINDOW / 2 + 1024 : STREAM_AHEAD };
INLINE const char *in_two_streams(const char *at) {
  const uintptr_t offset = (uintptr_t)at & (WINDOW - 1);
  return at - offset + offset / 256 * 128 + offset / 128 % 2 * (WINDOW / 2);
}

// Prefetches as much as is due after `bytes_read` more bytes.
INLINE void prefetch_due(Prefetcher *ahead, int bytes_read) {
  ahead->due += ahead->step * bytes_read >> 6;
#pragma GCC unroll 1
  for (; ahead->next < ahead->due; ahead->next += 128) {
    const char *at = WINDOW && ahead->step == 64 ? in_two_streams(ahead->next) : ahead->next;
    prefetch(at);
    prefetch(at + 64);
  }
}

// matmul_int16.c. A tile of input is [block][row]. Tiles of few rows are lower, which leaves registers to unpack in.
enum { PACKED_ROWS = 2 * TILE_ROWS / 3, FEW_PACKED_ROWS = 4 * PACKED_ROWS };
typedef struct {
  int16_t codes[PACKED_BLOCK];
  float scale;
} Int16Block;
void tile_packed_row(const Panels *weight, float *tiled, int rows, int row, const float *x);
// Computes and writes the output of these tiles and one panel. `sums` is scratch.
void multiply_packed(const Matmul *matmul, int first_tile, int tiles, int panel, float *sums);

// matmul_quant.c. A tile of input for integer codes is [term][block][row].
enum { BLOCK = 32 };
typedef struct {
  int8_t codes[BLOCK];
  // Only the first block of a span has these.
  float scale;
  union {
    int32_t starts[2]; // Of each part's sum. They make up for the offset with which the weights' codes are multiplied.
    float negated_sum; // Of the rounded inputs, for weights that have mins, and no offset.
  };
} Int8Block;
ptrdiff_t quant_panel_bytes(const Panels *weight);
void tile_quant_row(const Panels *weight, float *tiled, int rows, int row, const float *x);
void multiply_quant(const Panels *weight, const float *a, const char *b, float *sums, int rows, Prefetcher ahead);

// lora.c, for the rows of one tile. The second adds to the sums of one panel.
void project_down(const Matmul *matmul, int first_row, int end, float *scratch);
void project_up(const Matmul *matmul, float *sums, int first_row, int end, int panel);
