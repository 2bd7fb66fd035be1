"""Axes, and the elements of global and shared memory that a thread reads or writes itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.bits import decode, encode, per_word, word_type
from fusewright.backends.cute.device.control import Value, listed, ptx, select, udivmod
from fusewright.backends.hardware import round_up
from fusewright.ir.dtypes import DType

Point: TypeAlias = Mapping[str, Value]
"""A coordinate for each of some axes."""


class Group:
    """Axes that are walked as one flat range, given outermost first with their extents."""

    def __init__(self, **extents: Value) -> None:
        self.extents = extents
        self._end: Value = None

    def ending_at(self, end: Value) -> Group:
        """Set the true size, for axes that count whole blocks of which the last is short."""
        self._end = end
        return self

    @property
    def size(self) -> Value:
        if self._end is not None:
            return self._end
        size = 1
        for extent in self.extents.values():
            size = size * extent
        return size

    def narrowed(self) -> Group:
        def narrow(n: Value) -> Value:
            return n if isinstance(n, int | None) else Int32(n)

        return Group(**{a: narrow(n) for a, n in self.extents.items()}).ending_at(narrow(self._end))

    def point(self, flat: Value) -> Point:
        names, point = list(self.extents), {}
        for name in reversed(names[1:]):
            flat, point[name] = udivmod(flat, self.extents[name])
        return {**point, **dict.fromkeys(names[:1], flat)}


def _access(space: str, dtype: DType, count: int) -> tuple[str, int]:
    """The instruction suffix that moves `count` elements at once, and how many words those are."""
    words = max(1, count // per_word(dtype))
    width = 8 * dtype.size * count // words
    return f"{space}{f'.v{words}' if words > 1 else ''}.{'u' if width < 32 else 'b'}{width}", words


def load_words(
    space: str, address: Value, dtype: DType, count: int = 1, only_if: Value = True
) -> list[Value]:
    """Unless `only_if` holds, they are zeros. A later select would hold a predicate meanwhile."""
    (suffix, words), kind, operands = _access(space, dtype, count), word_type(dtype), [address]
    code = f"ld.{suffix} {listed(0, words)}, [%{words}];"
    if only_if is not True:
        zeros = " ".join(f"mov.b{kind.width} %{word}, 0;" for word in range(words))
        code = f"{{ .reg .pred go; setp.ne.s32 go, %{words + 1}, 0; {zeros} @go {code} }}"
        operands.append(Int32(select(only_if, 1, 0)))
    loaded = ptx(code, (kind,) * words, *operands, pure=False)
    return list(loaded) if words > 1 else [loaded]


def unpack(words: Sequence[Value], dtype: DType, count: int) -> list[Value]:
    return [decode(words[i // per_word(dtype)], dtype, i % per_word(dtype)) for i in range(count)]


def load_run(space: str, address: Value, dtype: DType, count: int = 1) -> list[Value]:
    """Load neighbouring elements, from an address that is aligned to all of them together."""
    return unpack(load_words(space, address, dtype, count), dtype, count)


def store_words(
    space: str,
    address: Value,
    dtype: DType,
    count: int,
    words: Sequence[Value],
    only_if: Value = None,
) -> None:
    code = f"st.{_access(space, dtype, count)[0]} [%0], {listed(1, len(words))};"
    ptx(code, (), address, *words, only_if=only_if)


def store_run(
    space: str, address: Value, dtype: DType, values: Sequence[Value], only_if: Value = None
) -> None:
    store_words(space, address, dtype, len(values), encode(values, dtype), only_if)


def in_cta(address: Value, rank: Value) -> Value:
    """The same address in the shared memory of the cluster's CTA of that rank."""
    return ptx("mapa.shared::cluster.u32 %0, %1, %2;", Int32, Int32(address), Int32(rank))


def prefetch(address: Value, only_if: Value = None) -> None:
    """Start to bring the bytes at a global address to the L2."""
    ptx("prefetch.global.L2 [%0];", (), address, only_if=only_if)


def copy_async(target: Value, source: Value, length: int, present: Value = None) -> None:
    """Copy from global to shared memory. Only `present` bytes are read, and the rest are 0."""
    code = f"cp.async.{'cg' if length == 16 else 'ca'}.shared.global [%0], [%1], {length}"
    if present is None:
        ptx(f"{code};", (), target, source)
    else:
        ptx(f"{code}, %2;", (), target, source, Int32(present))


@dataclass(frozen=True)
class Memory:
    """A strided view of global memory."""

    address: Value
    dtype: DType
    strides: Mapping[str, Value]
    """The stride in elements of each axis that moves the view."""
    segment: range | None = None
    """In a GEMM with segments, the range of N in which the view exists."""

    def moves_along(self, group: Group) -> bool:
        return any(axis in self.strides for axis in group.extents)

    def pitch(self, group: Group) -> Value:
        """The one stride of a group of axes whose layout is even."""
        return self.strides[list(group.extents)[-1]]

    def at(self, point: Point) -> Memory:
        address = self.address
        for axis, stride in self.strides.items():
            if axis in point:
                address = address + Int64(point[axis]) * (stride * self.dtype.size)
        return replace(self, address=address)

    def word(self) -> Value:
        return load_words("global", self.address, self.dtype)[0]

    def load(self) -> Value:
        return decode(self.word(), self.dtype)

    def store(self, value: Value, only_if: Value = None) -> None:
        store_run("global", self.address, self.dtype, [value], only_if)


class SharedMemory:
    """Hands out a CTA's shared memory as 32-bit addresses."""

    ALIGNMENT = 1024
    """The period of the widest swizzle."""

    def __init__(self, capacity: int) -> None:
        self.used = 0
        self.top = capacity
        base = Int32(cute.arch.get_dyn_smem(Int64, alignment=self.ALIGNMENT).toint())
        # Otherwise the compiler derives it again at each use, from a slow special register.
        self.base = cute.arch.make_warp_uniform(base)

    def take(self, length: int, alignment: int = 16) -> Value:
        start = round_up(self.used, alignment)
        self.used = start + length
        assert self.used <= self.top, "the schedule's shared memory was miscounted"
        return self.base + start

    def take_small(self, length: int) -> Value:
        """Allocate from the far end, which pushes no swizzled buffer to its next boundary."""
        self.top -= round_up(length, 16)
        assert self.used <= self.top, "the schedule's shared memory was miscounted"
        return self.base + self.top
