// Barriers, the copy engine, `ldmatrix` and `mma`, as the PTX ISA describes them.
#pragma once

#include <fusewright/instructions.cuh>
#include <fusewright/launch.cuh>

namespace fw {

constexpr int kLineBytes = 128;

inline u8* dynamic_shared_memory() {
  alignas(1024) static u8 memory[101376];
  return memory;
}

template <int Count>
void take_registers() {}
template <int Count>
void yield_registers() {}

struct Barrier {
  u8 arrivals, pending, phase;
  alignas(4) int bytes;

  void init(int count) { *this = {u8(count), u8(count), 0, 0}; }
  void settle() {
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
  }
  void arrive() { emulator::require(pending--, "too many arrivals"), settle(); }
  void arrive_expecting(int more) { bytes += more, arrive(); }
  void wait(int parity) {
    emulator::wait_until([&] { return phase != parity; });
  }
};

inline void fence_async_proxy() {}

struct TensorMap {
  const u8* data;
  i64 size, extents[3], pitches[2], lines;

  Failure encode(const void* start, int bytes, const i64 (&n)[3], const i64 (&p)[2],
                 int box_lines) {
    emulator::require((u64(start) | p[0] * bytes | p[1] * bytes) % 16 == 0, "a misaligned operand");
    *this = {(const u8*)start, bytes, {n[0], n[1], n[2]}, {p[0], p[1]}, box_lines};
    return nullptr;
  }

  void load(u8* box, Barrier& full, int inner, int outer, int batch) const {
    emulator::require(u64(box) % 1024 == 0 && inner * size % 16 == 0, "a misaligned box");
    for (int at = 0; at < lines * kLineBytes; ++at) {
      const i64 line = outer + at / kLineBytes, byte = inner * size + at % kLineBytes;
      const bool inside = byte < extents[0] * size && line < extents[1] && batch < extents[2];
      box[at ^ (at >> 3 & 0x70)] =
          inside ? data[(batch * pitches[1] + line * pitches[0]) * size + byte] : 0;
    }
    full.bytes -= lines * kLineBytes, full.settle();
  }
};

template <bool Transposed>
void load_matrices(u32 (&r)[4], const u8* row) {
  struct Lane {
    u32* r;
    const u16* row;
  } own = {r, (const u16*)row};
  emulator::as_warp(own, [](Lane** lanes) {
    for (int i = 0; i < 128; ++i) {
      const int matrix = i / 32, g = i % 32 / 4, t = i % 4;
      const auto element = [&](int col) -> u32 {
        return Transposed ? lanes[8 * matrix + col]->row[g] : lanes[8 * matrix + g]->row[col];
      };
      lanes[i % 32]->r[matrix] = element(2 * t) | element(2 * t + 1) << 16;
    }
  });
}

template <class E>
f32 element_of(u32 word, int index) {
  if constexpr (kSame<E, i8>) return i8(word >> 8 * index);
  else if constexpr (kSame<E, bf16>) return __uint_as_float(word >> 16 * index << 16);
  else return ptx::widen(E{decltype(E::bits)(word >> 8 * sizeof(E) * index)});
}

template <class A, class B, class T>
void mma(T (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Lane {
    T* d;
    const u32* a;
    u32 b[2];
  } own = {d, a, {b0, b1}};
  emulator::as_warp(own, [](Lane** lanes) {
    constexpr int kEach = 4 / sizeof(A), kTileK = 8 * kEach;
    T rows[16][kTileK], cols[8][kTileK];
    for (int g = 0; g < 8; ++g) {
      for (int k = 0; k < kTileK; ++k) {
        const Lane& lane = *lanes[4 * g + k / kEach % 4];
        const int late = 2 * k / kTileK;
        rows[g][k] = element_of<A>(lane.a[2 * late], k % kEach);
        rows[g + 8][k] = element_of<A>(lane.a[2 * late + 1], k % kEach);
        cols[g][k] = element_of<B>(lane.b[late], k % kEach);
      }
    }
    for (int i = 0; i < 128; ++i) {
      const int lane = i / 4, row = lane / 4 + i % 4 / 2 * 8, col = lane % 4 * 2 + i % 2;
      T sum = 0;
      for (int k = 0; k < kTileK; ++k) sum += rows[row][k] * cols[col][k];
      lanes[lane]->d[i % 4] += sum;
    }
  });
}

}  // namespace fw
