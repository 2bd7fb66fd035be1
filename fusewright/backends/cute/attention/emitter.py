"""The module of an attention kernel: its operands and scores, beside what any epilogue has."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.backends.body import indent, items
from fusewright.backends.cute.attention.operands import Lines
from fusewright.backends.cute.attention.schedule import Schedule
from fusewright.backends.cute.attention.scores import (
    NarrowScope,
    Shortcut,
    fitting_32_bits,
    shortcut_in,
    without_scale,
)
from fusewright.backends.cute.attention.variants import resources_for
from fusewright.backends.cute.body import Scope
from fusewright.backends.cute.gemm.epilogue_emitter import GEMM_DEVICE, EpilogueModule
from fusewright.backends.cute.gemm.prologue_emitter import Functions
from fusewright.backends.cute.module import group
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    AttentionKernel,
    Const,
    Index,
    Load,
    Scores,
    Statistic,
    Value,
    Variant,
)
from fusewright.ir.target import Target

_DEVICE = "fusewright.backends.cute.attention.device"
_WHOLE_LINE = 256
"""At least as many features as any line has, and as many keys as any step."""
_LARGEST_CAP = 64.0
"""A weight only has the absolute error of its score. Under such a soft cap that is below 2e-5."""


class _RunFunctions(Functions):
    """The body of an operand that the producer computes."""

    def __init__(self, module: AttentionModule, lines: Lines) -> None:
        super().__init__(module)
        self.operand = lines

    def level(self, node: Value) -> int:
        sharing = self.operand.sharing(node)
        return math.gcd(sharing, self.operand.run) if sharing else _WHOLE_LINE


class _ScoreFunctions(Functions):
    def __init__(self, module: AttentionModule, shortcut: Shortcut | None = None) -> None:
        """With a `shortcut`, the body is only right for the queries that take it."""
        super().__init__(module)
        self.sides = {shortcut.select: shortcut.side} if shortcut else {}
        self.kernel, self.small = module.kernel, fitting_32_bits(module.kernel)
        self.root, self.scale = without_scale(module.kernel.products[0].a.body)

    def scope(self) -> Scope:
        return NarrowScope(self.leaf, self.module.target, self.module.numbers, self.small)

    def level(self, node: Value) -> int:
        return 1 if self.kernel.varies_along(node, self.kernel.k) else _WHOLE_LINE

    def needs(self, node: Value) -> tuple[Value, ...]:
        if node in self.sides:
            return (self.sides[node],)
        return () if isinstance(node, Scores) else node.operands

    def callees(self, node: Value) -> Sequence[Value]:
        return [*super().callees(node), *self._per_query(node)]

    def _per_query(self, node: Value) -> list[Value]:
        """The operands that are worth computing before the loop over keys."""
        fixed = (x for x in self.needs(node) if self.level(x) > self.level(node))
        return [x for x in fixed if not isinstance(x, Const)]

    def leaf(self, node: Value, scope: Scope) -> str | None:
        if node in self.defined:
            return super().leaf(node, scope)
        if node in self.sides:
            return scope.value(self.sides[node])
        if isinstance(node, Scores):
            return f"at.product({self.kernel.find(Scores).index(node)})"
        if isinstance(node, Index) and node in self.small:
            return f"Int32({self.module.size(node.value)})"
        if node is self.root and node.op == "tanh" and self.scale <= _LARGEST_CAP:
            return f"ops.tanh_fixed_point({scope.value(*node.operands)})"
        by_key = self.level(node) == 1 and not self.kernel.varies_along(node, self.kernel.m)
        if isinstance(node, Load) and by_key:
            return f"at.load_for_key({self.source(node)})"
        return super().leaf(node, scope)

    def body(self) -> str:
        value = self.write(self.root)
        fixed = (x for node in postorder([self.root], self.needs) for x in self._per_query(node))
        names = ", ".join(self.defined[x] for x in dict.fromkeys(fixed))
        return f"ScoreBody({value}, {self.scale}, [{names}])"


class AttentionModule(EpilogueModule[AttentionKernel]):
    schedule: Schedule

    def __init__(self, kernel: AttentionKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        self.resources = resources_for(kernel, self.schedule)
        self.skeleton = "few_queries" if self.schedule.few_queries else "sm90"
        self.imports += (
            f"from {_DEVICE} import {self.skeleton}",
            f"from {_DEVICE}.problem import Attention, Computed, Statistic, Stored",
            f"from {_DEVICE}.problem import ScoreBody, Shortcut",
            f"from {GEMM_DEVICE}.prologue import Source",
        )
        self.functions: list[Functions] = []
        """Those of the operands, of the ranges of keys and of the scores."""

    def leaf(self, node: Value, scope: Scope) -> str | None:
        if isinstance(node, Statistic):
            return f'at.load(statistics["{node.kind}"])'
        return super().leaf(node, scope)

    def _function(self, root: Value, functions: Functions | None = None) -> str:
        """The name of a function for `root`. Without `functions`, it is one of a whole line."""
        self.functions.append(functions or Functions(self))
        return self.functions[-1].write(root)

    def operand(self, lines: Lines) -> str:
        fields = [group(lines.features), f"dtypes.{lines.dtype.name.upper()}"]
        if load := lines.stored:
            fields += [self.memory(load), *map(self._function, load.positions)]
            fields += ["by_tma=True"] if lines.by_tma else []
        else:
            functions = _RunFunctions(self, lines)
            fields += [self._function(lines.value, functions), str(lines.run)]
            fields.append(f"[{', '.join(map(functions.source, lines.layouts))}]")
            fields += ["only_widens=True"] if lines.value in lines.layouts else []
        if lines.guard:
            fields.append(f"guard={self._function(lines.guard)}")
        return f"{'Stored' if load else 'Computed'}({', '.join(fields)})"

    def _scores(self) -> list[str]:
        whole = _ScoreFunctions(self)
        self.functions.append(whole)
        fields = [f"scores={whole.body()},"]
        if shortcut := shortcut_in(self.kernel, whole.root):
            self.functions.append(short := _ScoreFunctions(self, shortcut))
            condition = self._function(shortcut.select.operands[0])
            fields.append(f"shortcut=Shortcut({short.body()}, {condition}, {shortcut.holds}),")
        return fields

    def description(self) -> list[str]:
        attention, operands = self.kernel.attention, self.resources.operands
        epilogue, accesses = self.epilogue()
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={self.resources.shared_bytes(self.schedule)},",
            f"registers={self.resources.registers(self.schedule)},",
            *self.groups(),
            *items("queries=[", map(self.operand, operands.queries), "],"),
            *items("keys=[", map(self.operand, operands.keys), "],"),
            f"values={self.operand(operands.values)},",
            *self._scores(),
            f"end={self._function(attention.end)},",
            "statistics=statistics,",
            *accesses,
        ]
        if not attention.starts_at_zero:
            fields.append(f"first={self._function(attention.first)},")
        return [
            *(line for functions in self.functions for line in functions.lines),
            'statistics = {"max": Statistic(), "sum": Statistic()}',
            "",
            *epilogue,
            "return Attention(",
            *indent(fields),
            ")",
        ]
