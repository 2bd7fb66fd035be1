"""How the CuTe DSL spells a kernel's scalar values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Self

from fusewright.backends import body
from fusewright.ir.dtypes import BF16, BOOL, E4M3, F16, F32, I32, I64
from fusewright.ir.kernels import Const, Pointwise, Unpair, Value
from fusewright.ir.target import Target

_REGISTERS = {BOOL: "Boolean", I32: "Int32", I64: "Int64", F32: "Float32"}

_ROUNDED_BY_STORES = (BF16, F16, E4M3)
"""One instruction rounds and packs two of these, so a cast that is only stored costs nothing."""


def type_name(node: Value) -> str:
    return f"dtypes.{node.dtype.name.upper()}"


def _with_constant(node: Value, op: str, otherwise: float) -> tuple[float, Value]:
    """The constant and the other operand, if `node` is such an `op`."""
    for constant, other in itertools.permutations(node.operands if node.op == op else (), 2):
        if isinstance(constant, Const):
            return constant.value, other
    return otherwise, node


class Scope(body.Scope):
    expressions = body.op_table("ops.")

    def __init__(
        self,
        leaf: Callable[[Value, Self], str | None],
        target: Target,
        numbers: Iterator[int] | None = None,
    ) -> None:
        super().__init__(lambda node, scope: leaf(node, scope) or self._offset_erf(node), numbers)
        self.target = target

    def _offset_erf(self, node: Value) -> str | None:
        """In `c + s * erf(x)`, as in a GELU, the sum rounds away the digits of a small erf."""
        offset, term = _with_constant(node, "add", 0.0)
        scale, erf = _with_constant(term, "mul", 1.0)
        if erf.op != "erf" or not 0 < abs(scale) <= abs(offset) < math.inf:
            return None
        return f"{offset} + {scale} * ops.erf_fixed_point({self.value(*erf.operands)})"

    def constant(self, node: Const) -> str:
        return f"{_REGISTERS[node.dtype]}({body.python_literal(node.value)})"

    def cast(self, node: Pointwise, operand: str) -> str:
        return f"ops.cast({operand}, {type_name(node)})"

    def bitcast(self, node: Pointwise, operand: str) -> str:
        return f"ops.bitcast({operand}, {type_name(node.operand)}, {type_name(node)})"

    def expression(self, node: Value, operands: list[str]) -> str:
        if node.op == "pack_e2m1" and self.target.converts_fp4:
            return f"ops.pack_e2m1_in_hardware({', '.join(operands)})"
        if isinstance(node, Unpair):
            return f"{operands[0]}[{node.part}]"
        return super().expression(node, operands)


def before_store(node: Value) -> Value:
    """The value that a store of `node` needs, without a rounding that the store does itself."""
    rounds = node.op == "cast" and node.dtype in _ROUNDED_BY_STORES
    return node.operands[0] if rounds and node.operands[0].dtype.wide == F32 else node
