// How each type of quantized weight lies in its panels, and what its codes and scales stand for.
// autodeploy/quantization/kinds.py defines the kinds, and program.h the order of a group's sections.
#pragma once
#include "matmul.h"

enum { NO_SUB_SCALES, SUB_INT8, SUB_E8M0, SUB_E4M3 };

// Kernels multiply unsigned bytes: a code, or its entry in `levels`. A weight is that byte less `offset`, in its scale.
typedef struct {
  int bits, offset;
  const uint8_t *levels;
  bool are_levels_doubled; // To make them whole numbers.
  int sub_scale_type;
  bool has_two_parts; // A block has a sub-scale for each 16 inputs.
  bool has_mins;
  bool fills_bytes; // So only one pair of products fits 16 bits.
  int max_total;    // If not 0, the total of inputs of one sign up to which a part's products fit 16 bits.
} Encoding;

static const uint8_t NL_LEVELS[16] = {0, 6, 12, 17, 21, 25, 28, 31, 34, 37, 40, 43, 47, 51, 56, 62};
static const uint8_t IQ4_LEVELS[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t E2M1_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

static const Encoding ENCODINGS[] = {
    [FLOAT8] = {8},
    [INT8] = {8, 128, .fills_bytes = true},
    [INT4] = {4, 8},
    [INT4_NL] = {4, 34, NL_LEVELS, .max_total = 512},
    [INT5] = {5, 16, .max_total = 1024},
    [Q4_K] = {4, 0, .sub_scale_type = SUB_INT8, .has_mins = true},
    [Q5_K] = {5, 0, .sub_scale_type = SUB_INT8, .has_mins = true, .max_total = 1024},
    [Q6_K] = {6, 32, .sub_scale_type = SUB_INT8, .has_two_parts = true, .max_total = 512},
    [IQ4_NL] = {4, 128, IQ4_LEVELS, .fills_bytes = true},
    [IQ4_XS] = {4, 128, IQ4_LEVELS, .sub_scale_type = SUB_INT8, .fills_bytes = true},
    [MXFP4] = {4, 12, E2M1_LEVELS, true, SUB_E8M0, .max_total = 1344},
    [NVFP4] = {4, 12, E2M1_LEVELS, true, SUB_E4M3, .has_two_parts = true},
};

INLINE int parts_of(int type) { return ENCODINGS[type].has_two_parts ? 2 : 1; }

// The bytes that one block of a panel has in each section.
INLINE int sub_scale_bytes(int type) { return ENCODINGS[type].sub_scale_type ? parts_of(type) * PANEL : 0; }
INLINE int sub_min_bytes(int type) { return ENCODINGS[type].has_mins * PANEL; }
INLINE int high_bytes(int type) { return ENCODINGS[type].bits % 4 * BLOCK * PANEL / 8; }
INLINE int code_bytes(int type) { return ENCODINGS[type].bits / 4 * BLOCK * PANEL / 2; }

// Where the sections after the floats start, in bytes from the start of a group.
typedef struct {
  ptrdiff_t sub_scales, sub_mins, high_bits, codes;
} Sections;

INLINE Sections sections_of(const Panels *weight, int type) {
  const int blocks = weight->group / BLOCK;
  Sections starts = {PANEL * (bytes_of(weight->scale_type) * (1 + ENCODINGS[type].has_mins) + 2 * weight->has_zeros)};
  starts.sub_mins = starts.sub_scales + blocks * sub_scale_bytes(type);
  starts.high_bits = starts.sub_mins + blocks * sub_min_bytes(type);
  starts.codes = starts.high_bits + blocks * high_bytes(type);
  return starts;
}

// One block of a panel: where its group starts, and where it is in each of the group's sections.
typedef struct {
  const char *head, *sub_scales, *sub_mins, *high_bits, *codes;
  vec scales[2], mins[2]; // The group's floats, if it has sub-scales, which they then multiply in every block.
} Place;

// Vector `index` of the floats that start a group.
INLINE vec head_floats(const Panels *weight, const char *head, int index) {
  return weight->scale_type == FLOAT16 ? load_half(head + index * 2 * LANES) : load(head + index * 4 * LANES);
}

INLINE Place first_block(const Panels *weight, Sections starts, const char *head, int type) {
  Place at = {head, head + starts.sub_scales, head + starts.sub_mins, head + starts.high_bits, head + starts.codes};
  UNROLLED(int half = 0; half < 2; half++) {
    if (ENCODINGS[type].sub_scale_type) at.scales[half] = head_floats(weight, head, half);
    if (ENCODINGS[type].has_mins) at.mins[half] = head_floats(weight, head, 2 + half);
  }
  return at;
}

// After a group's last block, `codes` is where the next group starts.
INLINE void next_block(Place *at, int type) {
  at->sub_scales += sub_scale_bytes(type);
  at->sub_mins += sub_min_bytes(type);
  at->high_bits += high_bytes(type);
  at->codes += code_bytes(type);
}

// With its sign moved up, a float8_e4m3fn is a float16 that is 256 times too small.
INLINE vec load_float8(const char *from) {
  const hvec bits = (hvec)__builtin_convertvector(load_bytes(from), hvec_signed);
  return from_half(bits << 7 & 0xbfff) * 256;
}

INLINE vec load_int8(const char *from) { return __builtin_convertvector(widen_bytes(load_bytes(from)), vec); }

// The scales, zeros and mins of one half of a panel. The least E8M0 scale, 2^-127, counts as 0.
INLINE vec scales_of(const Panels *weight, const Place *at, int part, int half, int type) {
  const vec scales = at->scales[half];
  const char *sub_scales = at->sub_scales + part * PANEL + half * LANES;
  switch (ENCODINGS[type].sub_scale_type) {
  case SUB_INT8: return scales * load_int8(sub_scales);
  case SUB_E4M3: return scales * load_float8(sub_scales);
  case SUB_E8M0: return scales * (vec)((widen_bytes(load_bytes(sub_scales)) & 255) << 23);
  default: return head_floats(weight, at->head, half);
  }
}

INLINE vec zeros_of(const Panels *weight, const Place *at, int half) {
  return weight->has_zeros ? load_half(at->head + PANEL * bytes_of(weight->scale_type) + half * 2 * LANES) : splat(0);
}

INLINE vec mins_of(const Place *at, int half, int type) {
  if (!ENCODINGS[type].has_mins) return splat(0);
  return at->mins[half] * load_int8(at->sub_mins + half * LANES);
}

INLINE ivec nibbles_of(ivec bytes, bool are_high) {
#ifdef AD_NEON // It shifts single bytes, which needs no mask.
  if (are_high) return (ivec)((uint8x16_t)bytes >> 4);
#endif
  return bytes >> are_high * 4 & 0x0f0f0f0f;
}

// Four inputs (a quad) of each column of one half of a panel, as unsigned bytes.
INLINE ivec load_quad(const Place *at, int quad, int half, int type) {
  const int bits = ENCODINGS[type].bits;
  if (bits == 8) return (ivec)load(at->codes + (2 * quad + half) * 4 * LANES) ^ (int)0x80808080;
  const ivec nibbles = nibbles_of((ivec)load(at->codes + (quad / 2 * 2 + half) * 4 * LANES), quad % 2);
  if (ENCODINGS[type].levels) return look_up_bytes(nibbles, ENCODINGS[type].levels);
  if (bits == 4) return nibbles;
  const int position = quad * (bits - 4);
  const uvec word = (uvec)load(at->high_bits + (position / 8 * 2 + half) * 4 * LANES);
  const uvec moved = position % 8 < 4 ? word << (4 - position % 8) : word >> (position % 8 - 4);
  return nibbles | (ivec)(moved & (bits == 5 ? 0x10101010 : 0x30303030));
}
