// Moves the codes of a quantized matrix into its panels. program.h describes their layout.
#include "kernels.h"
#include "transpose.h"

// Writes the codes of one half of a panel.
INLINE void pack_half(const CodePacking *job, const int8_t *rows, char *out, const bool is_narrow) {
  int left_in_group = job->group;
  for (int k = 0; k < job->depth; k += 4 * LANES) {
    const int count = min(4 * LANES, job->depth - k);
    uvec square[LANES];
    UNROLLED(int lane = 0; lane < LANES; lane++) {
      const int8_t *from = rows + lane * job->row_step + k;
      prefetch(from + 512);
      if (count == 4 * LANES) square[lane] = (uvec)load(from);
      else memcpy(&square[lane], from, count);
    }
    transpose(square);
    for (int i = 0; i < count / 4; i += 1 + is_narrow) {
      uvec word = square[i];
      if (is_narrow) word = ((word & 0x0f0f0f0f) | (square[i + 1] & 0x0f0f0f0f) << 4) ^ job->flipped;
      memcpy(out, &word, sizeof word);
      out += 2 * sizeof word;
      left_in_group -= is_narrow ? 8 : 4;
      if (left_in_group) continue;
      left_in_group = job->group;
      out += job->head_bytes;
    }
  }
}

void ad_pack_codes(const CodePacking *job) {
#pragma omp parallel for
  for (int panel = 0; panel < job->panels; panel++) {
    for (int half = 0; half < 2; half++) {
      const int8_t *rows = job->codes + panel * job->panel_step + half * job->half_step;
      char *out = job->out + panel * job->panel_bytes + job->head_bytes + half * sizeof(uvec);
      if (job->is_narrow) pack_half(job, rows, out, true);
      else pack_half(job, rows, out, false);
    }
  }
}
