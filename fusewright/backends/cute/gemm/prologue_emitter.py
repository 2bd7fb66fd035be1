"""The functions of prologues, such as the position of a gathered row and a decoder of weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from fusewright.backends.cute.body import Scope, before_store, type_name
from fusewright.backends.cute.functions import definition, find_functions
from fusewright.backends.cute.gemm.prologues import Decoder
from fusewright.backends.cute.module import Module
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import GemmKernel, Index, Load, Value


class Functions:
    """A body that is the same all along K, as functions of a `Place`."""

    def __init__(self, module: Module[Any]) -> None:
        self.module = module
        self.lines: list[str] = []
        self.defined: dict[Value, str] = {}
        self.sources: dict[Value, str] = {}

    def in_each_part(self, node: Value) -> Sequence[Value]:
        return (node,)

    def level(self, node: Value) -> int:
        return 1

    def needs(self, node: Value) -> tuple[Value, ...]:
        return node.operands

    def callees(self, node: Value) -> Sequence[Value]:
        return node.operands if isinstance(node, Load) else ()

    def _of_part(self, node: Value, spell: Callable[[Value], str]) -> str:
        each = list(map(spell, self.in_each_part(node)))
        return each[0] if len(set(each)) == 1 else f"at.of_part({', '.join(each)})"

    def source(self, load: Load) -> str:
        if load not in self.sources:
            memories = ", ".join(self.module.memory(cast(Load, x)) for x in self.in_each_part(load))
            given = [f"[{memories}]", str(self.level(load)), *map(self.defined.get, load.positions)]
            self.sources[load] = f"source{next(self.module.numbers)}"
            self.lines += [f"{self.sources[load]} = Source({', '.join(map(str, given))})", ""]
        return self.sources[load]

    def leaf(self, node: Value, scope: Scope) -> str | None:
        module = self.module
        if node in self.defined:
            return f"{self.defined[node]}(at)"
        if isinstance(node, Index):
            return self._of_part(node, lambda x: f"Int64({module.size(cast(Index, x).value)})")
        if isinstance(node, Load) and node.by_value:
            return self._of_part(node, lambda x: module.names[cast(Load, x)])
        return f"at.load({self.source(node)})" if isinstance(node, Load) else None

    def scope(self) -> Scope:
        return Scope(self.leaf, self.module.target, self.module.numbers)

    def define(self, node: Value) -> list[str]:
        self.defined[node], lines = definition(node, self.scope(), self.level(node))
        return lines

    def write(self, root: Value) -> str:
        """Add the lines that `root` needs, and give the name of its function."""
        live = postorder([root], self.needs)
        wanted = find_functions([root], live, self.level, self.callees, self.needs)
        for node in (node for node in live if node in wanted):
            lines = self.define(node)
            self.lines += lines
        return self.defined[root]


class DecoderFunctions(Functions):
    def __init__(self, module: Module[GemmKernel], decoder: Decoder, panels: int) -> None:
        super().__init__(module)
        self.decoder, self.panels = decoder, panels
        self.packed = decoder.nibbles and decoder.nibbles.node

    def in_each_part(self, node: Value) -> Sequence[Value]:
        return self.decoder.parts[node]

    def level(self, node: Value) -> int:
        return math.gcd(self.decoder.step(self.panels), self.decoder.sharing(node))

    def needs(self, node: Value) -> tuple[Value, ...]:
        return self.decoder.needs(node)

    def callees(self, node: Value) -> Sequence[Value]:
        if isinstance(node, Load) or node is self.packed:
            return self.needs(node)
        by_group = self.decoder.by_group
        crossing = (x for x in node.operands if x in by_group and node not in by_group)
        return [*crossing, *(x for x in node.operands if x is self.packed)]

    def leaf(self, node: Value, scope: Scope) -> str | None:
        stored = node.operands[0] if node.op == "bitcast" else node
        if stored is self.decoder.staged and node not in self.defined:
            return f"at.item({type_name(node)})"
        return super().leaf(node, scope)

    def define(self, node: Value) -> list[str]:
        nibbles = self.decoder.nibbles
        if nibbles is None or node is not nibbles.node:
            lines = super().define(node)
            return ["@for_each_group", *lines] if node in self.decoder.by_group else lines
        fields = [f"dtypes.{nibbles.dtype.name.upper()}"]
        if nibbles.least is not None:
            fields += [f"least={nibbles.least}", f"flip={nibbles.flip}"]
        if nibbles.folds:
            fields.append("folds=True")
        for name, value in ("zero", nibbles.zero), ("scale", nibbles.scale):
            fields += [f"{name}={self.defined[value]}"] if value else []
        self.defined[node] = f"nibbles{next(self.module.numbers)}"
        return [f"{self.defined[node]} = Nibbles({', '.join(fields)})", ""]

    def prologue(self) -> str:
        decoder, root = self.decoder, self.decoder.root
        value = self.write(root if root is self.packed else before_store(root))
        sources = ", ".join(name for load, name in self.sources.items() if load in decoder.by_group)
        return f"Prologue({value}, {decoder.per_item}, {decoder.group(self.panels)}, [{sources}])"
