"""What an emitted module tells the GEMM skeleton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.device.memory import Group, Memory
from fusewright.ir.program import PAIR, GemmSchedule

if TYPE_CHECKING:
    from fusewright.backends.cute.device.epilogue import Input, Output


@dataclass(frozen=True)
class Operand:
    memory: Memory
    major: Literal["k", "mn"]


@dataclass
class Gemm:
    schedule: GemmSchedule
    shared_bytes: int
    batch: Group
    rows: Group
    cols: Group
    depth: Group
    a: Operand
    b: Sequence[Operand]
    """One for each part of the tile, or a single one that holds two parts in paired columns."""
    body: Callable[..., Sequence[Value]]
    """From an accumulator of each part and a value of each input to a value for each output."""
    inputs: Sequence[Input]
    outputs: Sequence[Output]

    def __post_init__(self) -> None:
        groups = self.batch, self.rows, self.cols, self.depth
        self.batch, self.rows, self.cols, self.depth = (group.narrowed() for group in groups)
        self.paired = PAIR.name in self.b[0].memory.strides
        self.parts = 2 if self.paired else len(self.b)
        self.tile_cols = self.schedule.tile[1] // self.parts

    def cols_of(self, memory: Memory) -> Group:
        """The columns as `memory` has them: twice as many if it holds pairs."""
        pair = {PAIR.name: PAIR.extent} if PAIR.name in memory.strides else {}
        return Group(**self.cols.extents, **pair)
