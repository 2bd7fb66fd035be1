"""Column reductions: each thread adds up its columns over all the rows that its CTA takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import Value, Variable, select
from fusewright.backends.cute.row.device.columns import Chunk, Column, Function
from fusewright.backends.cute.row.device.streams import Stream, Writer
from fusewright.backends.cute.row.device.tile import Tile
from fusewright.ir.dtypes import DType


@dataclass
class Totals:
    """The step that starts a column reduction, and its result."""

    kind: str
    dtype: DType
    by_column: bool
    """False if there is one total for all columns."""

    def chunks(self, launch: Tile) -> list[Chunk]:
        return launch.kept if self.by_column else [launch.here]

    def run(self, rows: Sequence[Totals], launch: Tile) -> list[Totals]:
        nothing = ops.identity(self.kind, self.dtype)
        columns = (at for chunk in self.chunks(launch) for at in chunk.columns(0))
        self.registers = {_place(at): Variable(nothing) for at in columns}
        return [self]


def _place(at: Column) -> tuple[int | None, int]:
    return at.chunk.turn, at.offset


@dataclass(frozen=True)
class Adder:
    """It stands where a `Writer` would, and adds one row's terms to the totals."""

    totals: Totals
    term: Function

    @staticmethod
    def prepare(
        rows: Sequence[Adder], chunk: Chunk, allowed: Sequence[Value]
    ) -> Iterable[Callable[[], None]]:
        kind, dtype, registers = (totals := rows[0].totals).kind, totals.dtype, totals.registers
        for number, (row, wanted) in enumerate(zip(rows, allowed, strict=True)):
            for at in chunk.columns(number):
                term = select(wanted, row.term(at), ops.identity(kind, dtype))
                total = registers[_place(at)]
                total.set(ops.combine(kind, total.get(), term))
        return ()


@dataclass(frozen=True)
class StorePartials:
    """The step that combines the totals of a CTA's row groups, and stores them."""

    totals: Totals
    streams: Sequence[Stream]

    def run(self, rows: Sequence[StorePartials], launch: Tile) -> None:
        totals, group = self.totals, launch.group
        own = [register.get() for register in totals.registers.values()]
        combined = group.reduce_over_rows(totals.kind, totals.dtype, own)
        values = dict(zip(totals.registers, combined, strict=True))
        wanted = (group.row == 0) & (group.cta < launch.work.partials)
        if not totals.by_column:
            wanted &= (group.member == 0) & (group.part == 0)
        for stream in self.streams:
            writer = Writer(stream, 1, lambda at: values[_place(at)])
            for chunk in totals.chunks(launch):
                for store in Writer.prepare([writer], chunk, [wanted]):
                    store()
