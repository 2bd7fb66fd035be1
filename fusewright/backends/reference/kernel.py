"""One variant of a kernel, run tile by tile on CPU memory.

It takes the raw addresses and strides that a built kernel takes, and checks what its packings
promise. So the passes and the launcher are both tested on a machine without a GPU.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.backends.reference.ops import (
    decoded,
    fold,
    held_as,
    pointwise,
    raw,
    segments,
    summable,
    summed,
    swizzled,
)
from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.graph import Node
from fusewright.ir.ops import identity
from fusewright.ir.program import (
    AT,
    DEPTH_AT,
    PAIR,
    Axes,
    Axis,
    Kernel,
    Packing,
    Tiling,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.sizes import Size
from fusewright.torch_types import TO_TORCH

_DEPTH, _PAIR = 3, 4
"""Among a tile's dimensions, which start with batch, rows and columns."""
_ROWS_AT_ONCE = 61
"""Any number would do for a row kernel. An odd one shows a body that leans on its neighbours."""


@dataclass(frozen=True)
class _Memory:
    address: Any
    strides: Mapping[Axis, int]

    def check(self, packing: Packing, element_size: int) -> None:
        assert self.address % packing.alignment == 0, "a packed access must start aligned"
        for number, group in enumerate(packing.groups):
            if group and number:
                pitch = self.strides[group[-1]] * element_size
                assert pitch % packing.alignment == 0, "a packed pitch must be aligned"
                assert pitch or packing.copy is None, "the copy engine cannot repeat a row"
            elif group:
                assert self.strides[group[-1]] == 1, "a packed access must be dense"

    def elements(self, node: Node, offsets: torch.Tensor) -> torch.Tensor:
        """Raw memory, as far as `offsets` reach."""
        length = (int(offsets.max()) + 1) * node.dtype.size
        memory = (ctypes.c_char * length).from_address(self.address)
        return torch.frombuffer(memory, dtype=TO_TORCH[RAW[node.dtype.size]])


class ReferenceKernel:
    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        self.kernel = kernel
        self.variant = variant

    def __call__(self, *arguments: Any) -> None:
        kernel, given = self.kernel, iter(arguments)
        memory = {
            edge: _Memory(next(given), {axis: next(given) for axis in kernel.strided(edge)})
            for edge in kernel.edges
        }
        symbols = {name: next(given) for name in kernel.symbols}
        for edge, packing in zip(kernel.edges, self.variant.packings, strict=True):
            if packing:
                memory[edge].check(packing, edge.dtype.size)
        for tile in self.tiles(symbols, memory):
            tile.run(memory)

    def row_ranges(
        self, lengths: Sequence[int], memory: Mapping[Node, _Memory]
    ) -> list[tuple[int, range, bool]]:
        """The rows of each matrix or group, and whether they are multiplied at all."""
        (count, rows), edge = lengths[:2], self.kernel.offsets
        if edge is None:
            return [(number, range(rows), True) for number in range(count)]
        at = torch.arange(count + 1) * memory[edge].strides[self.kernel.batch[0]]
        found = segments(memory[edge].elements(edge, at)[at].tolist(), rows)
        return [(*found[i], 0 < i <= count) for i in range(len(found)) if found[i][1]]

    def tiles(self, symbols: Mapping[str, int], memory: Mapping[Node, _Memory]) -> Iterator[_Tile]:
        kernel, schedule = self.kernel, self.variant.schedule
        loops = dict.fromkeys(node.attrs["over"] for node in kernel.body if "over" in node.attrs)
        own = [loop for loop in loops if not set(loop) <= {*kernel.rows, *kernel.cols}]
        groups = [kernel.batch, kernel.rows, kernel.cols, kernel.depth, (PAIR,), *own]
        if kernel.skeleton == "row":
            # Its reductions and pairs take single axes of the columns.
            groups[2:3] = [()]
            groups += [(axis,) for axis in kernel.cols if axis != PAIR]
        lengths = [math.prod(sizes.evaluate(a.extent, symbols) for a in group) for group in groups]
        height, width = _ROWS_AT_ONCE, 1
        if isinstance(schedule, Tiling):
            folded = {axis for node in kernel.find("block_reduce") for axis in node.attrs["over"]}
            height = schedule.tile[0] if folded & set(kernel.rows) else schedule.reduced_rows
            width = schedule.tile[1] // kernel.parts
        whole = list(map(torch.arange, lengths[3:]))
        # A launch with no work still runs one empty tile, for the stores that belong to no row.
        for number, rows, multiplies in self.row_ranges(lengths, memory) or [(0, range(0), False)]:
            batch = torch.arange(lengths[0])[number : number + 1]
            for (down, some_rows), (across, some_cols) in itertools.product(
                enumerate(torch.arange(rows.start, rows.stop).split(height)),
                enumerate(torch.arange(lengths[2]).split(width)),
            ):
                points = [batch, some_rows, some_cols, *whole]
                tile = _Tile(kernel, groups, points, symbols, multiplies)
                tile.coordinates.update(zip(kernel.tiles, (down, across), strict=False))
                if tile.inside.any() or not kernel.ends or not rows:
                    yield tile


