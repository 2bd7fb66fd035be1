// What a generated body computes with: scalars, and the values of a thread's patch of elements.
#pragma once

#include <fusewright/instructions.cuh>

namespace fw {

// One value for each of N equal, consecutive shares of a patch. So a value that a row or a block
// has in common is computed once, and values of different lengths combine by broadcasting.
template <class T, int N>
struct Values {
  T each[N];
};

template <class T>
struct Shape {
  using Element = T;
  static constexpr int kLength = 0;
};

template <class T, int N>
struct Shape<Values<T, N>> {
  using Element = T;
  static constexpr int kLength = N;
};

template <class X>
using ElementOf = typename Shape<X>::Element;

// The number of values, which is 0 for a scalar.
template <class X>
constexpr int kLength = Shape<X>::kLength;

// The value at the start of the i-th of N shares.
template <int N, class X>
FW_DEVICE ElementOf<X> pick(const X& x, int i) {
  if constexpr (kLength<X> == 0) {
    return x;
  } else {
    return x.each[i * kLength<X> / N];
  }
}

template <int N, class F>
FW_DEVICE auto tabulate(F f) {
  Values<decltype(f(0)), N> made;
  FW_UNROLL
  for (int i = 0; i < N; ++i) made.each[i] = f(i);
  return made;
}

template <class... X>
FW_ANYWHERE constexpr int longest() {
  int length = 0;
  ((length = greatest(length, kLength<X>)), ...);
  return length;
}

template <class F, class... X>
FW_DEVICE auto map(F f, const X&... x) {
  constexpr int kCount = longest<X...>();
  if constexpr (kCount == 0) {
    return f(x...);
  } else {
    Values<decltype(f(pick<1>(x, 0)...)), kCount> made;
    FW_UNROLL
    for (int i = 0; i < kCount; ++i) made.each[i] = f(pick<kCount>(x, i)...);
    return made;
  }
}

template <class T, int N>
FW_DEVICE auto operator-(const Values<T, N>& x) {
  return map([](T a) { return -a; }, x);
}

#define FW_OPERATOR(op)                                                               \
  template <class A, class B, class = std::enable_if_t<kLength<A> + kLength<B> != 0>> \
  FW_DEVICE auto operator op(const A& x, const B& y) {                                \
    return map([](auto a, auto b) { return a op b; }, x, y);                          \
  }
FW_OPERATOR(+)
FW_OPERATOR(-)
FW_OPERATOR(*)
FW_OPERATOR(&)
FW_OPERATOR(|)
FW_OPERATOR(^)
FW_OPERATOR(==)
FW_OPERATOR(<)
FW_OPERATOR(<=)
#undef FW_OPERATOR

// The coordinate along one axis of a flat position, where a step along it covers `after`.
template <class X>
FW_DEVICE auto digit(const X& flat, i64 after) {
  return map([=](auto at) { return i64(at / decltype(at)(after)); }, flat);
}

template <class X>
FW_DEVICE auto digit(const X& flat, i64 after, i64 extent) {
  return map([=](auto at) { return i64(at / decltype(at)(after) % decltype(at)(extent)); }, flat);
}

// What the patches of both skeletons have: whole chunks of neighbouring columns, `Count` in all.
template <int Count>
struct Chunks {
  // Takes one part of each pair, whose parts are `Step` columns apart.
  template <int Part, int Step, class X>
  static FW_DEVICE auto unpair(const X& x) {
    if constexpr (Step == 1) {
      return tabulate<Count / 2>([&](int i) { return pick<Count>(x, 2 * i + Part); });
    } else {
      return tabulate<Count>(
          [&](int i) { return pick<Count>(x, i + (Part - i / Step % 2) * Step); });
    }
  }

  template <class Even, class Odd>
  static FW_DEVICE auto pair(const Even& even, const Odd& odd) {
    return tabulate<Count>(
        [&](int i) { return i % 2 ? pick<Count>(odd, i) : pick<Count>(even, i); });
  }
};

}  // namespace fw
