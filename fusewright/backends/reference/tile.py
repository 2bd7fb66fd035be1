"""A body evaluated over one tile, on CPU memory. Each kind of kernel says what its tiles are."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from fusewright.backends.reference.ops import held_as, pointwise, raw, reduced
from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Const,
    Index,
    Kernel,
    Layout,
    Load,
    MemoryOp,
    Pair,
    Pointwise,
    Reduce,
    ReducingLoad,
    Store,
    Unpair,
    Value,
    extent_of,
)
from fusewright.ir.sizes import Size
from fusewright.torch_types import TO_TORCH

_Kernel = TypeVar("_Kernel", bound=Kernel)


@dataclass(frozen=True)
class Memory:
    address: Any
    strides: Mapping[Axis, int]

    def check(self, layout: Layout, element_size: int) -> None:
        assert self.address % layout.alignment == 0, "an access with a layout must start aligned"
        for number, group in enumerate(layout.groups):
            if group and number:
                pitch = self.strides[group[-1]] * element_size
                assert pitch % layout.alignment == 0, "the pitches of a layout must be aligned"
                assert pitch or layout.copy is None, "TMA cannot repeat a row"
            elif group:
                assert self.strides[group[-1]] == 1, "a layout's first group must be contiguous"

    def elements(self, op: MemoryOp, offsets: torch.Tensor) -> torch.Tensor:
        """The raw memory, as far as `offsets` reach."""
        length = (int(offsets.max()) + 1) * op.dtype.size
        memory = (ctypes.c_char * length).from_address(self.address)
        return torch.frombuffer(memory, dtype=TO_TORCH[RAW[op.dtype.size]])


def whole(group: Axes, symbols: Mapping[str, int]) -> torch.Tensor:
    """Every flat coordinate of `group`."""
    return torch.arange(sizes.evaluate(extent_of(group), symbols))


class Tile(Generic[_Kernel]):
    """Every value is a tensor with one dimension for each group of axes."""

    junk = 0x7F
    """The byte that a masked load gives. No result of a Program may depend on it."""

    def __init__(
        self,
        kernel: _Kernel,
        dims: Sequence[tuple[Axes, torch.Tensor]],
        symbols: Mapping[str, int],
    ) -> None:
        """`dims` has each group of axes, with the flat coordinates that the tile covers."""
        self.kernel, self.symbols = kernel, symbols
        self.groups = [group for group, _ in dims]
        self.lengths = [len(flat) for _, flat in dims]
        self.zero = torch.zeros([1] * len(dims), dtype=torch.int64)
        self.flat = [
            flat.view([len(flat) if other == dim else 1 for other in range(len(dims))])
            for dim, (_, flat) in enumerate(dims)
        ]
        self.coordinates: dict[Axis, Any] = {}
        for group, flat in zip(self.groups, self.flat, strict=True):
            for axis in reversed(group):
                extent = max(sizes.evaluate(axis.extent, symbols), 1)
                flat, self.coordinates[axis] = flat // extent, flat % extent

    def size(self, size: Size) -> torch.Tensor:
        names = {axis.name: at for axis, at in self.coordinates.items()}
        return self.zero + sizes.evaluate(size, {**self.symbols, **names})

    def along(self, x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
        """`x` expanded to the tile's whole length in `dims`."""
        return x.expand([length if dim in dims else -1 for dim, length in enumerate(self.lengths)])

    def computed(self, op: MemoryOp, positions: Sequence[torch.Tensor]) -> dict[Axis, torch.Tensor]:
        """The coordinates of the computed axes of `op`."""
        return {op.indirect.axis: positions[0].long()} if op.indirect else {}

    def inside(self, op: MemoryOp, positions: Sequence[torch.Tensor]) -> torch.Tensor:
        """True where `op` happens."""
        inside = self.zero == 0
        for bound in (*map(self.size, op.access.mask), *positions):
            inside = inside & (bound >= 0)
        return inside

    def offsets(
        self, op: MemoryOp, memory: Memory, positions: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """The offsets in elements, with -1 where `op` does not happen."""
        offsets, at = self.zero, {**self.coordinates, **self.computed(op, positions)}
        for axis, stride in memory.strides.items():
            offsets = offsets + at[axis] * stride
        return torch.where(self.inside(op, positions), offsets, -1)

    def load(self, load: Load, memory: Memory, positions: Sequence[torch.Tensor]) -> torch.Tensor:
        dtype = held_as(load.dtype)
        if load.by_value:
            return torch.full(self.zero.shape, memory.address, dtype=torch.float64).to(dtype)
        offsets = self.offsets(load, memory, positions)
        values = torch.zeros(offsets.shape, dtype=TO_TORCH[RAW[load.dtype.size]])
        values.view(torch.uint8).fill_(self.junk)
        if (inside := offsets >= 0).any():
            values[inside] = memory.elements(load, offsets)[offsets[inside]]
        if isinstance(load, ReducingLoad):
            return reduced(
                load.kind, load.dtype, values.view(dtype), [self.groups.index(load.over)]
            )
        return values.view(dtype)

    def value(self, node: Value, operands: list[torch.Tensor]) -> torch.Tensor:
        match node:
            case Const():
                constant = torch.tensor(node.value, dtype=TO_TORCH[node.dtype], device="cpu")
                return constant.view(self.zero.shape)
            case Index():
                return self.size(node.value)
            case Reduce():
                dims = [dim for dim, group in enumerate(self.groups) if set(node.over) & set(group)]
                return reduced(node.kind, node.dtype, self.along(operands[0], dims), dims)
            case Pair():
                dim = self.groups.index((node.axis,))
                return torch.cat(torch.broadcast_tensors(*operands), dim)
            case Unpair():
                dim = self.groups.index((node.axis,))
                return self.along(operands[0], [dim]).narrow(dim, node.part, 1)
        assert isinstance(node, Pointwise)
        return pointwise(node, operands)

    def run(self, memory: Mapping[MemoryOp, Memory]) -> None:
        """Everything is loaded before anything is stored."""
        values: dict[Value, torch.Tensor] = {}
        for node in self.kernel.body:
            if isinstance(node, Store):
                continue
            operands = [values[operand] for operand in node.operands]
            if isinstance(node, Load):
                values[node] = self.load(node, memory[node], operands)
            else:
                values[node] = self.value(node, operands)
        for store in self.kernel.stores:
            offsets = self.offsets(store, memory[store], [values[x] for x in store.positions])
            value, offsets = torch.broadcast_tensors(raw(values[store.value]), offsets)
            if (inside := offsets >= 0).any():
                memory[store].elements(store, offsets)[offsets[inside]] = value[inside]
