// The cosines and sines of positions. They take a few microseconds for each token, so no table holds them.
#include "kernels.h"

void run_sinusoids(const Instruction *instruction, int rows, Thread *thread) {
  const Sinusoids *op = &instruction->sinusoids;
  FOR_MY_SHARE(r, rows, thread) {
    const int32_t *positions = op->positions + (ptrdiff_t)r * op->num_axes;
    const double length = positions[op->num_axes - 1] + 1.0;
    const bool is_long = op->original_length && length > op->original_length;
    const float *frequencies = is_long ? op->long_frequencies : op->frequencies;
    const float *scales = is_long ? op->long_scales : op->scales;
    float *out = row_of(instruction->out, r);
    for (int i = 0; i < instruction->width; i++) {
      float frequency = frequencies[i];
      if (is_long && op->exponents)
        frequency *= pow(1 + op->factor * (length / op->original_length - 1), op->exponents[i]);
      const float angle = ((float)positions[op->axes[i]] + op->shift) * frequency;
      // In double, every libm rounds to the same float.
      out[i] = (float)(op->is_sine[i] ? sin(angle) : cos(angle)) * scales[i];
    }
  }
}
