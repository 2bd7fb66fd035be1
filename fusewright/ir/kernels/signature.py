"""The launch arguments of a kernel. Emitters, the launcher and the reference all read this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from fusewright.ir.kernels.access import Axes, Axis

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Pointer(Generic[_Item]):
    """What a launch passes for one load or store."""

    address: _Item
    """The address in bytes of the point where all axes are 0. A scalar passes its value."""
    strides: Mapping[Axis, _Item]
    """The strides in elements."""


class Signature(NamedTuple):
    """A built kernel takes a pointer for each access, each symbol, the SM count and the stream."""

    strided: tuple[Axes, ...]
    """For each load and store, the axes that it has a stride for."""
    symbols: tuple[str, ...]

    def grouped(
        self, pointers: Iterable[Pointer[_Item]], symbols: Mapping[str, _Item]
    ) -> list[list[_Item]]:
        """The arguments before the SM count: a list for each access, and one of any symbols."""
        groups = [
            [pointer.address, *(pointer.strides[axis] for axis in axes)]
            for pointer, axes in zip(pointers, self.strided, strict=True)
        ]
        if self.symbols:
            groups.append([symbols[name] for name in self.symbols])
        return groups

    def pack(self, pointers: Iterable[Pointer[_Item]], symbols: Mapping[str, _Item]) -> list[_Item]:
        """The arguments before the SM count."""
        return [item for group in self.grouped(pointers, symbols) for item in group]

    def unpack(self, arguments: Sequence[Any]) -> tuple[list[Pointer[Any]], dict[str, Any]]:
        """The inverse of `pack`."""
        given = iter(arguments)
        pointers = [Pointer(next(given), {a: next(given) for a in axes}) for axes in self.strided]
        return pointers, {name: next(given) for name in self.symbols}
