"""A kernel's scalar values as lines of Python."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, BOOL, E4M3, F16, F32, I32, I64
from fusewright.ir.graph import Node, postorder
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

_EXPRESSIONS = {
    "exp": "ops.exp({})",
    "exp2": "ops.exp2({})",
    "log": "ops.log({})",
    "sqrt": "ops.sqrt({})",
    "rsqrt": "ops.rsqrt({})",
    "rcp": "ops.rcp({})",
    "tanh": "ops.tanh({})",
    "erf": "ops.erf({})",
    "neg": "-{}",
    "abs": "ops.absolute({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "max": "ops.maximum({}, {})",
    "min": "ops.minimum({}, {})",
    "div": "ops.div({}, {})",
    "floordiv": "ops.floordiv({}, {})",
    "mod": "ops.mod({}, {})",
    "shl": "ops.shl({}, {})",
    "shr": "ops.shr({}, {})",
    "invert": "ops.invert({})",
    "bitand": "{} & {}",
    "bitor": "{} | {}",
    "bitxor": "{} ^ {}",
    "eq": "{} == {}",
    "ne": "ops.differ({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "pack_e2m1": "ops.pack_e2m1({}, {})",
    "select": "ops.select({}, {}, {})",
}

_REGISTERS = {BOOL: "Boolean", I32: "Int32", I64: "Int64", F32: "Float32"}

_ROUNDED_BY_STORES = (BF16, F16, E4M3)
"""One instruction rounds and packs two of these, so a cast that is only stored costs nothing."""


def type_name(node: Node) -> str:
    return f"dtypes.{node.dtype.name.upper()}"


def size_text(size: Size, names: Mapping[str, str] | None = None) -> str:
    """As arithmetic on registers, with some symbols spelled as `names` says."""
    spelled = {old: sizes.symbol(new) for old, new in (names or {}).items()}
    return str(sizes.substitute(size, spelled)).replace("*", " * ")


class Scope:
    """The lines of one generated function. `leaf` spells the values that come from outside."""

    def __init__(
        self,
        leaf: Callable[[Node, Scope], str | None],
        target: Target,
        numbers: Iterator[int] | None = None,
    ) -> None:
        self.leaf, self.target, self.numbers = leaf, target, numbers or itertools.count()
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self.numbers)}"

    def _expression(self, node: Node) -> str:
        operands = [self.names[operand] for operand in node.operands]
        if node.op == "cast":
            widens = node.dtype == node.operand.dtype.wide
            return operands[0] if widens else f"ops.cast({operands[0]}, {type_name(node)})"
        if node.op == "bitcast":
            return f"ops.bitcast({operands[0]}, {type_name(node.operand)}, {type_name(node)})"
        if node.op == "pack_e2m1" and self.target.converts_fp4:
            return f"ops.pack_e2m1_in_hardware({', '.join(operands)})"
        if node.op == "unpair":
            return f"{operands[0]}[{node.attrs['part']}]"
        return _EXPRESSIONS[node.op].format(*operands)

    def _name(self, node: Node, text: str) -> None:
        plain = text.isidentifier() or node.op == "const"
        self.names[node] = text if plain else self.fresh()
        if not plain:
            self.lines.append(f"{self.names[node]} = {text}")

    def value(self, root: Node) -> str:
        """A name for `root`, after whatever lines it takes to compute it."""

        def needs(node: Node) -> tuple[Node, ...]:
            if node not in self.names and (text := self.leaf(node, self)) is not None:
                self._name(node, text)
            return () if node in self.names else node.operands

        for node in postorder([root], needs):
            if node in self.names:
                continue
            if node.op == "const":
                value = node.attrs["value"]
                literal = repr(value) if math.isfinite(value) else f'float("{value}")'
                self.names[node] = f"{_REGISTERS[node.dtype]}({literal})"
            else:
                self._name(node, self._expression(node))
        return self.names[root]


def before_store(node: Node) -> Node:
    """What a store of `node` needs: not a rounding that it does itself."""
    rounds = node.op == "cast" and node.dtype in _ROUNDED_BY_STORES and node.operand.dtype == F32
    return node.operand if rounds else node
