"""The ops that move elements without being views: joining, padding, gathers and scatters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.definitions.base import Op, defines
from fusewright.ir.definitions.views import check_strides
from fusewright.ir.dtypes import I32, I64
from fusewright.ir.graph import Node
from fusewright.ir.invalid import require
from fusewright.ir.sizes import Poly


@defines("concat")
class Concat(Op):
    """The operands, joined along `axis`."""

    keeps_type = True

    def check(self, node: Node, *parts: Node, axis: Any) -> None:
        require(bool(parts) and axis in range(len(node.shape)), "needs operands and an axis", node)
        others = {(p.shape[:axis], p.shape[axis + 1 :], len(p.shape)) for p in (node, *parts)}
        require(len(others) == 1, "the other axes must match", node)
        length = sizes.total(part.shape[axis] for part in parts)
        require(node.shape[axis] == length, f"the joined axis must be {length}", node)

    def fold(self, node: Node) -> Node | None:
        parts = tuple(part for part in node.operands if part.shape[node.attrs["axis"]] != 0)
        if len(parts) <= 1:
            return (parts or node.operands)[0]
        return replace(node, operands=parts) if parts != node.operands else None


@defines("pad")
class Pad(Op):
    """The operand, with zeros after the end of each axis."""

    keeps_type = True

    def check(self, node: Node, x: Node) -> None:
        wide = x.dtype == x.dtype.wide and x.dtype.kind != "bits"
        valid = wide and len(node.shape) == len(x.shape)
        require(valid, "keeps the rank, and takes a type to compute in", node)
        for new, old in zip(node.shape, x.shape, strict=True):
            require(not sizes.at_most(new + 1, old), "cannot shorten an axis", node)

    def fold(self, node: Node) -> Node | None:
        return node.operand if node.operand.shape == node.shape else None


def _check_rows(node: Node, table: Node, index: Node, rows: Node) -> None:
    require(index.dtype in (I32, I64) and bool(table.shape), "indexes rows by i32 or i64", node)
    shaped = rows.dtype == table.dtype and rows.shape == (*index.shape, *table.shape[1:])
    require(shaped, "needs one row for each index", node)


@defines("gather")
class Gather(Op):
    """table[index], where each index is in range.

    The first `batch` axes of both are shared: with one, result[b] is table[b][index[b]].
    """

    def check(self, node: Node, table: Node, index: Node, *, batch: Any = 0) -> None:
        valid = type(batch) is int and 0 <= batch <= len(index.shape)
        shared = valid and table.shape[:batch] == index.shape[:batch]
        require(shared, "`batch` must count leading axes that both operands have", node)
        _check_rows(node, replace(table, shape=table.shape[batch:]), index, node)

    def first_version(self, node: Node) -> int:
        return 3 if "batch" in node.attrs else 1


@defines("scatter")
class Scatter(Op):
    """Operands are (index, rows) pairs. Each index is in range, or negative to skip its row.

    Rows that no index names are undefined. Where this is a write's value, they are left alone.
    """

    def check(self, node: Node, *operands: Node) -> None:
        require(bool(operands) and len(operands) % 2 == 0, "takes pairs of index and rows", node)
        for index, rows in zip(operands[::2], operands[1::2], strict=True):
            _check_rows(node, node, index, rows)


@defines("as_strided")
class AsStrided(Op):
    """Elements of an input's memory, as in PyTorch. It can only be the destination of a scatter."""

    def check(self, node: Node, x: Node, *, offset: Any, strides: Any) -> None:
        require(x.op == "input" and "strides" in x.attrs, "takes an input that has `strides`", node)
        require(isinstance(offset, int | Poly) and node.dtype == x.dtype, "needs an offset", node)
        check_strides(node, strides)
        for step in (offset, *strides):
            whole = sizes.unravel(step, x.attrs["strides"]) is not None
            require(whole, "must step by multiples of the input's strides", node)

    def first_version(self, node: Node) -> int:
        return 2
