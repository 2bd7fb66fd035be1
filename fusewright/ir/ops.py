"""The elementwise and reducing primitives."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir.dtypes import BOOL, E2M1X2, F32, I32, I64, DType


@dataclass(frozen=True)
class Elementwise:
    """Operands share one of `types`, which is also the result's unless the op names a `result`."""

    arity: int
    types: tuple[DType, ...]
    result: DType | None = None
    first_version: int = 1
    """The oldest version of the Graph text that has the op."""


_FLOAT, _INTEGER, _NUMBER, _BITS = (F32,), (I32, I64), (F32, I32, I64), (BOOL, I32, I64)

ELEMENTWISE = {
    **dict.fromkeys(
        ("exp", "exp2", "log", "sqrt", "rsqrt", "rcp", "tanh", "erf"), Elementwise(1, _FLOAT)
    ),
    **dict.fromkeys(("neg", "abs"), Elementwise(1, _NUMBER)),
    **dict.fromkeys(("add", "sub", "mul", "max", "min"), Elementwise(2, _NUMBER)),
    "div": Elementwise(2, _FLOAT),
    **dict.fromkeys(("floordiv", "mod", "shl", "shr"), Elementwise(2, _INTEGER)),
    "invert": Elementwise(1, _BITS),
    **dict.fromkeys(("bitand", "bitor", "bitxor"), Elementwise(2, _BITS)),
    **dict.fromkeys(("eq", "ne", "lt", "le"), Elementwise(2, _NUMBER, BOOL)),
    "pack_e2m1": Elementwise(2, _FLOAT, E2M1X2),
    **dict.fromkeys(
        ("sin", "cos", "log1p", "expm1", "floor", "ceil", "roundeven"),
        Elementwise(1, _FLOAT, first_version=3),
    ),
    "pow": Elementwise(2, _FLOAT, first_version=3),
}

OPTIONAL = frozenset(name for name, op in ELEMENTWISE.items() if op.first_version > 1)
"""The ops that a backend is given only if its `optional_ops` names them. It must have the rest."""

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "bitand", "bitor", "bitxor", "eq", "ne"})

POINTWISE = frozenset({*ELEMENTWISE, "cast", "bitcast", "select"})
"""Ops whose result at an index depends only on their broadcast operands at that index."""

VIEWS = frozenset({"reshape", "permute", "slice", "broadcast", "strided"})
"""Ops that only change which element of their one operand an index means."""

REDUCTIONS = {"sum": "add", "max": "max", "min": "min"}
"""Each kind of reduction, and the elementwise op that combines two of its terms."""


def identity(kind: str, dtype: DType) -> int | float:
    """The result of reducing nothing."""
    if kind == "sum":
        return 0.0 if dtype.kind == "float" else 0
    return dtype.extremes[0 if kind == "max" else 1]