class _Tile:
    """Every value is a tensor with one dimension for each group of axes."""

    def __init__(
        self,
        kernel: Kernel,
        groups: list[Axes],
        points: list[torch.Tensor],
        symbols: Mapping[str, int],
        multiplies: bool,
    ) -> None:
        self.kernel, self.groups, self.symbols = kernel, groups, symbols
        self.multiplies = multiplies
        self.lengths = [len(flat) for flat in points]
        self.zero = torch.zeros([1] * len(groups), dtype=torch.int64)
        self.coordinates: dict[Axis, Any] = {}
        self.flat = [
            flat.view([len(flat) if other == dim else 1 for other in range(len(groups))])
            for dim, flat in enumerate(points)
        ]
        self.inside = self.zero == 0
        for flat, end in zip(self.flat[1:], kernel.ends or (), strict=False):
            self.inside = self.inside & (flat < sizes.evaluate(end, symbols))
        for group, flat in zip(groups, self.flat, strict=True):
            for axis in reversed(group):
                extent = max(sizes.evaluate(axis.extent, symbols), 1)
                flat, self.coordinates[axis] = flat // extent, flat % extent

    def size(self, size: Size) -> torch.Tensor:
        names = {axis.name: at for axis, at in self.coordinates.items()}
        return self.zero + sizes.evaluate(size, {**self.symbols, **names})

    def offsets(
        self, edge: Node, memory: _Memory, position: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """In elements, and -1 where the edge is not to be touched."""
        offsets, inside = self.zero, self.zero == 0
        across, along = edge.attrs.get("block", (1, 1))
        at = {**self.coordinates, DEPTH_AT: self.flat[_DEPTH] // along}
        if position:
            at[AT] = position[0].long() // across
        if "swizzled" in edge.attrs:
            at[DEPTH_AT] = swizzled(position[0], at[DEPTH_AT])
        for axis, stride in memory.strides.items():
            offsets = offsets + at[axis] * stride
        for dim, end in enumerate(self.kernel.ends or (), start=1):
            if self.kernel.varies[edge] & {axis.name for axis in self.groups[dim]}:
                inside = inside & (self.first_of(edge, dim) < self.size(end))
        for limit in (*map(self.size, access_of(edge).limits), *position):
            inside = inside & (limit >= 0)
        return torch.where(inside, offsets, -1)

    def first_of(self, edge: Node, dim: int) -> torch.Tensor:
        """The first of the rows or the columns that share one element of `edge`."""
        group = self.groups[dim]
        moved = [axis.symbol * (axis.name in self.kernel.varies[edge]) for axis in group]
        return self.size(sizes.ravel(moved, [axis.extent for axis in group]))

    def in_blocks(
        self, x: torch.Tensor, over: Axes, change: Callable[[torch.Tensor, int], torch.Tensor]
    ) -> torch.Tensor:
        """Change each block of a GEMM's trailing axes `over`. One value stands for all of it."""
        for dim in (1, 2):
            span = sizes.estimate(extent_of(axis for axis in self.groups[dim] if axis in over))
            blocks = self.along(x, [dim]).unflatten(dim, (-1, span))
            x = (
                change(blocks, dim + 1).expand(blocks.shape).flatten(dim, dim + 1)
                if span > 1
                else x
            )
        return x

    def dot(self, node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
        sides = {role: [x] for role, x in zip("ab", operands, strict=False)}
        for edge, scale in zip(node.operands[2:], operands[2:], strict=True):
            role = edge.attrs["role"]
            if codes := edge.attrs.get("codes"):
                sides[role], (scale,) = decoded(sides[role][0], codes[0]), decoded(scale, codes[1])
            if role in sides:
                sides[role] = [summable(x, node.dtype) * scale for x in sides[role]]
        a, b = (
            torch.cat([self.along(summable(x, node.dtype), [_DEPTH]) for x in side], _DEPTH)
            for side in sides.values()
        )
        product = torch.einsum("bmnk...,bmnk...->bmn...", a, b).unsqueeze(_DEPTH)
        product = summed(product, node.dtype)
        return product if self.multiplies else torch.zeros_like(product)

    def along(self, x: torch.Tensor, dims: list[int]) -> torch.Tensor:
        return x.expand([length if dim in dims else -1 for dim, length in enumerate(self.lengths)])

    def value(
        self, node: Node, operands: list[torch.Tensor], memory: _Memory | None
    ) -> torch.Tensor:
        dtype = held_as(node.dtype)
        if memory and access_of(node).buffer.role == "scalar":
            return torch.full(self.zero.shape, memory.address, dtype=torch.float64).to(dtype)
        if memory:
            offsets = self.offsets(node, memory, operands)
            # What lies past a limit is junk, and no result may depend on it.
            values = torch.zeros(offsets.shape, dtype=TO_TORCH[RAW[node.dtype.size]])
            values.view(torch.uint8).fill_(0x7F)
            if (inside := offsets >= 0).any():
                values[inside] = memory.elements(node, offsets)[offsets[inside]]
            if "over" in node.attrs:
                return fold(node, values.view(dtype), [self.groups.index(node.attrs["over"])])
            return values.view(dtype)
        match node.op:
            case "index":
                return self.size(node.attrs["value"])
            case "dot":
                return self.dot(node, operands)
            case "block_reduce":
                return self.in_blocks(
                    operands[0], node.attrs["over"], lambda x, d: fold(node, x, [d])
                )
            case "reduce":
                over = set(node.attrs["over"])
                dims = [dim for dim, group in enumerate(self.groups) if over & set(group)]
                terms = operands[0]
                if self.kernel.ends:
                    terms = terms.where(self.inside, identity(node.attrs["kind"], node.dtype))
                return fold(node, self.along(terms, dims), dims)
            case "pair":
                return torch.cat(torch.broadcast_tensors(*operands), _PAIR)
            case "unpair" if (node.attrs["axis"],) not in self.groups:
                start, part = self.kernel.cols.index(node.attrs["axis"]), node.attrs["part"]
                return self.in_blocks(
                    operands[0],
                    self.kernel.cols[start:],
                    lambda x, d: torch.cat([x.chunk(2, d)[part]] * 2, d),
                )
            case "unpair":
                dim = self.groups.index((node.attrs["axis"],))
                return self.along(operands[0], [dim]).narrow(dim, node.attrs["part"], 1)
            case "const":
                return pointwise(node, []).view(self.zero.shape)
        return pointwise(node, operands)

    def run(self, memory: Mapping[Node, _Memory]) -> None:
        values: dict[Node, torch.Tensor] = {}
        for node in self.kernel.body:
            if node.op != "store":
                values[node] = self.value(
                    node, [values[x] for x in node.operands], memory.get(node)
                )
        for node in self.kernel.stores:
            value, *position = (values[operand] for operand in node.operands)
            value, offsets = torch.broadcast_tensors(
                raw(value), self.offsets(node, memory[node], position)
            )
            if (inside := offsets >= 0).any():
                memory[node].elements(node, offsets)[offsets[inside]] = value[inside]
