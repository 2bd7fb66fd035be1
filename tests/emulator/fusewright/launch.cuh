// A plain C function that takes a launch's arguments as an array of 8-byte values.
#pragma once

#include <fusewright/base.cuh>

namespace fw {

struct Device {
  i64 sm_count, stream;
};

using Failure = const char*;

static void* given;

inline Failure launch(void* parameters, i64 blocks, int threads, int, Device) {
  char* stacks = (char*)malloc(threads * emulator::kStackBytes);
  given = parameters, emulator::threads = threads, gridDim.x = greatest<i64>(blocks, 1);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) emulator::run_block(stacks);
  free(stacks);
  return nullptr;
}

}  // namespace fw

#define FUSEWRIGHT_EXPORT(...)                                                               \
  extern "C" __attribute__((visibility("default"))) void launch(char* arguments) {           \
    emulator::kernel = [] { __VA_ARGS__::run(*(__VA_ARGS__::Given*)fw::given); };            \
    __VA_ARGS__::start(*(fw::Body*)arguments, *(fw::Device*)(arguments + sizeof(fw::Body))); \
  }
