"""Axes, and the elements of global and shared memory that a thread reads or writes itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.bits import decode, encode, per_word, word_type
from fusewright.backends.cute.device.control import Value, ptx, split
from fusewright.ir.dtypes import DType
from fusewright.ir.sizes import round_up

Point: TypeAlias = Mapping[str, Value]
"""A coordinate for each of some axes."""


class Group:
    """Axes that are walked as one flat range, given outermost first with their extents."""

    def __init__(self, **extents: Value) -> None:
        self.extents = extents

    @property
    def size(self) -> Value:
        size = 1
        for extent in self.extents.values():
            size = size * extent
        return size

    def narrowed(self) -> Group:
        return Group(**{a: n if isinstance(n, int) else Int32(n) for a, n in self.extents.items()})

    def point(self, flat: Value) -> Point:
        names, point = list(self.extents), {}
        for name in reversed(names[1:]):
            flat, point[name] = split(flat, self.extents[name])
        return {**point, **dict.fromkeys(names[:1], flat)}


def _access(space: str, dtype: DType, count: int) -> tuple[str, int]:
    """The instruction suffix that moves `count` elements at once, and how many words those are."""
    words = max(1, count // per_word(dtype))
    width = 8 * dtype.size * count // words
    return f"{space}{f'.v{words}' if words > 1 else ''}.{'u' if width < 32 else 'b'}{width}", words


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"%{first + i}" for i in range(count))
    return names if count == 1 else f"{{ {names} }}"


def load_words(space: str, address: Value, dtype: DType, count: int = 1) -> list[Value]:
    suffix, words = _access(space, dtype, count)
    code = f"ld.{suffix} {_registers(0, words)}, [%{words}];"
    loaded = ptx(code, (word_type(dtype),) * words, address, pure=False)
    return list(loaded) if words > 1 else [loaded]


def unpack(words: Sequence[Value], dtype: DType, count: int) -> list[Value]:
    return [decode(words[i // per_word(dtype)], dtype, i % per_word(dtype)) for i in range(count)]


def load_run(space: str, address: Value, dtype: DType, count: int = 1) -> list[Value]:
    """Neighbouring elements, at an address that is aligned to all of them together."""
    return unpack(load_words(space, address, dtype, count), dtype, count)


def store_run(
    space: str, address: Value, dtype: DType, values: Sequence[Value], only_if: Value = None
) -> None:
    suffix, words = _access(space, dtype, len(values))
    code = f"st.{suffix} [%0], {_registers(1, words)};"
    ptx(code, (), address, *encode(values, dtype), only_if=only_if)


@dataclass(frozen=True)
class Memory:
    """A strided view of global memory."""

    address: Value
    dtype: DType
    strides: Mapping[str, Value]
    """In elements, for each axis that moves it."""

    def moves_along(self, group: Group) -> bool:
        return any(axis in self.strides for axis in group.extents)

    def pitch(self, group: Group) -> Value:
        """The one stride of a group that is packed."""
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
    """Hands out a block's shared memory as 32-bit addresses."""

    ALIGNMENT = 1024
    """The period of the widest swizzle."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        base = Int32(cute.arch.get_dyn_smem(Int64, alignment=self.ALIGNMENT).toint())
        # Otherwise the compiler derives it again at each use, from a slow special register.
        self.base = cute.arch.make_warp_uniform(base)

    def take(self, length: int, alignment: int = 16) -> Value:
        start = round_up(self.used, alignment)
        self.used = start + length
        assert self.used <= self.capacity, "the schedule's shared memory was miscounted"
        return self.base + start
