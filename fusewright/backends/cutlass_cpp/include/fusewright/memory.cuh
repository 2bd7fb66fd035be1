// Loads and stores of a body. They take any strides and alignment, and move dense runs as vectors.
//
// An access is made of runs of `Count` elements, `step` apart, that start at `offsets`. Its mask
// has a value for each element, and within a run never turns from false to true. A run moves
// `Bytes` at a time if it turns out whole, dense and aligned. With 0 that is not even tried.
#pragma once

#include <fusewright/ops.cuh>

namespace fw {

template <int Bytes>
struct alignas(Bytes) Words {
  u32 each[Bytes / 4];
};

template <class T>
FW_DEVICE T* in_global_memory(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

template <int Bytes>
FW_DEVICE bool is_dense(const void* start, i64 step) {
  return step == 1 && reinterpret_cast<u64>(start) % Bytes == 0;
}

// Both paths leave the run packed. Nothing here waits for a load, so all are in flight together.
template <int Count, int Bytes, class T, class F>
FW_DEVICE void load_run(T* run, const T* start, i64 step, F wanted) {
  constexpr int kPerWord = 4 / sizeof(T), kPerAccess = Bytes / sizeof(T);
  u32 words[Count / kPerWord] = {};
  if (is_dense<Bytes>(start, step) && wanted(Count - 1)) {
    FW_UNROLL
    for (int i = 0; i < Count / kPerAccess; ++i) {
      const Words<Bytes> access = reinterpret_cast<const Words<Bytes>*>(start)[i];
      FW_UNROLL
      for (int j = 0; j < Bytes / 4; ++j) words[i * Bytes / 4 + j] = access.each[j];
    }
  } else if (wanted(0)) {
    FW_UNROLL
    for (int i = 0; i < Count; ++i, start += step) {
      if (wanted(i)) words[i / kPerWord] |= to_bits(*start) << 8 * sizeof(T) * (i % kPerWord);
    }
  }
  FW_UNROLL
  for (int i = 0; i < Count; ++i) {
    run[i] = from_bits<T>(words[i / kPerWord] >> 8 * sizeof(T) * (i % kPerWord));
  }
}

template <int Count, int Bytes, class T>
FW_DEVICE void store_dense_run(T* start, const T* run) {
  constexpr int kPerWord = 4 / sizeof(T), kPerAccess = Bytes / sizeof(T);
  FW_UNROLL
  for (int first = 0; first < Count; first += kPerAccess) {
    Words<Bytes> access = {};
    FW_UNROLL
    for (int i = 0; i < kPerAccess; ++i) {
      access.each[i / kPerWord] |= to_bits(run[first + i]) << 8 * sizeof(T) * (i % kPerWord);
    }
    *reinterpret_cast<Words<Bytes>*>(start + first) = access;
  }
}

// A mask with as many values as its first condition.
template <class First, class... Rest>
FW_DEVICE auto all_of(const First& first, const Rest&... rest) {
  constexpr int kCount = kLength<First>;
  if constexpr (kCount == 0) {
    return (first && ... && rest);
  } else {
    return tabulate<kCount>(
        [&](int i) { return bool((first.each[i] & ... & pick<kCount>(rest, i))); });
  }
}

// A masked element reads as zero.
template <int Count = 1, int Bytes = 0, class T, class Offsets, class Mask>
FW_DEVICE auto load(const T* base, const Offsets& offsets, const Mask& mask, i64 step = 0) {
  constexpr int kElements = kLength<Mask>, kRuns = kElements / Count;
  base = in_global_memory(base);
  if constexpr (Count == 1) {
    return map([=](i64 at, bool wanted) { return wanted ? base[at] : T{}; }, offsets, mask);
  } else {
    Values<T, kElements> loaded;
    FW_UNROLL
    for (int first = 0; first < kElements; first += Count) {
      const T* start = base + pick<kRuns>(offsets, first / Count);
      const auto wanted = [&](int i) { return mask.each[first + i]; };
      if constexpr (Bytes != 0) {
        load_run<Count, Bytes>(loaded.each + first, start, step, wanted);
      } else {
        FW_UNROLL
        for (int i = 0; i < Count; ++i) loaded.each[first + i] = wanted(i) ? start[i * step] : T{};
      }
    }
    return loaded;
  }
}

template <int Count = 1, int Bytes = 0, class T, class Offsets, class X, class Mask>
FW_DEVICE void store(T* base, const Offsets& offsets, const X& x, const Mask& mask, i64 step = 0) {
  constexpr int kElements = greatest(kLength<Mask>, 1), kRuns = kElements / Count;
  FW_UNROLL
  for (int first = 0; first < kElements; first += Count) {
    T* start = in_global_memory(base) + pick<kRuns>(offsets, first / Count);
    const auto run = tabulate<Count>([&](int i) { return pick<kElements>(x, first + i); });
    if constexpr (Bytes != 0) {
      if (is_dense<Bytes>(start, step) && mask.each[first + Count - 1]) {
        store_dense_run<Count, Bytes>(start, run.each);
        continue;
      }
    }
    FW_UNROLL
    for (int i = 0; i < Count; ++i, start += step) {
      if (pick<kElements>(mask, first + i)) *start = run.each[i];
    }
  }
}

// A small job that belongs to no row or tile, shared by the first `Threads` of every CTA.
template <int Threads>
struct Spread {
  static FW_DEVICE bool leads() { return blockIdx.x == 0 && threadIdx.x == 0; }

  template <class F>
  FW_DEVICE void operator()(i64 count, F job) const {
    for (i64 at = i64(blockIdx.x) * Threads + threadIdx.x; at < count;
         at += i64(gridDim.x) * Threads) {
      job(u64(at));
    }
  }
};

}  // namespace fw
