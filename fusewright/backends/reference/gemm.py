"""The tiles of a GEMM kernel, which have the schedule's shape so that partials come out alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from fusewright.backends.reference.ops import decoded, reduced, segments, summable, summed, swizzled
from fusewright.backends.reference.tile import Memory, Tile, whole
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Axis,
    BlockReduce,
    Dot,
    GemmKernel,
    MemoryOp,
    Operand,
    Reduce,
    Scales,
    Tiling,
    Unpair,
    Value,
    extent_of,
)
from fusewright.ir.ops import identity

_M, _N, FIRST_K = 1, 2, 3
"""A tile's dimensions are the batch, M, N, the K of each product, and then any others."""


class GemmTile(Tile[GemmKernel]):
    multiplies = True
    """False for rows that belong to no group."""

    def unpadded(self) -> torch.Tensor:
        """True where M and N have not overshot their ends."""
        inside = self.zero == 0
        for flat, end in zip(self.flat[_M:], self.kernel.unpadded or (), strict=False):
            inside = inside & (flat < self.size(end))
        return inside

    def computed(self, op: MemoryOp, positions: Sequence[torch.Tensor]) -> dict[Axis, torch.Tensor]:
        if not isinstance(op, Scales):
            return super().computed(op, positions)
        products = (each for dot in self.kernel.dots for each in enumerate(dot.products))
        number = next(number for number, product in products if op in product.scales)
        mn, k_block = self.size(op.mn or 0), self.flat[FIRST_K + number] // op.block[1]
        along_k = swizzled(mn, k_block) if op.swizzled else k_block
        return {op.mn_block: mn // op.block[0], op.k_block: along_k}

    def inside(self, op: MemoryOp, positions: Sequence[torch.Tensor]) -> torch.Tensor:
        inside = super().inside(op, positions)
        for dim, end in enumerate(self.kernel.unpadded or (), start=_M):
            if self.kernel.varies_along(op, self.groups[dim]):
                inside = inside & (self.first_sharing(op, dim) < self.size(end))
        if columns := op.access.columns:
            inside = inside & (columns.start <= self.flat[_N]) & (self.flat[_N] < columns.stop)
        return inside

    def first_sharing(self, op: MemoryOp, dim: int) -> torch.Tensor:
        """The first of the rows or the columns that share one element of `op`."""
        group, varies = self.groups[dim], self.kernel.varies[op]
        moved = [axis.symbol if axis.name in varies else 0 for axis in group]
        return self.size(sizes.ravel(moved, [axis.extent for axis in group]))

    def in_blocks(
        self, x: torch.Tensor, over: Axes, change: Callable[[torch.Tensor, int], torch.Tensor]
    ) -> torch.Tensor:
        """Change each block of the trailing axes `over`. One value may stand for all of a block."""
        for dim in (_M, _N):
            length = sizes.estimate(extent_of(axis for axis in self.groups[dim] if axis in over))
            if length > 1:
                blocks = self.along(x, [dim]).unflatten(dim, (-1, length))
                x = change(blocks, dim + 1).expand(blocks.shape).flatten(dim, dim + 1)
        return x

    def dot(self, node: Dot, values: Mapping[Value, torch.Tensor]) -> torch.Tensor:
        def scaled(operand: Operand, dim: int) -> torch.Tensor:
            elements = [values[operand.body]]
            if scales := operand.scales:
                factor = values[scales]
                if scales.codes:
                    elements = decoded(elements[0], scales.codes[0])
                    (factor,) = decoded(factor, scales.codes[1])
                elements = [summable(x, node.dtype) * factor for x in elements]
            if node.k_range:
                k, (first, end) = self.flat[dim], (values[bound] for bound in node.k_range)
                elements = [x.where((first <= k) & (k < end), 0) for x in elements]
            joined = torch.cat([self.along(summable(x, node.dtype), [dim]) for x in elements], dim)
            return joined.movedim(dim, 0)

        total = None
        for dim, (a, b, _) in enumerate(node.products, start=FIRST_K):
            product = torch.einsum("k...,k...->...", scaled(a, dim), scaled(b, dim)).unsqueeze(dim)
            if node.factor and total is None:
                product = product * values[node.factor]
            total = product if total is None else total + product
        assert total is not None
        return summed(total if self.multiplies else torch.zeros_like(total), node.dtype)

    def value(self, node: Value, operands: list[torch.Tensor]) -> torch.Tensor:
        match node:
            case Dot():
                return self.dot(node, dict(zip(node.operands, operands, strict=True)))
            case BlockReduce(kind=kind, dtype=dtype):
                return self.in_blocks(
                    operands[0], node.over, lambda x, d: reduced(kind, dtype, x, [d])
                )
            case Reduce() if self.kernel.unpadded:
                operands = [operands[0].where(self.unpadded(), identity(node.kind, node.dtype))]
            case Unpair(part=part) if node.axis != self.kernel.pair:
                trailing = self.kernel.n[self.kernel.n.index(node.axis) :]
                return self.in_blocks(
                    operands[0], trailing, lambda x, d: torch.cat([x.chunk(2, d)[part]] * 2, d)
                )
        return super().value(node, operands)


def _row_ranges(
    kernel: GemmKernel, symbols: Mapping[str, int], memory: Mapping[MemoryOp, Memory]
) -> list[tuple[int, range, bool]]:
    """For each matrix or group: its number, its rows, and whether they are multiplied at all."""
    count, rows = (sizes.evaluate(extent_of(axes), symbols) for axes in (kernel.batch, kernel.m))
    if (offsets := kernel.offsets) is None:
        return [(number, range(rows), True) for number in range(count)]
    at = torch.arange(count + 1) * memory[offsets].strides[kernel.batch[0]]
    found = segments(memory[offsets].elements(offsets, at)[at].tolist(), rows)
    return [(*found[i], 0 < i <= count) for i in range(len(found)) if found[i][1]]


def gemm_tiles(
    kernel: GemmKernel,
    schedule: Tiling,
    symbols: Mapping[str, int],
    memory: Mapping[MemoryOp, Memory],
    kind: type[GemmTile] = GemmTile,
) -> Iterator[Tile[GemmKernel]]:
    """With no work there is still one empty tile, for the stores that belong to no row."""
    loops = (loop for loop in kernel.loops if not set(loop) <= {*kernel.m, *kernel.n})
    groups = (*(product.k for product in kernel.products), kernel.pair_axes, *loops)
    others = [(group, whole(group, symbols)) for group in groups]
    tall = any(set(node.over) & set(kernel.m) for node in kernel.find(BlockReduce))
    tile_m = schedule.tile[0] if tall else schedule.reduced_rows
    tile_n = schedule.tile[1] // kernel.parts
    for number, rows, multiplies in _row_ranges(kernel, symbols, memory) or [(0, range(0), False)]:
        batch = whole(kernel.batch, symbols)[number : number + 1]
        for (down, m), (across, n) in itertools.product(
            enumerate(torch.arange(rows.start, rows.stop).split(tile_m)),
            enumerate(whole(kernel.n, symbols).split(tile_n)),
        ):
            dims = [(kernel.batch, batch), (kernel.m, m), (kernel.n, n), *others]
            tile = kind(kernel, dims, symbols)
            tile.multiplies = multiplies
            tile.coordinates.update(zip(kernel.partial_axes, (down, across), strict=False))
            if tile.unpadded().any() or not rows:
                yield tile
