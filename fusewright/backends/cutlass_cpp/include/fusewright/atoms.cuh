// CUTLASS's atoms for copies, barriers and MMAs, under the names that the GEMM skeleton uses.
#pragma once

#include <cuda.h>

#include <fusewright/launch.cuh>

#ifdef __CUDACC__
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm80.hpp>
#if __CUDA_ARCH__ >= 1200
#include <cute/arch/mma_sm120.hpp>
#else
#include <cute/arch/mma_sm89.hpp>
#endif
#define FW_ATOM(...) __VA_ARGS__
#else
#define FW_ATOM(...)
#endif

namespace fw {

// The bytes of K in one line of a stage, which is also the span of its swizzle.
constexpr int kLineBytes = 128;

FW_DEVICE u8* dynamic_shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

template <int Count>
FW_DEVICE void take_registers() {
  FW_ATOM(cutlass::arch::warpgroup_reg_alloc<Count>());
}

template <int Count>
FW_DEVICE void yield_registers() {
  FW_ATOM(cutlass::arch::warpgroup_reg_dealloc<Count>());
}

struct Barrier {
  FW_ATOM(using Atom = cutlass::arch::ClusterTransactionBarrier;)
  u64 state;

  // The atoms do not tell the compiler that plain loads and stores must not cross them.
  static FW_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

  FW_DEVICE void init(int arrivals) { FW_ATOM(Atom::init(&state, arrivals)); }
  FW_DEVICE void arrive() { FW_ATOM(keep_order(), Atom::arrive(&state)); }
  FW_DEVICE void arrive_expecting(int bytes) { FW_ATOM(Atom::arrive_and_expect_tx(&state, bytes)); }
  // Waits until the phase of that parity is over. A new barrier counts as having ended an odd one.
  FW_DEVICE void wait(int parity) { FW_ATOM(Atom::wait(&state, parity), keep_order()); }
};

// Orders this thread's earlier accesses to shared memory before any that TMA makes later.
FW_DEVICE void fence_async_proxy() {
  FW_ATOM(Barrier::keep_order(), cutlass::arch::fence_view_async_shared());
}

// The runtime gives a thread its context at the first call that needs one. The driver does not.
inline bool make_context_current() {
  int device;
  return cudaGetDevice(&device) == cudaSuccess && cudaSetDevice(device) == cudaSuccess;
}

// The tensor map of a batch of matrices. TMA reads what lies outside as zeros.
struct TensorMap {
  CUtensorMap map;

  // `extents` are in elements, the contiguous axis first. `pitches` are those of the other two.
  Failure encode(const void* data, int element_bytes, const i64 (&extents)[3],
                 const i64 (&pitches)[2], int box_lines) {
    static const auto function = [] {
      void* found = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    cuuint64_t sizes[3], strides[2];
    for (int i = 0; i < 3; ++i) sizes[i] = greatest<i64>(extents[i], 1);
    for (int i = 0; i < 2; ++i) strides[i] = greatest<i64>(pitches[i] * element_bytes, 16);
    const cuuint32_t box[] = {u32(kLineBytes / element_bytes), u32(box_lines), 1};
    const cuuint32_t steps[] = {1, 1, 1};
    const auto type =
        element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    if (!function) return "The CUDA driver has no cuTensorMapEncodeTiled";
    const auto encoded = [&] {
      return function(&map, type, 3, const_cast<void*>(data), sizes, strides, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    };
    if (!encoded() && !(make_context_current() && encoded())) {
      return "TMA cannot address a matmul's operand";
    }
    // Some drivers set bit 85 for a tensor that spans less than 128 KiB, and Blackwell then faults
    // on memory past its end. NVIDIA's remedy is to clear the bit.
    const u64 span =
        sizes[0] * element_bytes + (sizes[1] - 1) * strides[0] + (sizes[2] - 1) * strides[1];
    if (span < 128 * 1024) map.opaque[1] &= ~(u64(1) << 21);
    return nullptr;
  }

  FW_DEVICE void load(u8* box, Barrier& full, int inner, int outer, int batch) const {
    FW_ATOM(cute::SM90_TMA_LOAD_3D::copy(
        &map, &full.state, u64(cute::TMA::CacheHintSm90::EVICT_NORMAL), box, inner, outer, batch));
  }
};

// Loads four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
template <bool Transposed>
FW_DEVICE void load_matrices(u32 (&r)[4], const u8* row) {
  FW_ATOM(using Atom =
              std::conditional_t<Transposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
          Atom::copy(*reinterpret_cast<const cute::uint128_t*>(row), r[0], r[1], r[2], r[3]));
}

#ifdef __CUDACC__
namespace atom {

template <class A, class B>
struct Plain;
template <>
struct Plain<bf16, bf16> : cute::SM80_16x8x16_F32BF16BF16F32_TN {};
template <>
struct Plain<f16, f16> : cute::SM80_16x8x16_F32F16F16F32_TN {};
template <>
struct Plain<i8, i8> : cute::SM80_16x8x32_S32S8S8S32_TN {};

#if __CUDA_ARCH__ >= 1200
template <class T>
using Float8 = std::conditional_t<kSame<T, e4m3>, cute::float_e4m3_t, cute::float_e5m2_t>;
template <class T>
using Scale = std::conditional_t<kSame<T, e4m3>, cute::float_ue4m3_t, cute::float_ue8m0_t>;

template <class A, class B>
struct Plain : cute::SM120_16x8x32_TN<Float8<A>, Float8<B>, f32> {};

template <class A, class B, class S, int Block>
struct Scaled
    : cute::SM120::BLOCKSCALED::SM120_16x8x32_TN_VS<Float8<A>, Float8<B>, f32, Scale<S>, Block> {};
template <class S, int Block>
struct Scaled<e2m1x2, e2m1x2, S, Block>
    : cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<cute::float_e2m1_t, cute::float_e2m1_t, f32,
                                                    Scale<S>, Block> {};
#else
template <>
struct Plain<e4m3, e4m3> : cute::SM89_16x8x32_F32E4M3E4M3F32_TN {};
template <>
struct Plain<e4m3, e5m2> : cute::SM89_16x8x32_F32E4M3E5M2F32_TN {};
template <>
struct Plain<e5m2, e4m3> : cute::SM89_16x8x32_F32E5M2E4M3F32_TN {};
template <>
struct Plain<e5m2, e5m2> : cute::SM89_16x8x32_F32E5M2E5M2F32_TN {};
#endif

}  // namespace atom
#endif

// d += a * b, for 16 rows, 8 columns and 32 bytes of K. Lane 4 * g + t has columns 2 * t and
// 2 * t + 1, of row g in d[0] and d[1], and of row g + 8 in d[2] and d[3].
template <class A, class B, class T>
FW_DEVICE void mma(T (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  auto& r = reinterpret_cast<std::conditional_t<kSame<T, f32>, f32, u32>(&)[4]>(d);
  FW_ATOM(atom::Plain<A, B>::fma(r[0], r[1], r[2], r[3], a[0], a[1], a[2], a[3], b0, b1, r[0], r[1],
                                 r[2], r[3]));
}

#if __CUDA_ARCH__ >= 1200
// The same with a scale of type S for each `Block` elements of K, the first in the lowest byte.
// Lane 4 * g + t gives those of column g, and of row g + 8 * (t % 2).
template <class A, class B, class S, int Block>
FW_DEVICE void scaled_mma(f32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 of_a, u32 of_b) {
  atom::Scaled<A, B, S, Block>::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b0, b1, d[0],
                                    d[1], d[2], d[3], of_a, of_b);
}
#endif

}  // namespace fw
