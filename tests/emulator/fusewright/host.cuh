// CUDA's threads as fibers on one CPU thread. Blocks run one after another.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__
#define __builtin_assume(condition)

static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 17;

static jmp_buf launcher, fibers[kMostThreads];
static bool done[kMostThreads];
static unsigned threads, running, fruitless;

static void require(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "emulator: %s, in thread %u\n", what, threadIdx.x), abort();
}

[[noreturn]] static void resume(unsigned next) {
  while (done[next % threads]) ++next;
  _longjmp(fibers[threadIdx.x = next % threads], 1);
}

__attribute__((noinline)) static void switch_to(unsigned next) {
  require(++fruitless < 100 * kMostThreads, "deadlock");
  if (!_setjmp(fibers[threadIdx.x])) resume(next);
}

template <class F>
void wait_until(F ready) {
  while (!ready()) switch_to(threadIdx.x + 1);
  fruitless = 0;
}

struct Meeting {
  unsigned arrived, round;
  void* lanes[32];
};
static Meeting warps[kMostThreads / 32], barriers[16];

// Each lane brings its registers, and the last to come does the work of all.
template <class T, class F>
void as_warp(T& own, F work) {
  Meeting& warp = warps[threadIdx.x / 32];
  const unsigned round = warp.round;
  warp.lanes[threadIdx.x % 32] = &own;
  if (++warp.arrived == 32) work((T**)warp.lanes), warp.arrived = fruitless = 0, ++warp.round;
  while (warp.round == round) switch_to(threadIdx.x / 32 * 32 + (threadIdx.x + 1) % 32);
}

static void synchronise(int number, unsigned count) {
  Meeting& barrier = barriers[number];
  const unsigned round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  wait_until([&] { return barrier.round != round; });
}

static void (*kernel)();

static void fiber() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(launcher, 1);
  kernel();
  done[threadIdx.x] = true;
  if (--running) resume(threadIdx.x);
  _longjmp(launcher, 1);
}

__attribute__((noinline)) static void start_fiber(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber, 0);
  if (!_setjmp(launcher)) setcontext(&context);
}

__attribute__((noinline)) static void run_block(char* stacks) {
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    done[threadIdx.x] = false;
    start_fiber(stacks + threadIdx.x * kStackBytes);
  }
  running = threads;
  if (!_setjmp(launcher)) resume(0);
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned, T value, int from) {
  struct Lane {
    T given, got;
    int from;
  } own = {value, value, from};
  emulator::as_warp(own, [](Lane** lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->got = lanes[lanes[i]->from % 32]->given;
  });
  return own.got;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }
inline void __syncthreads() { emulator::synchronise(0, emulator::threads); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((choice >> 4 * i & 4 ? high : low) >> 8 * (choice >> 4 * i & 3) & 0xFF) << 8 * i;
  }
  return result;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float2int_rz(float x) { return x == x ? int(fmin(fmax(x, -0x1p31), 0x1p31 - 1)) : 0; }
inline int __float2int_rn(float x) { return __float2int_rz(nearbyintf(x)); }
inline int64_t __float2ll_rz(float x) {
  return x >= 0x1p63 ? INT64_MAX : int64_t(fmax(x, -0x1p63));
}
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
