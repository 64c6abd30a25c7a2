// The entry point: runs a list of instructions on threads that are started once for the whole list.
// The threads are OpenMP's, and PyTorch has loaded that runtime already: one pool serves both.
#include "kernels.h"
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#endif

enum { SPINS_BEFORE_YIELD = 2000 }; // Some tens of microseconds. Past that, the awaited thread may need this core.
// A counter that 128 cores write in turn would take microseconds to pass around. So threads arrive at a barrier in
// groups of this size.
enum { NEIGHBOURS = 8 };

typedef struct {
  _Alignas(128) atomic_int value;
} Counter;

struct ThreadSync {
  Counter arrived[MAX_THREADS / NEIGHBOURS], groups_arrived, phase;
  Counter claimed[2][MAX_THREADS]; // Items taken from each thread's range, by the parity of the phase.
};

static double seconds_on(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Returns whether this thread is the last of all to arrive.
static bool arrive(const Thread *thread) {
  ThreadSync *sync = thread->sync;
  const int group = thread->index / NEIGHBOURS;
  const int members = min(NEIGHBOURS, thread->count - group * NEIGHBOURS);
  if (atomic_fetch_add(&sync->arrived[group].value, 1) + 1 != thread->phase * members) return false;
  const int groups = ceil_div(thread->count, NEIGHBOURS);
  return groups == 1 || atomic_fetch_add(&sync->groups_arrived.value, 1) + 1 == thread->phase * groups;
}

void barrier(Thread *thread) {
  ThreadSync *sync = thread->sync;
  const int phase = ++thread->phase;
  thread->steal_from = 0;
  atomic_store_explicit(&sync->claimed[phase & 1][thread->index].value, 0, memory_order_relaxed);
  if (arrive(thread)) {
    atomic_store_explicit(&sync->phase.value, phase, memory_order_release);
    return;
  }
  double start = 0;
  for (int spins = 0; spins < SPINS_BEFORE_YIELD; spins++) {
    if (atomic_load_explicit(&sync->phase.value, memory_order_acquire) == phase) return;
    if (spins == SPINS_BEFORE_YIELD / 10) start = seconds_on(CLOCK_THREAD_CPUTIME_ID); // Most waits end before this.
    relax();
  }
  while (atomic_load_explicit(&sync->phase.value, memory_order_acquire) != phase) sched_yield();
  thread->wait_seconds += seconds_on(CLOCK_THREAD_CPUTIME_ID) - start;
}

int claim(Thread *thread, int total) {
  for (; thread->steal_from < thread->count; thread->steal_from++) {
    const int owner = (thread->index + thread->steal_from) % thread->count;
    const int first = part_start(total, thread->count, owner);
    const int size = part_start(total, thread->count, owner + 1) - first;
    atomic_int *claimed = &thread->sync->claimed[thread->phase & 1][owner].value;
    if (atomic_load_explicit(claimed, memory_order_relaxed) >= size) continue;
    const int taken = atomic_fetch_add_explicit(claimed, 1, memory_order_relaxed);
    if (taken < size) return first + taken;
  }
  return -1;
}

static Kernel *const KERNELS[] = {
    [LINEAR] = run_linear,
    [NORM] = run_norm,
    [ACTIVATE] = run_elementwise,
    [CLAMP] = run_elementwise,
    [ADD] = run_elementwise,
    [MUL] = run_elementwise,
    [EMBEDDING] = run_embedding,
    [GATHER] = run_gather,
    [OVERLAY] = run_overlay,
    [SELECT_ROWS] = run_select_rows,
    [SINUSOIDS] = run_sinusoids,
    [ROPE] = run_rope,
    [WRITE_CACHE] = run_rope,
    [ATTENTION] = run_attention,
    [SELECT_KEYS] = run_select_keys,
    [SPARSE_ATTENTION] = run_sparse_attention,
    [ROUTE] = run_route,
    [EXPERTS] = run_experts,
    [MIX] = run_mix,
    [CONV] = run_conv,
    [SCAN] = run_scan,
    [ALL_REDUCE] = run_collective,
    [ALL_GATHER] = run_collective,
    [SAMPLE] = run_sample,
};

void ad_replay(const Instruction *instructions, int32_t count, const Batch *batch, Workspace *workspace,
               double *seconds) {
  ThreadSync sync;
  const int threads = min(workspace->threads, MAX_THREADS);
  atomic_init(&sync.groups_arrived.value, 0);
  for (int i = 0; i < ceil_div(threads, NEIGHBOURS); i++) atomic_init(&sync.arrived[i].value, 0);
  atomic_init(&sync.phase.value, 0);
  for (int i = 0; i < threads; i++) atomic_init(&sync.claimed[0][i].value, 0);
  const double wall_start = seconds_on(CLOCK_MONOTONIC);
  double cpu_seconds = 0;
  double wait_seconds = 0;
#pragma omp parallel num_threads(threads) reduction(+ : cpu_seconds, wait_seconds)
  {
    const double cpu_start = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    Batch of_group = *batch;
    Thread thread = {&sync, 0, 1, 0, 0, &of_group, workspace->shared, workspace->own, workspace->shared_floats};
#ifdef _OPENMP
    thread.index = omp_get_thread_num();
    thread.count = omp_get_num_threads();
#endif
    thread.own += thread.index * workspace->own_floats;
    const bool timed = seconds && thread.index == 0;
    for (int i = 0; i < count; i++) {
      const int rows = instructions[i].on_logit_rows ? batch->num_logit_rows : batch->num_tokens;
      if (!rows) continue;
      if (batch->slots && batch->block_table_starts) { // Sampling, for one, has neither.
        of_group.slots = batch->slots + instructions[i].group * batch->num_tokens;
        of_group.block_table_starts = batch->block_table_starts + instructions[i].group * batch->num_sequences;
      }
      const double start = timed ? seconds_on(CLOCK_MONOTONIC) : 0;
      KERNELS[instructions[i].kernel](&instructions[i], rows, &thread);
      barrier(&thread);
      if (timed) seconds[i] += seconds_on(CLOCK_MONOTONIC) - start;
    }
    cpu_seconds += seconds_on(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
    wait_seconds += thread.wait_seconds;
  }
  workspace->wall_seconds += seconds_on(CLOCK_MONOTONIC) - wall_start;
  workspace->cpu_seconds += cpu_seconds;
  workspace->wait_seconds += wait_seconds;
}

int32_t ad_panel_width(void) { return PANEL; }

#ifdef _OPENMP
int32_t ad_has_threads(void) { return 1; }
#else
int32_t ad_has_threads(void) { return 0; }
#endif
