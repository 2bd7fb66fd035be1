"""A matmul's A as an fp32 value that was rounded, and whose rows were perhaps rearranged."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size


def _k_axis(node: Node) -> int:
    """The last axis, but for those of size 1 that `einsum` appends."""
    return max((axis for axis, size in enumerate(node.shape) if size != 1), default=-1)


def _with_k(node: Node, size: Size) -> Shape:
    return tuple(size if axis == _k_axis(node) else own for axis, own in enumerate(node.shape))


def _keeps_rows_whole(node: Node) -> bool:
    if node.op not in ("permute", "reshape"):
        return False
    after, before = _k_axis(node), _k_axis(node.operand)
    if node.op == "permute":
        return bool(node.attrs["order"][after] == before)
    return node.shape[after] == node.operand.shape[before]


class RoundedRows(NamedTuple):
    source: Node
    steps: list[Node]
    """From `source` to A: one cast, and views such as `flatten` and `einsum` make."""

    def of(self, x: Node) -> Node:
        """A, with `x` in place of the source."""
        for step in self.steps:
            x = replace(step, operands=(x,))
        return x

    @property
    def _views(self) -> list[Node]:
        return [step for step in self.steps if step.op != "cast"]

    def rearranged(self, build: Builder, x: Node) -> Node:
        """A value for each row or each element of the source, in the order of A's rows."""
        length = x.shape[-1] if x.shape else 1
        for view in self._views:
            whole = build.broadcast(x, _with_k(view.operand, length))
            x = folded(replace(view, operands=(whole,), dtype=x.dtype, shape=_with_k(view, length)))
        return x

    def restored(self, build: Builder, x: Node) -> Node:
        """A value for each row of A, with a last axis of 1, in the order of the source's rows."""
        for view in reversed(self._views):
            if view.op == "permute":
                x = build.permute(x, tuple(map(view.attrs["order"].index, range(len(x.shape)))))
            else:
                x = build.reshape(x, _with_k(view.operand, 1))
        return x


def rounded_rows(a: Node) -> RoundedRows | None:
    if a.shape[-1] == 1:
        return None
    steps, source = [], a
    while _keeps_rows_whole(source) or (source.op == "cast" and source.dtype in (BF16, F16)):
        steps.append(source)
        source = source.operand
    is_rounded_once = source.dtype == F32 and sum(step.op == "cast" for step in steps) == 1
    ends_in_k = source.shape[-1] == a.shape[-1]
    return RoundedRows(source, steps[::-1]) if is_rounded_once and ends_in_k else None
