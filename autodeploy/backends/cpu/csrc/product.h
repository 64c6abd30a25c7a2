// One matrix product, cut into items of work. Linear layers make one, and experts make one each.
#pragma once
#include "kernels.h"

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
} Product;

// The product of `rows` rows with one expert's matrix. The caller sets `tiled` and `pairs`.
Product plan_product(const Instruction *instruction, int expert, int rows, int threads);
// Copies one tile of the input into `tiled`.
void tile_input(const Product *product, int tile);
void multiply_item(const Product *product, int item, float *sums);

// coded.c. A tile of input for integer codes is [term][block][row].
enum { BLOCK = 32 };
typedef struct {
  int8_t codes[BLOCK];
  float scale, negated_sum; // The sum of the codes.
} Rounded;
ptrdiff_t coded_panel_bytes(const Panels *weight);
void tile_coded_row(const Panels *weight, float *tiled, int rows, int row, const float *x);
void multiply_coded(const Panels *weight, const float *a, const char *b, float *sums, int rows);

// low_rank.c, for the rows of one tile. The second adds to the sums of one panel.
void project_down(const Product *product, int first_row, int end, float *scratch);
void project_up(const Product *product, float *sums, int first_row, int end, int panel);
