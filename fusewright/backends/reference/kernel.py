"""One variant of a kernel, run tile by tile on CPU memory.

It takes the raw addresses and strides that a built kernel takes, and checks what its layouts
promise. So the passes and the launcher are both tested on a machine without a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fusewright.backends import released
from fusewright.backends.reference.attention import attention_tiles
from fusewright.backends.reference.gemm import gemm_tiles
from fusewright.backends.reference.row import row_tiles
from fusewright.backends.reference.tile import Memory, Tile
from fusewright.ir.kernels import AttentionKernel, GemmKernel, Kernel, MemoryOp, RowKernel, Variant

_TILES: dict[type[Kernel], Callable[..., Iterator[Tile[Any]]]] = {
    RowKernel: row_tiles,
    GemmKernel: gemm_tiles,
    AttentionKernel: attention_tiles,
}


class ReferenceKernel:
    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        self.kernel, self.variant = released.typed(kernel, variant)

    def __call__(self, *arguments: Any) -> None:
        pointers, symbols = self.kernel.signature.unpack(arguments)
        memory = {}
        for op, pointer, layout in zip(
            self.kernel.accesses, pointers, self.variant.layouts, strict=True
        ):
            memory[op] = Memory(pointer.address, pointer.strides)
            if layout:
                memory[op].check(layout, op.dtype.size)
        for tile in self.tiles(symbols, memory):
            tile.run(memory)

    def tiles(
        self, symbols: Mapping[str, int], memory: Mapping[MemoryOp, Memory]
    ) -> Iterator[Tile[Any]]:
        return _TILES[type(self.kernel)](self.kernel, self.variant.schedule, symbols, memory)
