// All-reduce and all-gather between ranks that share memory.
// In a round each rank fills its own slot, then reads everyone's.
// Rounds take turns between two sets of slots. A rank that has seen all others begin a round knows that they have
// finished reading the round before, so one wait is enough. Sums go in the order of the ranks, on every rank.
#include "kernels.h"
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_COLUMNS = 4096 };           // In one item of work.
enum { SPINS = 2000, YIELDS = 20000 }; // After some milliseconds, the awaited rank is not just behind.

// A rank's counter of rounds. The counter after the last rank's is set to abort all waiting.
INLINE atomic_uint *counter(const Collective *op, int rank) {
  return (atomic_uint *)(op->memory + rank * COUNTER_BYTES);
}

INLINE float *slot(const Collective *op, unsigned round, int rank) {
  return (float *)(op->memory + (op->size + 1) * COUNTER_BYTES) + (round % 2 * op->size + rank) * (size_t)SLOT_FLOATS;
}

// Announces that this rank has filled its slot for `round`, and waits until all ranks have.
static void wait_for_ranks(const Collective *op, unsigned round) {
  atomic_store_explicit(counter(op, op->rank), round, memory_order_release);
  for (int rank = 0; rank < op->size; rank++) {
    for (int tries = 0; (int)(atomic_load_explicit(counter(op, rank), memory_order_acquire) - round) < 0;) {
      if (atomic_load_explicit(counter(op, op->size), memory_order_relaxed)) return;
      if (tries < SPINS) {
        relax();
        tries++;
      } else if (tries < SPINS + YIELDS) {
        sched_yield();
        tries++;
      } else {
        nanosleep(&(struct timespec){0, 100000}, NULL);
      }
    }
  }
}

// Sums `count` floats, from `at` on, over the slots of all ranks.
static void sum_slots(const Collective *op, unsigned round, int at, int count, float *out) {
  for (int i = 0; i < count; i += LANES) {
    vec total = load_some(slot(op, round, 0) + at + i, count - i, 0);
    for (int rank = 1; rank < op->size; rank++) total += load_some(slot(op, round, rank) + at + i, count - i, 0);
    store_some(out + i, count - i, total);
  }
}

void run_collective(const Instruction *instruction, int rows, Thread *thread) {
  const Collective *op = &instruction->collective;
  int widest = 0;
  for (int rank = 0; rank < op->size; rank++) widest = max(widest, op->widths[rank]);
  const int block = min(MAX_COLUMNS, round_up(widest, ALIGNMENT));
  const int blocks = ceil_div(widest, block);
  unsigned round = atomic_load_explicit(counter(op, op->rank), memory_order_relaxed);
  for (int first = 0; first < rows * blocks; first += SLOT_FLOATS / block) {
    const int items = min(SLOT_FLOATS / block, rows * blocks - first);
    round++;
    FOR_MY_SHARE(item, items, thread) {
      const int row = (first + item) / blocks;
      const int column = (first + item) % blocks * block;
      const int count = max(0, min(block, op->widths[op->rank] - column));
      memcpy(slot(op, round, op->rank) + item * block, row_of(op->x, row) + column, count * sizeof(float));
    }
    barrier(thread);
    if (thread->index == 0) wait_for_ranks(op, round);
    barrier(thread);
    FOR_MY_SHARE(item, items, thread) {
      const int column = (first + item) % blocks * block;
      float *out = row_of(instruction->out, (first + item) / blocks) + column;
      if (instruction->kernel == ALL_REDUCE) {
        sum_slots(op, round, item * block, min(block, widest - column), out);
      } else {
        for (int rank = 0; rank < op->size; out += op->widths[rank++])
          memcpy(out, slot(op, round, rank) + item * block,
                 max(0, min(block, op->widths[rank] - column)) * sizeof(float));
      }
    }
  }
}
