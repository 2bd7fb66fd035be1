"""Where PyTorch's arithmetic depends on types: promotion, booleans and rounding."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence

from fusewright.frontend import build
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import BOOL, FP8, I8, I16, U8, DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node

_KINDS = ("bool", "int", "float", "bits")
_LOGICAL = {"add": "bitor", "max": "bitor", "mul": "bitand", "min": "bitand"}


class Precedence(enum.IntEnum):
    """Among operands of one kind of type, those of the highest precedence decide the result's."""

    NUMBER = 0
    SCALAR_TENSOR = 1
    TENSOR = 2


def eager_dtype(operands: Sequence[tuple[Precedence, DType]], ours: DType) -> DType:
    """The type that PyTorch gives a result which we compute in `ours`."""
    alike = [(precedence, dtype) for precedence, dtype in operands if dtype.kind == ours.kind]
    highest = max((precedence for precedence, _ in alike), default=None)
    types = {dtype for precedence, dtype in alike if precedence == highest}
    if len(types) == 1:
        return types.pop()
    if not types or ours.kind != "int":
        return ours
    return I16 if types == {U8, I8} else max(types, key=lambda dtype: dtype.size)


def fits(result: DType, place: DType) -> bool:
    """Whether PyTorch lets an operator such as `+=` write a `result` to a tensor of `place`."""
    return place not in FP8 and _KINDS.index(result.kind) <= _KINDS.index(place.kind)


def on_tensors(solver: Solver, op: str, operands: Sequence[Node]) -> Node:
    """An elementwise op. Tensors of booleans stay so, where Python's booleans become integers."""
    if all(x.dtype == BOOL for x in operands):
        if op == "abs":
            return operands[0]
        op = _LOGICAL.get(op, op)
    return build.elementwise(solver, op, operands)


def compute(solver: Solver, op: str, *operands: Node | float) -> Node:
    """An elementwise op or a select, on nodes and Python numbers."""
    solver.count()
    nodes = [x if isinstance(x, Node) else build.constant(x) for x in operands]
    return build.select(solver, *nodes) if op == "select" else build.elementwise(solver, op, nodes)


def rounded(solver: Solver, op: str, x: Node, decimals: int = 0) -> Node:
    """`x` after "floor", "ceil" or "roundeven". An integer is its own result."""
    if not isinstance(decimals, int):
        raise FusewrightError(f"`decimals` is {decimals!r}. Give an integer.")
    if x.dtype.kind in ("bool", "int"):
        if decimals:
            raise FusewrightError("`decimals` is only for floats. Call `.float()` first.")
        return x
    if not decimals:
        return compute(solver, op, x)
    # These are PyTorch's steps, so a value near a tie goes the same way as it does there.
    scale = 10.0 ** min(abs(int(decimals)), sys.float_info.max_10_exp)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    return compute(solver, back, compute(solver, op, compute(solver, there, x, scale)), scale)
