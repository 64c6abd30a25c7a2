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
} Product;

// The product of `rows` rows with one expert's matrix. The caller sets `tiled` and `pairs`.
Product plan_product(const Instruction *instruction, int expert, int rows, int threads);
// Copies one tile of the input into `tiled`.
void tile_input(const Product *product, int tile);
void multiply_item(const Product *product, int item, float *sums);
