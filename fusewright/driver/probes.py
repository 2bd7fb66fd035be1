"""Making a kernel's probe: small sizes, memory that it accepts, and the reference's results."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fusewright.backends.reference import ReferenceKernel
from fusewright.ir import sizes
from fusewright.ir.graph import Node, reachable
from fusewright.ir.printer import format_domain, format_schedule
from fusewright.ir.program import (
    ALIGNMENT,
    AT,
    DEPTH_AT,
    Axis,
    Buffer,
    Kernel,
    Packing,
    Program,
    Variant,
    access_of,
    extent_of,
)
from fusewright.runtime.self_test import Region, Sample, SelfTest

_FEW, _LONG = 3, {"gemm": 416, "row": 4640}
"""Lengths that every chunk divides, and no tile."""
_ROW_COUNTS = (157, 23, 5, 2)
_MOST_ROWS, _MOST_ROW_ELEMENTS = 1024, 1 << 21
_MOST_TILES, _MOST_DEEP_TILES, _DEEP = 16, 4, 2048
"""That the reference computes. Sizes that were compiled in can make for many, and slow ones."""
_MOST_SAMPLES = 2048
_SCALAR = 0.75


def _symbols(program: Program, kernel: Kernel, example: Mapping[str, int]) -> dict[str, int]:
    """Small values, or if the program's guards forbid them, those that it was lowered for."""
    buffers = (*program.arguments, *(access_of(edge).buffer for edge in kernel.edges))
    names = sizes.symbols(*(size for buffer in buffers for size in buffer.shape)) | {
        *kernel.symbols
    }
    tables = (access_of(edge) for edge in kernel.edges if edge not in kernel.mainloop_loads)
    tall = sizes.symbols(kernel.height, *(a.buffer.shape[0] for a in tables if a.among([AT])))
    long = sizes.symbols(extent_of((*kernel.cols, *kernel.depth)))
    for count in _ROW_COUNTS:
        small = dict.fromkeys(names, _FEW) | dict.fromkeys(tall, count)
        small |= dict.fromkeys(long, _LONG[kernel.skeleton])
        rows, cols = (sizes.evaluate(size, small) for size in (kernel.height, kernel.width))
        if rows <= _MOST_ROWS and (kernel.depth or rows * cols <= _MOST_ROW_ELEMENTS):
            break
    allowed = all(sizes.evaluate(guard, small) >= 0 for guard in program.guards)
    return small if allowed else small | dict(example)


