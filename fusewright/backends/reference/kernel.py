"""One variant of a kernel, run tile by tile on CPU memory.

It takes the raw addresses and strides that a built kernel takes, and checks what its packings
promise. So the passes and the launcher are both tested on a machine without a GPU.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.backends.reference.ops import fold, held_as, pointwise, raw
from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    AT,
    PAIR,
    Axes,
    Axis,
    GemmSchedule,
    Kernel,
    Packing,
    Variant,
    access_of,
)
from fusewright.ir.sizes import Size
from fusewright.torch_types import TO_TORCH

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
        for tile in self.tiles(symbols):
            tile.run(memory)

    def tiles(self, symbols: Mapping[str, int]) -> Iterator[_Tile]:
        kernel, schedule = self.kernel, self.variant.schedule
        loops = dict.fromkeys(node.attrs["over"] for node in kernel.body if "over" in node.attrs)
        own = [loop for loop in loops if not set(loop) <= {*kernel.rows, *kernel.cols}]
        groups = [kernel.batch, kernel.rows, kernel.cols, kernel.depth, (PAIR,), *own]
        if kernel.skeleton == "row":
            # Its reductions and pairs take single axes of the columns.
            groups[2:3] = [()]
            groups += [(axis,) for axis in kernel.cols if axis != PAIR]
        lengths = [math.prod(sizes.evaluate(a.extent, symbols) for a in group) for group in groups]
        if isinstance(schedule, GemmSchedule):
            grains = [1, schedule.reduced_rows, schedule.tile[1] // kernel.parts]
        else:
            grains = [1, _ROWS_AT_ONCE]
        cuts = [
            torch.arange(length).split(grain or max(length, 1))
            for length, grain in itertools.zip_longest(lengths, grains)
        ]
        for choice in itertools.product(*map(enumerate, cuts)):
            tile = _Tile(kernel, groups, [points for _, points in choice], symbols)
            tile.coordinates.update(zip(kernel.tiles, (choice[1][0], choice[2][0]), strict=False))
            yield tile


class _Tile:
    """Every value is a tensor with one dimension for each group of axes."""

    def __init__(
        self,
        kernel: Kernel,
        groups: list[Axes],
        points: list[torch.Tensor],
        symbols: Mapping[str, int],
    ) -> None:
        self.kernel, self.groups, self.symbols = kernel, groups, symbols
        self.lengths = [len(flat) for flat in points]
        self.zero = torch.zeros([1] * len(groups), dtype=torch.int64)
        self.coordinates: dict[Axis, Any] = {}
        for dim, (group, flat) in enumerate(zip(groups, points, strict=True)):
            flat = flat.view([len(flat) if other == dim else 1 for other in range(len(groups))])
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
        for axis, stride in memory.strides.items():
            offsets = (
                offsets + (position[0].long() if axis == AT else self.coordinates[axis]) * stride
            )
        for limit in (*map(self.size, access_of(edge).limits), *position):
            inside = inside & (limit >= 0)
        return torch.where(inside, offsets, -1)

    def along(self, x: torch.Tensor, dims: list[int]) -> torch.Tensor:
        return x.expand([length if dim in dims else -1 for dim, length in enumerate(self.lengths)])

    def value(
        self, node: Node, operands: list[torch.Tensor], memory: _Memory | None
    ) -> torch.Tensor:
        dtype, depth, pair = held_as(node.dtype), 3, 4
        if memory and access_of(node).buffer.role == "scalar":
            return torch.full(self.zero.shape, memory.address, dtype=torch.float64).to(dtype)
        if memory:
            offsets = self.offsets(node, memory, operands)
            # What lies past a limit is junk, and no result may depend on it.
            values = torch.zeros(offsets.shape, dtype=TO_TORCH[RAW[node.dtype.size]])
            values.view(torch.uint8).fill_(0x7F)
            if (inside := offsets >= 0).any():
                values[inside] = memory.elements(node, offsets)[offsets[inside]]
            return values.view(dtype)
        match node.op:
            case "index":
                return self.size(node.attrs["value"])
            case "dot":
                a, b = (self.along(x.float(), [depth]) for x in operands)
                return torch.einsum("bmnkp,bmnkp->bmnp", a, b).unsqueeze(depth)
            case "reduce":
                over = set(node.attrs["over"])
                dims = [dim for dim, group in enumerate(self.groups) if over & set(group)]
                return fold(node, self.along(operands[0], dims), dims)
            case "pair":
                return torch.cat(torch.broadcast_tensors(*operands), pair)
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
