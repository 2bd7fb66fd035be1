"""How the CuTe DSL spells a kernel's scalar values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Self

from fusewright.backends import body
from fusewright.ir.dtypes import BF16, BOOL, E4M3, F16, F32, I32, I64
from fusewright.ir.graph import Node
from fusewright.ir.target import Target

_REGISTERS = {BOOL: "Boolean", I32: "Int32", I64: "Int64", F32: "Float32"}

_ROUNDED_BY_STORES = (BF16, F16, E4M3)
"""One instruction rounds and packs two of these, so a cast that is only stored costs nothing."""


def type_name(node: Node) -> str:
    return f"dtypes.{node.dtype.name.upper()}"


class Scope(body.Scope):
    expressions = body.op_table("ops.")

    def __init__(
        self,
        leaf: Callable[[Node, Self], str | None],
        target: Target,
        numbers: Iterator[int] | None = None,
    ) -> None:
        super().__init__(leaf, numbers)
        self.target = target

    def constant(self, node: Node) -> str:
        return f"{_REGISTERS[node.dtype]}({body.python_literal(node.attrs['value'])})"

    def cast(self, node: Node, operand: str) -> str:
        return f"ops.cast({operand}, {type_name(node)})"

    def bitcast(self, node: Node, operand: str) -> str:
        return f"ops.bitcast({operand}, {type_name(node.operand)}, {type_name(node)})"

    def expression(self, node: Node, operands: list[str]) -> str:
        if node.op == "pack_e2m1" and self.target.converts_fp4:
            return f"ops.pack_e2m1_in_hardware({', '.join(operands)})"
        if node.op == "unpair":
            return f"{operands[0]}[{node.attrs['part']}]"
        return super().expression(node, operands)


def before_store(node: Node) -> Node:
    """What a store of `node` needs: not a rounding that it does itself."""
    rounds = node.op == "cast" and node.dtype in _ROUNDED_BY_STORES and node.operand.dtype == F32
    return node.operand if rounds else node
