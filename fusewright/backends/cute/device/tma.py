"""Boxes of a packed matrix, moved between global and swizzled shared memory by the copy engine."""

from __future__ import annotations

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from fusewright.backends.cute.device.control import Value, at_least_one
from fusewright.backends.cute.device.memory import Group, Memory
from fusewright.ir.dtypes import BF16, E4M3, E5M2, F16, I8, DType
from fusewright.ir.program import ALIGNMENT

WIDEST_SWIZZLE = 128
"""Bytes."""


def element_type(dtype: DType) -> Any:
    raw = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Int32, 8: cutlass.Int64}
    multiplied = {
        BF16: cutlass.BFloat16,
        F16: cutlass.Float16,
        E4M3: cutlass.Float8E4M3FN,
        E5M2: cutlass.Float8E5M2,
        I8: cutlass.Int8,
    }
    return multiplied.get(dtype, raw[dtype.size])


def swizzled(line: Value, within: Value, width: int) -> Value:
    """Where a byte is among lines of `width`: 16-byte chunks are XORed with their 128's number."""
    start = line * width
    return start + (within ^ ((start >> 3) & (width - 16)))


def swizzled_layout(dtype: DType, shape: tuple[int, int], major: int, grain: int) -> Any:
    """A box with mode `major` dense. Every `grain` elements along mode 0 are contiguous bytes."""
    width = math.gcd(WIDEST_SWIZZLE, (shape[1] if major else grain) * dtype.size)
    kind = getattr(warpgroup.SmemLayoutAtomKind, f"{'K' if major else 'MN'}_SW{width}")
    return cute.tile_to_shape(
        warpgroup.make_smem_layout_atom(kind, element_type(dtype)), shape, (1, 0)
    )


def shared_tensor(address: Value, dtype: DType, layout: Any, outer: Any = None) -> cute.Tensor:
    pointer = cute.make_ptr(
        element_type(dtype), address, cutlass.AddressSpace.smem, assumed_align=512
    )
    return cute.make_tensor(
        cute.recast_ptr(pointer, layout.inner), layout.outer if outer is None else outer
    )


class Boxes:
    """The copy engine fills what lies outside the matrix with zeros, and drops it when storing."""

    def __init__(
        self,
        memory: Memory,
        modes: tuple[Group, Group],
        batch: Group,
        *,
        major: int,
        shape: tuple[int, int],
        sharers: int = 1,
        writes: bool = False,
    ) -> None:
        """`sharers` blocks each fetch a share of every box, and all receive the whole."""
        self.memory, self.major, self.shape = memory, major, shape
        self.sharers, self.writes = sharers, writes
        self.batched = memory.moves_along(batch)
        self.groups = (*modes, batch) if self.batched else modes
        self.length = math.prod(shape) * memory.dtype.size
        self.descriptor: Any = None

    def layout(self) -> Any:
        return swizzled_layout(self.memory.dtype, self.shape, self.major, self.shape[0])

    def encode(self) -> Any:
        """On the host: the descriptor, which the kernel gets as a parameter."""
        memory, unit = self.memory, ALIGNMENT // self.memory.dtype.size
        pitches = [
            1
            if mode == self.major
            else cute.assume(Int64(memory.pitch(group) if group.extents else unit), unit)
            for mode, group in enumerate(self.groups)
        ]
        extents = tuple(Int32(at_least_one(group.size)) for group in self.groups)
        pointer = cute.make_ptr(
            element_type(memory.dtype),
            memory.address,
            cutlass.AddressSpace.gmem,
            assumed_align=ALIGNMENT,
        )
        matrix = cute.make_tensor(pointer, cute.make_layout(extents, stride=tuple(pitches)))
        if self.writes:
            op = cpasync.CopyBulkTensorTileS2GOp()
        elif self.sharers > 1:
            op = cpasync.CopyBulkTensorTileG2SMulticastOp()
        else:
            op = cpasync.CopyBulkTensorTileG2SOp()
        return cpasync.make_tiled_tma_atom(op, matrix, self.layout(), self.shape, self.sharers)

    def warm(self) -> None:
        cpasync.prefetch_descriptor(self.descriptor.atom)

    def _ends(self, address: Value, box: tuple[Value, Value], batch: Value, share: Value) -> Any:
        """`box` is the coordinates of its first element."""
        start = (*box, batch) if self.batched else box
        moved = cute.domain_offset(start, self.descriptor.tma_tensor)
        tile = cute.local_tile(moved, self.shape, (0,) * len(start))
        staged = shared_tensor(address, self.memory.dtype, self.layout())
        ends = (cute.group_modes(tensor, 0, 2) for tensor in (staged, tile))
        return cpasync.tma_partition(
            self.descriptor.atom, share, cute.make_layout(self.sharers), *ends
        )

    def load(
        self,
        address: Value,
        box: tuple[Value, Value],
        batch: Value,
        barrier: cute.Pointer,
        share: Value = 0,
    ) -> None:
        """A whole warp calls this, and one of its lanes makes the request."""
        staged, tile = self._ends(address, box, batch, share if self.sharers > 1 else 0)
        everyone = (
            {"mcast_mask": cutlass.Int16((1 << self.sharers) - 1)} if self.sharers > 1 else {}
        )
        cute.copy(self.descriptor.atom, tile, staged, tma_bar_ptr=barrier, **everyone)

    def prefetch(self, address: Value, box: tuple[Value, Value], batch: Value) -> None:
        cute.prefetch(self.descriptor.atom, self._ends(address, box, batch, 0)[1])

    def store(self, address: Value, box: tuple[Value, Value], batch: Value) -> None:
        cute.copy(self.descriptor.atom, *self._ends(address, box, batch, 0))