class _Layout:
    """A packed edge gets memory of its own. The others share their buffer's, as expected."""

    def __init__(self, kernel: Kernel, symbols: Mapping[str, int]) -> None:
        self.kernel, self.symbols = kernel, symbols
        self.regions: dict[Hashable, Region] = {}

    def _region(self, owner: Hashable, edge: Node, length: int) -> int:
        kernel, dtype = self.kernel, edge.dtype.name
        may_index = edge.op == "load" and dtype in ("i32", "i64")
        region = Region(dtype, length, "rising" if may_index else "any")
        if edge is kernel.offsets:
            region = replace(region, step=sizes.evaluate(kernel.height, self.symbols) // length + 1)
        elif edge in kernel.mainloop_loads:
            coded = (x.attrs["codes"] for x in kernel.mainloop_loads if self._is_coded(edge, x))
            dtype = next((codes[edge not in kernel.operands] for codes in coded), dtype)
            region = Region(dtype, length, "whole" if edge in kernel.operands else "scales")
        self.regions.setdefault(owner, region)
        return list(self.regions).index(owner)

    def _is_coded(self, edge: Node, scale: Node) -> bool:
        """Whether `scale` says what the bytes of `edge` stand for."""
        return "codes" in scale.attrs and edge in (scale, *self.kernel.sides[scale.attrs["role"]])

    def _length(self, buffer: Buffer) -> int:
        """The elements that it spans, whichever axis is outermost."""
        spans = zip(buffer.shape, buffer.strides, strict=True)
        return max((sizes.evaluate(n * stride, self.symbols) for n, stride in spans), default=1)

    def _extent(self, edge: Node, axis: Axis) -> int:
        access = access_of(edge)
        if axis not in (AT, DEPTH_AT):
            return sizes.evaluate(axis.extent, self.symbols)
        if access.buffer.role == "argument" and access.buffer.pitches is not None:
            # A position in a paged cache runs on over all pages.
            step = sizes.evaluate(sizes.coefficient(access.offset, axis.name), self.symbols)
            return sizes.ceil_div(self._length(access.buffer), step)
        places = zip(access.index, access.buffer.shape, strict=True)
        length = next(size for index, size in places if axis.name in sizes.symbols(index))
        return sizes.evaluate(length, self.symbols)

    def arguments(self, edge: Node, packing: Packing | None) -> list[Any]:
        access, axes = access_of(edge), self.kernel.strided(edge)
        if access.buffer.role == "scalar":
            return [_SCALAR]
        if packing is None:
            length = self._length(access.buffer)
            origin = {**self.symbols, **{axis.name: 0 for axis in axes}}
            start = sizes.evaluate(access.offset, origin) * edge.dtype.size
            steps = (sizes.coefficient(access.offset, axis.name) for axis in axes)
            strides = [sizes.evaluate(step, self.symbols) for step in steps]
            return [(self._region(access.buffer, edge, length), start), *strides]
        dense, length = {}, 1
        for group in packing.groups:
            for axis in reversed(group):
                dense[axis], length = length, length * self._extent(edge, axis)
            length = sizes.round_up(max(length, 1), ALIGNMENT // edge.dtype.size)
        return [(self._region(edge, edge, length), 0), *(dense[axis] for axis in axes)]


class _Watched:
    """The reference's memory of one store, which notes the elements that are written."""

    def __init__(self, memory: Any) -> None:
        self.memory, self.strides = memory, memory.strides
        self.written = [torch.zeros(0, dtype=torch.int64, device="cpu")]

    def elements(self, node: Node, offsets: torch.Tensor) -> Any:
        self.written.append(offsets[offsets >= 0])
        return self.memory.elements(node, offsets)


def _spread(count: int, most: int) -> list[int]:
    """Some of the numbers below `count`, with the first and the last, and at no even spacing."""
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return sorted({0, count - 1, *shuffled[: most - 2].tolist()}) if count else []


class _SomeTiles(ReferenceKernel):
    def tiles(self, symbols: Mapping[str, int], memory: Any) -> Iterator[Any]:
        self.watched = {edge: _Watched(memory[edge]) for edge in self.kernel.stores}
        memory.update(self.watched)
        every = list(super().tiles(symbols, memory))
        deep = sizes.evaluate(extent_of(self.kernel.depth), symbols) > _DEEP
        chosen = _spread(len(every), _MOST_DEEP_TILES if deep else _MOST_TILES)
        return (every[number] for number in chosen)

    def settled(self, store: Node) -> torch.Tensor:
        """Offsets that were written. Rows that the data scatters to one place have no one value."""
        offsets, counts = torch.cat(self.watched[store].written).unique(return_counts=True)
        by_data = any(node.op == "load" for node in reachable(store.operands[1:]))
        settled: torch.Tensor = offsets[counts == 1] if by_data else offsets
        return settled


def make_probe(
    program: Program,
    kernel: Kernel,
    variant: Variant,
    example: Mapping[str, int],
    constants: Iterable[int] = (),
) -> SelfTest:
    symbols = _symbols(program, kernel, example)
    for axis, extent, grain in kernel.tile_counts(variant.schedule):
        symbols[str(axis.extent)] = sizes.ceil_div(sizes.evaluate(extent, symbols), grain)
    layout = _Layout(kernel, symbols)
    given = {e: layout.arguments(e, p) for e, p in zip(kernel.edges, variant.packings, strict=True)}
    probe = SelfTest(
        f"{program.name}'s {kernel.skeleton}({format_domain(kernel)}) with "
        + format_schedule(variant.schedule),
        list(layout.regions.values()),
        [*(item for items in given.values() for item in items), *map(symbols.get, kernel.symbols)],
    )

    reference, samples = _SomeTiles(kernel, variant), []
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        memory = probe.memory(torch.device("cpu"))
        reference(*probe.bound(memory))
    for store in kernel.stores:
        (region, start), offsets = given[store][0], reference.settled(store)
        offsets = offsets[_spread(len(offsets), _MOST_SAMPLES)] + start // store.dtype.size
        if len(offsets):
            name = access_of(store).buffer.name
            samples.append(Sample(name, region, offsets.tolist(), memory[region][offsets].tolist()))
    return replace(probe, arguments=[*probe.arguments, *constants], samples=samples)
