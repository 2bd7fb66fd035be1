"""What an epilogue's generated body computes with: the elements that a thread has of a subtile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from cutlass import Int64

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import WARP, Value, udivmod
from fusewright.backends.cute.device.memory import load_run, store_run
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.warp import Warp
from fusewright.ir.dtypes import DType

Function: TypeAlias = Callable[["Element"], Value]


class Source(Protocol):
    """A load of the epilogue."""

    def get(self, subtile: Subtile) -> Values: ...

    def gather(self, subtile: Subtile, positions: Values) -> Values: ...


class Elements:
    """A thread's elements of one subtile, with what has been loaded and computed for them."""

    def __init__(
        self, warp: Warp, subtile: Subtile, accumulators: Callable[[Subtile, int], Values]
    ) -> None:
        self.warp, self.subtile = warp, subtile
        self.sums = [accumulators(subtile, part) for part in range(warp.gemm.parts)]
        self.loaded: dict[Source, Values] = {}
        self.blocks: dict[object, Value] = {}
        memos: list[dict[object, Any]] = [{} for _ in range(warp.fragment.rows_per_thread)]
        self.rows = [
            [Element(self, row, column, memo) for column in range(len(subtile.columns))]
            for row, memo in enumerate(memos)
        ]

    def each(self, function: Function, step: int) -> Values:
        return [list(map(function, row[::step])) for row in self.rows]

    def across_warps(self, count: int, kind: str, dtype: DType, value: Value) -> Value:
        """Reduce each lane's value over `count` warps, which hold neighbouring strips."""
        warp, lanes = self.warp, self.warp.fragment.lanes_per_row
        pitch, first = lanes * dtype.size, udivmod(warp.number, count)[0] * count
        slots = warp.scratch + udivmod(warp.lane, lanes)[1] * dtype.size
        warp.synchronise()
        store_run("shared", slots + warp.number * pitch, dtype, [value], warp.lane < lanes)
        warp.synchronise()
        return ops.reduce(
            kind, (load_run("shared", slots + (first + n) * pitch, dtype)[0] for n in range(count))
        )


class Element:
    def __init__(self, among: Elements, row: int, column: int, memo: dict[object, Any]) -> None:
        self.among, self.row, self.column, self.memo = among, row, column, memo
        self.offset: int = among.warp.fragment.col(0, column)
        """The element's column within the subtile, in the first lane."""

    def __getitem__(self, axis: str) -> Value:
        """The position along an axis, even past the matrix's end."""
        warp, subtile = self.among.warp, self.among.subtile
        gemm = warp.gemm
        if known := warp.known_axes().get(axis):
            return Int64(self.offset // known[0] % known[1])
        if axis in gemm.n.extents:
            col = warp.first_col + warp.fragment.col(warp.lane, subtile.columns[self.column])
            return Int64(gemm.n.point(col)[axis])
        if axis in gemm.m.extents:
            return Int64(gemm.m.point(warp.row(subtile.strip, self.row))[axis])
        return Int64(gemm.batch.point(warp.tile.batch)[axis])

    def sum(self, part: int) -> Value:
        return self.among.sums[part][self.row][self.column]

    def load(self, source: Source, position: Function | None = None) -> Value:
        among = self.among
        if source not in among.loaded and position:
            among.loaded[source] = source.gather(among.subtile, among.each(position, 1))
        elif source not in among.loaded:
            among.loaded[source] = source.get(among.subtile)
        return among.loaded[source][self.row][self.column]

    def part(self, part: int, step: int) -> Element:
        """The element that is `part` of this one's pair, whose parts are `step` columns apart."""
        offset = self.offset + (part - self.offset // step % 2) * step
        return next(at for at in self.among.rows[self.row] if at.offset == offset)

    def packed(self, op: str, *terms: Function) -> Value:
        """`op` of the terms, by one instruction for this element and its neighbour in the run."""
        first, own = divmod(self.column, 2)
        if (key := (op, terms, first)) not in self.memo:
            both = self.among.rows[self.row][2 * first : 2 * first + 2]
            self.memo[key] = ops.packed(op, *([term(at) for at in both] for term in terms))
        return self.memo[key][own]

    def reduce_block(
        self, shape: tuple[int, int], kind: str, dtype: DType, term: Function
    ) -> Value:
        """Reduce this element's block: within the thread, then across lanes, then across warps."""
        among, fragment, (height, width) = self.among, self.among.warp.fragment, shape
        lanes, rows_apart = fragment.lanes_per_row, WARP // fragment.lanes_per_row
        block = self.row * rows_apart // height, self.offset // width
        if (key := (term, kind, shape, block)) not in among.blocks:
            own = (
                at
                for row in among.rows
                for at in row
                if (at.row * rows_apart // height, at.offset // width) == block
            )
            value = ops.reduce(kind, map(term, own))
            value = ops.reduce_lanes(kind, value, 1, min(width // fragment.run, lanes))
            value = ops.reduce_lanes(kind, value, lanes, min(lanes * height, WARP))
            if height > fragment.height:
                value = among.across_warps(height // fragment.height, kind, dtype, value)
            among.blocks[key] = value
        return among.blocks[key]
