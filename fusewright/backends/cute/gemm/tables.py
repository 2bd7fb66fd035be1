"""The values that a small part of a body can take, found by running it on every input."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8, DType
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import Const, Index, Load, Value

Table: TypeAlias = NDArray[Any]
Tables: TypeAlias = dict[Value, Table]

NUMPY_TYPES: dict[DType, Any] = {
    BOOL: np.bool_,
    U8: np.uint8,
    I8: np.int8,
    I16: np.int16,
    I32: np.int32,
    I64: np.int64,
    **dict.fromkeys((F16, BF16, F32), np.float32),
}
_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "mod")},
    **{name: getattr(operator, name) for name in ("sub", "mul", "neg", "eq", "ne", "lt", "le")},
    "floordiv": np.floor_divide,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "select": np.where,
}


def is_exact(table: Table, dtype: DType) -> bool:
    """Whether `dtype` holds every value of the table."""
    with np.errstate(all="ignore"):
        held = table.astype(np.float16 if dtype == F16 else NUMPY_TYPES[dtype])
    if dtype == BF16:
        held = (held.view(np.int32) & -0x10000).view(np.float32)
    return np.array_equal(held.astype(np.float64), table.astype(np.float64), equal_nan=True)


def _table(node: Value, operands: list[Table], axes: Mapping[str, int]) -> Any:
    if isinstance(node, Const):
        return node.value
    if isinstance(node, Index):
        return sizes.evaluate(node.value, axes) if node.mentions <= axes.keys() else None
    if node.op == "cast":
        return operands[0] if is_exact(operands[0], node.dtype) else None
    if node.op == "bitcast":
        same_size = node.dtype.size == operands[0].itemsize and node.dtype.size != 2
        return operands[0].view(NUMPY_TYPES[node.dtype]) if same_size else None
    with np.errstate(all="ignore"):
        return _OPS[node.op](*operands) if node.op in _OPS else None


def tabulated(root: Value, given: Tables, axes: Mapping[str, int]) -> Tables:
    """The tables of all that `root` needs, as far as they follow from those `given` and the `axes`.

    A constant's table has no dimension. A cast that would round has no table.
    """
    tables = dict(given)
    for node in postorder([root], lambda node: () if node in given else node.operands):
        known = all(operand in tables for operand in node.operands)
        if node not in given and known and node.dtype in NUMPY_TYPES:
            table = _table(node, [tables[operand] for operand in node.operands], axes)
            if table is not None:
                tables[node] = np.asarray(table).astype(NUMPY_TYPES[node.dtype])
    return tables


def bits_read(root: Value, tables: Tables) -> int:
    """A mask with each bit of the loads that can change `root`, and perhaps others."""

    @functools.cache
    def read(node: Value, wanted: int) -> int:
        if node in tables and tables[node].ndim == 0:
            return 0
        if isinstance(node, Load):
            return wanted
        first, *others = node.operands
        fixed = [None if tables[x].ndim else int(tables[x] > 0) for x in node.operands]
        if node.op == "select" and fixed[0] is not None:
            return read(others[1 - fixed[0]], wanted)
        if node.op == "bitand" and fixed[1] is not None:
            return read(first, wanted & int(tables[others[0]]))
        if node.op == "shr" and fixed[1] is not None and 0 <= tables[others[0]] < 64:
            return read(first, wanted << int(tables[others[0]]))
        if node.op == "cast" and node.dtype in (I32, I64) and first.dtype.kind == "int":
            return read(first, wanted)
        return functools.reduce(operator.or_, (read(x, -1) for x in node.operands))

    return read(root, -1)


def possible_values(root: Value) -> Table | None:
    """All that `root` can be, if it is a function of one 8-bit integer."""

    def is_byte(node: Value) -> bool:
        return node.dtype in (U8, I8)

    cone = postorder([root], lambda node: () if is_byte(node) else node.operands)
    every = {x: np.arange(256).astype(NUMPY_TYPES[x.dtype]) for x in filter(is_byte, cone)}
    return tabulated(root, every, {}).get(root) if len(every) <= 1 else None
