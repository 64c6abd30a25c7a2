// Runs a list of instructions on a team of threads, which is formed once for the whole list.
// The threads are OpenMP's, and PyTorch has loaded that runtime already: one pool serves both.
#include "kernels.h"
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#endif

enum { SPINS_BEFORE_YIELD = 2000 }; // Some tens of microseconds. Past that, the awaited thread may need this core.

typedef struct {
  _Alignas(128) atomic_int value;
} Counter;

struct Team {
  Counter arrived, phase;
  Counter claimed[2][MAX_THREADS]; // Items taken from each thread's stretch, by the parity of the phase.
};

void barrier(Worker *worker) {
  Team *team = worker->team;
  const int phase = ++worker->phase;
  worker->victim = 0;
  atomic_store_explicit(&team->claimed[phase & 1][worker->index].value, 0, memory_order_relaxed);
  if (atomic_fetch_add(&team->arrived.value, 1) + 1 == phase * worker->count) {
    atomic_store_explicit(&team->phase.value, phase, memory_order_release);
    return;
  }
  for (int spins = 0; atomic_load_explicit(&team->phase.value, memory_order_acquire) != phase;) {
    if (spins < SPINS_BEFORE_YIELD) relax(), spins++;
    else sched_yield();
  }
}

int claim(Worker *worker, int total) {
  for (; worker->victim < worker->count; worker->victim++) {
    const int owner = (worker->index + worker->victim) % worker->count;
    const int first = cut(total, worker->count, owner), size = cut(total, worker->count, owner + 1) - first;
    atomic_int *claimed = &worker->team->claimed[worker->phase & 1][owner].value;
    if (atomic_load_explicit(claimed, memory_order_relaxed) >= size) continue;
    const int taken = atomic_fetch_add_explicit(claimed, 1, memory_order_relaxed);
    if (taken < size) return first + taken;
  }
  return -1;
}

static Kernel *const KERNELS[] = {
    [LINEAR] = run_linear,   [NORM] = run_norm,           [ACTIVATE] = run_elementwise,
    [ADD] = run_elementwise, [MUL] = run_elementwise,     [EMBEDDING] = run_embedding,
    [OVERLAY] = run_overlay, [ROPE] = run_rope,           [SELECT_ROWS] = run_select_rows,
    [SAMPLE] = run_sample,   [ATTENTION] = run_attention, [WRITE_CACHE] = run_rope,
    [GATHER] = run_gather,   [CLAMP] = run_elementwise,   [ROUTE] = run_route,
    [MIX] = run_mix,         [EXPERTS] = run_experts,     [CONV] = run_conv,
    [SCAN] = run_scan,       [ALL_REDUCE] = run_exchange, [ALL_GATHER] = run_exchange,
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void ad_replay(const Instruction *instructions, int32_t count, const Batch *batch, const Workspace *workspace,
               double *seconds) {
  Team team;
  const int threads = min(workspace->threads, MAX_THREADS);
  atomic_init(&team.arrived.value, 0), atomic_init(&team.phase.value, 0);
  for (int i = 0; i < threads; i++) atomic_init(&team.claimed[0][i].value, 0);
#pragma omp parallel num_threads(threads)
  {
    Worker worker = {&team, 0, 1, 0, 0, batch, workspace->shared, workspace->own, workspace->shared_floats};
#ifdef _OPENMP
    worker.index = omp_get_thread_num(), worker.count = omp_get_num_threads();
#endif
    worker.own += worker.index * workspace->own_floats;
    const bool timed = seconds && worker.index == 0;
    for (int i = 0; i < count; i++) {
      const int rows = instructions[i].on_logit_rows ? batch->num_logit_rows : batch->num_tokens;
      if (!rows) continue;
      const double start = timed ? now() : 0;
      KERNELS[instructions[i].kernel](&instructions[i], rows, &worker);
      barrier(&worker);
      if (timed) seconds[i] += now() - start;
    }
  }
}

int32_t ad_panel_width(void) { return PANEL; }

#ifdef _OPENMP
int32_t ad_has_threads(void) { return 1; }
#else
int32_t ad_has_threads(void) { return 0; }
#endif

#ifdef __x86_64__
// Every CPU with AVX2 and FMA also has F16C.
int32_t ad_cpu_has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
int32_t ad_cpu_has_avx512(void) {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
int32_t ad_cpu_has_vnni(void) { return __builtin_cpu_supports("avx512vnni"); }
#else
int32_t ad_cpu_has_vnni(void) { return 0; }
int32_t ad_cpu_has_avx2(void) { return 0; }
int32_t ad_cpu_has_avx512(void) { return 0; }
#endif
