"""Making a kernel's self-test: small sizes, memory that it accepts, and the reference's results."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fusewright.backends.reference import ReferenceKernel
from fusewright.backends.reference.tile import Tile
from fusewright.ir import sizes
from fusewright.ir.dtypes import E8M0, F32, FP8, I64, U8, DType
from fusewright.ir.kernels import (
    ALIGNMENT,
    Axis,
    Buffer,
    Dot,
    Kernel,
    Layout,
    Load,
    MemoryOp,
    Offsets,
    Operand,
    Pointer,
    Reduction,
    Scales,
    Store,
    Value,
    Variant,
    reachable,
)
from fusewright.ir.printer import format_domain, format_schedule
from fusewright.ir.program import Program
from fusewright.runtime.self_test import Region, Sample, SelfTest

_FEW, _MATRIX_WIDTH, _ROW_WIDTH = 3, 416, 4640
"""Values for symbols. Every chunk divides the two widths, and no tile does."""
_NARROW = 32
"""For a symbol of a width that would be too long, as a product of several is."""
_ROW_COUNTS = (157, 23, 5, 2)
_MOST_ROWS, _MOST_ROW_ELEMENTS = 1024, 1 << 21
_MOST_TILES, _MOST_DEEP_TILES, _DEEP = 16, 4, 2048
"""Limits on the tiles that the reference computes, since static sizes can make many slow ones."""
_MOST_SAMPLES = 2048
_SCALAR = 0.75


def _allows(program: Program, symbols: Mapping[str, int]) -> bool:
    return all(sizes.evaluate(guard, symbols) >= 0 for guard in program.guards)


def _symbols(program: Program, kernel: Kernel, example: Mapping[str, int]) -> dict[str, int]:
    """Small values, or if the program's guards forbid them, those that it was lowered for."""
    buffers = (*program.arguments, *(op.buffer for op in kernel.accesses))
    names = sizes.symbols(*(size for buffer in buffers for size in buffer.shape))
    names.update(kernel.signature.symbols)
    (m, n, k, _), multiplies = kernel.extents, bool(kernel.find(Dot))
    tall = sizes.symbols(m, *(op.buffer.shape[0] for op in kernel.accesses if op.indirect))
    wide = dict.fromkeys(sizes.symbols(n, k), _MATRIX_WIDTH if multiplies else _ROW_WIDTH)

    def with_rows(count: int) -> dict[str, int]:
        return dict.fromkeys(names, _FEW) | dict.fromkeys(tall, count) | wide

    def fits(symbols: Mapping[str, int]) -> bool:
        return multiplies or sizes.evaluate(m * n, symbols) <= _MOST_ROW_ELEMENTS

    for name in sorted(wide):
        too_long = max(sizes.evaluate(size, wide) for size in (n, k)) > _MOST_ROW_ELEMENTS
        # Where there cannot be fewer rows, one wide symbol is enough to test a long row.
        if too_long or (name != max(wide) and not fits(with_rows(_ROW_COUNTS[-1]))):
            wide[name] = _NARROW
    for small in map(with_rows, _ROW_COUNTS):
        if sizes.evaluate(m, small) <= _MOST_ROWS and fits(small):
            break
    return small if _allows(program, small) else small | dict(example)


def _accepted(
    program: Program, kernel: Kernel, variant: Variant, symbols: dict[str, int]
) -> dict[str, int] | None:
    """The nearest values at which the variant runs, if its `n_multiple` ever divides N."""
    n = kernel.extents.n
    names = sorted(sizes.symbols(n))
    for steps in itertools.product(range(variant.n_multiple), repeat=len(names)):
        near = symbols | {x: symbols[x] + step for x, step in zip(names, steps, strict=True)}
        if sizes.evaluate(n, near) % variant.n_multiple == 0 and _allows(program, near):
            return near
    return None


