// From a TVM FFI call to a launch on the caller's stream.
//
// A kernel's source is compiled twice: by nvcc for the device alone, and by the host's compiler,
// which embeds that cubin. Letting nvcc do both would parse CUTLASS three times.
// `FUSEWRIGHT_EXPORT` makes the kernel from a skeleton's `run`, and the entry from its `start`.
#pragma once

#include <fusewright/base.cuh>

namespace fw {

struct Device {
  i64 sm_count;
  cudaStream_t stream;
};

// The message of what went wrong, or null.
using Failure = const char*;

// Launches this library's one kernel.
Failure launch(void* parameters, i64 blocks, int threads, int shared_bytes, Device device);

}  // namespace fw

#ifdef __CUDACC__

#define FUSEWRIGHT_EXPORT(...)                                                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::kThreads, __VA_ARGS__::kCtasPerSm) \
      fused_kernel(const __grid_constant__ __VA_ARGS__::Given given) {                           \
    __VA_ARGS__::run(given);                                                                     \
  }

#else

#include <string.h>
#include <tvm/ffi/c_api.h>

asm(".pushsection .rodata\n.balign 64\nfusewright_cubin: .incbin \"kernel.cubin\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char fusewright_cubin[];

namespace fw {

// A library is loaded for all devices at once, and stays until the process ends.
struct Loaded {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  cudaError_t status;

  Loaded() {
    status =
        cudaLibraryLoadData(&library, fusewright_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (status == cudaSuccess) status = cudaLibraryGetKernel(&kernel, library, "fused_kernel");
  }
};

Failure launch(void* parameters, i64 blocks, int threads, int shared_bytes, Device device) {
  static const Loaded loaded;
  cudaError_t status = loaded.status;
  if (status == cudaSuccess && shared_bytes) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    status = cudaFuncSetAttribute(loaded.kernel, limit, shared_bytes);
  }
  if (status == cudaSuccess) {
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const dim3 grid(u32(greatest<i64>(blocks, 1))), block(threads);
    const cudaLaunchConfig_t config = {grid, block, size_t(shared_bytes), device.stream, &early, 1};
    status = cudaLaunchKernelExC(&config, loaded.kernel, &parameters);
  }
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // Or it would be blamed on the caller's next launch too.
  return cudaGetErrorString(status);
}

// Every field of a body, and of a `Device`, is 8 bytes: an address, an integer or a double.
template <class Body>
int call(Failure (*start)(Body, Device), const TVMFFIAny* arguments, int count) {
  struct {
    Body body;
    Device device;
  } given;
  Failure failure = "The kernel got the wrong number of arguments";
  if (count == sizeof(given) / 8) {
    for (int i = 0; i < count; ++i) {
      memcpy(reinterpret_cast<char*>(&given) + 8 * i, &arguments[i].v_int64, 8);
    }
    failure = start(given.body, given.device);
  }
  if (failure) TVMFFIErrorSetRaisedFromCStr("RuntimeError", failure);
  return failure ? -1 : 0;
}

}  // namespace fw

#define FUSEWRIGHT_EXPORT(...)                                            \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_launch( \
      void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {     \
    return fw::call(__VA_ARGS__::start, arguments, count);                \
  }

#endif