class _Allocator:
    """An access with a layout gets memory of its own. The others share their buffer's."""

    def __init__(self, kernel: Kernel, symbols: Mapping[str, int]) -> None:
        self.kernel, self.symbols = kernel, symbols
        self.regions: dict[Hashable, Region] = {}
        products = (product for dot in kernel.find(Dot) for product in dot.products)
        operands = [operand for product in products for operand in (product.a, product.b)]
        self.operands: dict[Value, Scales | None] = dict(operands)
        """The scales of each operand of a dot."""
        self.codes = {load: code for x in operands for load, code in self._codes(x)}

    def _codes(self, operand: Operand) -> Iterator[tuple[Value, DType]]:
        """What a prologue's bytes stand for, where any bytes at all would overflow the sums.

        A byte for each block may be an exponent. Bytes that are FP8 are taken as such.
        """
        counts = {load: self.kernel.elements_reached(load, self.symbols) for load in operand.loads}
        most = max(counts.values(), default=0)
        yield from ((x, E8M0) for x, n in counts.items() if x.dtype in (U8, E8M0) and n < most)
        for value in reachable([operand.body]):
            if value.op == "bitcast" and value.dtype in FP8:
                yield value.operands[0], value.dtype

    def _contents(self, op: MemoryOp, length: int) -> Region:
        dtype = op.dtype.name
        if isinstance(op, Offsets):
            (dot, *_), extents = self.kernel.find(Dot), self.kernel.extents
            rows = sizes.evaluate(extents.k if dot.k_range else extents.m, self.symbols)
            return Region(dtype, length, "rising", step=rows // length + 1)
        if isinstance(op, Scales):
            return Region(op.codes[1] if op.codes else dtype, length, "scales")
        if op in self.operands:
            scales = self.operands[op]
            return Region(scales.codes[0] if scales and scales.codes else dtype, length, "whole")
        if code := self.codes.get(op):
            return Region(code.name, length, "scales" if code == E8M0 else "whole")
        may_index = isinstance(op, Load) and dtype in ("i32", "i64")
        return Region(dtype, length, "rising" if may_index else "any")

    def _region(self, owner: Hashable, op: MemoryOp, length: int) -> int:
        self.regions.setdefault(owner, self._contents(op, length))
        return list(self.regions).index(owner)

    def _length(self, buffer: Buffer) -> int:
        """The elements that `buffer` spans, whichever axis is outermost."""
        spans = zip(buffer.shape, buffer.strides, strict=True)
        return max((sizes.evaluate(n * stride, self.symbols) for n, stride in spans), default=1)

    def _extent(self, op: MemoryOp, axis: Axis) -> int:
        access = op.access
        if axis not in op.computed_axes:
            return sizes.evaluate(axis.extent, self.symbols)
        if access.buffer.role == "argument" and access.buffer.pitches is not None:
            # A position in a paged cache runs on over all pages.
            step = sizes.evaluate(sizes.coefficient(access.offset, axis.name), self.symbols)
            return sizes.ceil_div(self._length(access.buffer), step)
        places = zip(access.index, access.buffer.shape, strict=True)
        length = next(size for index, size in places if axis.name in sizes.symbols(index))
        return sizes.evaluate(length, self.symbols)

    def pointer(self, op: MemoryOp, layout: Layout | None) -> Pointer[Any]:
        """Its address is the number of a region, and the bytes from that region's start."""
        access, axes = op.access, self.kernel.strided(op)
        if access.buffer.role == "scalar":
            return Pointer(_SCALAR, {})
        if layout is None:
            region = self._region(access.buffer, op, self._length(access.buffer))
            origin = {**self.symbols, **{axis.name: 0 for axis in axes}}
            start = sizes.evaluate(access.offset, origin) * op.dtype.size
            steps = {axis: sizes.coefficient(access.offset, axis.name) for axis in axes}
            strides = {axis: sizes.evaluate(step, self.symbols) for axis, step in steps.items()}
            return Pointer((region, start), strides)
        dense, length = {}, 1
        for group in layout.groups:
            for axis in reversed(group):
                dense[axis], length = length, length * self._extent(op, axis)
            length = sizes.round_up(max(length, 1), ALIGNMENT // op.dtype.size)
        return Pointer((self._region(op, op, length), 0), dense)


class _Watched:
    """The reference's memory of one store, which notes the elements that are written."""

    def __init__(self, memory: Any) -> None:
        self.memory, self.strides = memory, memory.strides
        self.written = [torch.zeros(0, dtype=torch.int64, device="cpu")]

    def elements(self, store: Store, offsets: torch.Tensor) -> Any:
        self.written.append(offsets[offsets >= 0])
        return self.memory.elements(store, offsets)


def _spread(count: int, most: int) -> list[int]:
    """Some of the numbers below `count`, with the first and the last, and at no even spacing."""
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return sorted({0, count - 1, *shuffled[: most - 2].tolist()}) if count else []


class _SomeTiles(ReferenceKernel):
    junk = Tile.junk

    def tiles(self, symbols: Mapping[str, int], memory: Any) -> Iterator[Any]:
        self.watched = {store: _Watched(memory[store]) for store in self.kernel.stores}
        memory.update(self.watched)
        every = list(super().tiles(symbols, memory))
        deep = sizes.evaluate(self.kernel.extents.k, symbols) > _DEEP
        chosen = _spread(len(every), _MOST_DEEP_TILES if deep else _MOST_TILES)
        for tile in every:
            tile.junk = self.junk
        return (every[number] for number in chosen)

    def settled(self, store: Store) -> torch.Tensor:
        """Offsets that were written. Rows that the data scatters to one place have no one value."""
        offsets, counts = torch.cat(self.watched[store].written).unique(return_counts=True)
        by_data = any(isinstance(value, Load) for value in reachable(store.positions))
        settled: torch.Tensor = offsets[counts == 1] if by_data else offsets
        return settled


def _holds_ranks(store: Store) -> bool:
    """Whether it stores an argmax's keys, whose upper halves are made from the bits of floats."""
    value = store.value
    if not isinstance(value, Reduction) or (value.kind, value.dtype) != ("min", I64):
        return False
    return any(x.op == "bitcast" and x.operands[0].dtype == F32 for x in reachable([value]))


def make_self_test(
    program: Program,
    kernel: Kernel,
    variant: Variant,
    example: Mapping[str, int],
    constants: Iterable[int] = (),
) -> SelfTest:
    domain, schedule = format_domain(kernel), format_schedule(variant.schedule)
    name = f"{program.name}'s {kernel.skeleton}({domain}) with {schedule}"
    symbols = _accepted(program, kernel, variant, _symbols(program, kernel, example))
    if symbols is None:
        return SelfTest(name, [], [])
    symbols |= {count.symbol: count.at(symbols) for count in kernel.counts(variant)}
    allocator = _Allocator(kernel, symbols)
    layouts = zip(kernel.accesses, variant.layouts, strict=True)
    pointers = {op: allocator.pointer(op, layout) for op, layout in layouts}
    arguments = kernel.signature.pack(pointers.values(), symbols)
    test = SelfTest(name, list(allocator.regions.values()), arguments)

    reference, samples = _SomeTiles(kernel, variant), []

    def after_a_run(junk: int) -> list[torch.Tensor]:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            reference.junk, memory = junk, test.memory(torch.device("cpu"))
            reference(*test.bound(memory))
        return memory

    # Partials may hold what follows from a masked load, which is undefined and is never read.
    memory = after_a_run(Tile.junk)
    other = after_a_run(0) if any(load.access.mask for load in kernel.loads) else memory
    regions = list(test.regions)
    for store in kernel.stores:
        (region, start), offsets = pointers[store].address, reference.settled(store)
        offsets = offsets[_spread(len(offsets), _MOST_SAMPLES)] + start // store.dtype.size
        if store.buffer.role == "temporary":
            offsets = offsets[memory[region][offsets] == other[region][offsets]]
        values = memory[region][offsets]
        if store.buffer.role == "temporary" and _holds_ranks(store):
            # A float's last bits may differ, so the upper halves are compared as floats are.
            regions[region] = Region(F32.name, 2 * test.regions[region].length, "any")
            offsets, values = 2 * offsets + 1, values >> 32
        if len(offsets):
            samples.append(Sample(store.buffer.name, region, offsets.tolist(), values.tolist()))
    return replace(test, regions=regions, arguments=[*test.arguments, *constants], samples=samples)
