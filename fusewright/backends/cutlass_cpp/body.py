"""A kernel's values, loads and stores as lines of C++, for either skeleton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from fusewright.backends.body import Scope, access_names, indent, op_table, parameters, size_text
from fusewright.backends.cutlass_cpp.columns import Columns, Run, access_bytes
from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, F32, I32
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Const,
    Fill,
    Index,
    Kernel,
    Load,
    MemoryOp,
    Pair,
    ReducingLoad,
    Reduction,
    Store,
    Unpair,
    Value,
    extent_of,
    names_of,
)
from fusewright.ir.sizes import Size

_BY_KIND = {
    "int": {op: f"ops::{op}({{}}, {{}})" for op in ("add", "sub", "mul")} | {"neg": "ops::neg({})"},
    "bool": {
        "bitand": "ops::both({}, {})",
        "bitor": "ops::either({}, {})",
        "bitxor": "ops::differ({}, {})",
    },
}
"""The spelling of each op for which C++'s operator would mean something else."""

_Kernel = TypeVar("_Kernel", bound=Kernel)
_NO_COLUMNS = Columns((), 1)


def kind_of(reduction: Reduction | ReducingLoad) -> str:
    return reduction.kind.capitalize()


def _call(function: str, template: Sequence[object], *arguments: str) -> str:
    listed = f"<{', '.join(map(str, template))}>" if template else ""
    return f"{function}{listed}({', '.join(arguments)})"


class Block(Scope, Generic[_Kernel]):
    """A function or a lambda, in which some groups of axes have a position.

    `flats` spells that for each group. `columns` are those of the patch called `at`. What varies
    along none of them is left to the `outer` block.
    """

    expressions = op_table("ops::")

    def __init__(
        self,
        kernel: _Kernel,
        flats: Mapping[Axes, str],
        columns: Columns = _NO_COLUMNS,
        outer: Block[_Kernel] | None = None,
    ) -> None:
        super().__init__(lambda node, _: self._leaf(node), outer.numbers if outer else None)
        self.kernel, self.flats, self.columns, self.outer = kernel, flats, columns, outer
        self.accesses: dict[MemoryOp, str] = outer.accesses if outer else access_names(kernel)
        self.own = {axis.name for group in (*flats, columns.axes) for axis in group}
        self.declared: set[str] = set()
        self.masks: dict[str, str] = {}

    def constant(self, node: Const) -> str:
        value = node.value
        if node.dtype == BOOL:
            return str(value).lower()
        if node.dtype != F32:
            # The lowest integer has no literal.
            bits = 8 * node.dtype.size
            text = f"INT{bits}_MIN" if value == -(2 ** (bits - 1)) else str(value)
            return text if node.dtype == I32 else f"i64({text})"
        if math.isnan(value):
            return "not_a_number()"
        size = "infinity()" if math.isinf(value) else f"{np.float32(abs(value))!s}f"
        return f"(-{size})" if math.copysign(1, value) < 0 else size

    def assignment(self, name: str, node: Value, text: str) -> str:
        return f"auto {name} = {text};"

    def expression(self, node: Value, operands: list[str]) -> str:
        if node.op in ("cast", "bitcast"):
            return f"ops::{node.op}<{node.dtype}>({operands[0]})"
        special = _BY_KIND.get(node.dtype.kind, {})
        return special.get(node.op, self.expressions[node.op]).format(*operands)

    def as_lambda(self, parameter: str, result: str | None = None) -> str:
        lines = "\n".join([*self.lines, *([f"return {result};"] if result else [])]).splitlines()
        return "\n".join([f"[&]({parameter}) {{", *indent(lines), "}"])

    def declare(self, name: str, text: str) -> str:
        if name not in self.declared:
            self.declared.add(name)
            self.lines.append(f"auto {name} = {text};")
        return name

    def _mask(self, conditions: Sequence[str]) -> str:
        if len(conditions) <= 1:
            return "".join(conditions) or "true"
        text = _call("all_of", (), *conditions)
        if text not in self.masks:
            self.masks[text] = self.declare(self.fresh("mask"), text)
        return self.masks[text]

    def coordinate(self, axis: Axis, span: int = 1) -> str:
        """The name of an axis's coordinate. A column's has at most a value for each `span`."""
        if axis.name not in self.own:
            assert self.outer is not None
            return self.outer.coordinate(axis)
        name = axis.name
        if axis in self.columns.axes:
            natural = self.columns.grain(self.columns.after(axis))
            group, flat = self.columns.axes, f"at.cols<{max(natural, span)}>()"
            if span > natural:
                name += f"_by{span}"
        else:
            group, flat = next(item for item in self.flats.items() if axis in item[0])
        after = extent_of(group[group.index(axis) + 1 :])
        divisors = (after,) if axis == group[0] else (after, axis.extent)
        return self.declare(name, _call("digit", (), flat, *map(size_text, divisors)))

    def size(self, size: Size) -> str:
        used = sizes.symbols(size)
        axes = (axis for axis in self.kernel.axes if axis.name in used)
        return size_text(size, {axis.name: self.coordinate(axis) for axis in axes})

    def in_columns(self, node: Value) -> bool:
        return any(axis.name in self.kernel.varies[node] for axis in self.columns.axes)

    def offset(self, op: MemoryOp, given: Mapping[Axis, str], run: Run | None = None) -> str:
        """The offset of each run in elements. `given` has the coordinates that are computed."""
        axes, span = self.kernel.strided(op), run.span if run else 1
        if run and run.axes[1:] and run.axes[0] == self.columns.axes[0]:
            axes = tuple(axis for axis in axes if axis not in run.axes[:-1])
            given = {**given, run.axes[-1]: f"digit(at.cols<{span}>(), {run.every})"}
        terms = (
            f"{given.get(axis) or self.coordinate(axis, span)} * {self.accesses[op]}_{axis.name}"
            for axis in axes
        )
        return " + ".join(terms) or "0"

    def _access(self, op: MemoryOp, run: Run | None, masks: Sequence[str], *value: str) -> str:
        """The text of a load or a store. The first of `masks` has a value for each element."""
        name, position = self.accesses[op], list(map(self.value, op.positions))
        # A bound along the columns cannot put an address out of bounds unless they move it.
        aside = names_of(() if run else self.kernel.columns) - self.kernel.varies[op]
        limits = (limit for limit in self.kernel.mask(op) if not sizes.symbols(limit) & aside)
        conditions = [*masks, *(f"0 <= {self.size(limit)}" for limit in limits)]
        conditions += [f"0 <= {at}" for at in position if value]
        offsets = self.offset(op, dict(zip(op.computed_axes, position, strict=False)), run)
        arguments = [name, offsets, *value, self._mask(conditions)]
        if not run or run.count == 1:
            return _call(op.op, (), *arguments)
        vector = run.count, access_bytes(self.kernel, op, run)
        return _call(op.op, vector, *arguments, f"{name}_{run.axes[-1].name}")

    def load(self, op: Load, masks: Sequence[str] = ()) -> str:
        """`masks` apply to a load that is the same in all columns."""
        if op.by_value:
            return f"f32({self.accesses[op]})"
        if not self.in_columns(op):
            return self._access(op, None, masks)
        run = self.columns.run(self.kernel, op)
        return self._access(op, run, [f"at.inside<{run.every}>()"])

    def compute(self, stores: Sequence[Store]) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        for store in stores:
            for operand in store.operands:
                self.value(operand)

    def store(self, op: Store, run: Run | None, masks: Sequence[str], once: Axes = ()) -> None:
        """Along the axes of `once` that do not move the store, only the first point writes."""
        every = run.every if run else 1
        masks = [f"at.inside<{every}>()", *masks] if run else list(masks)
        for axis in once:
            if axis.name not in self.kernel.varies[op] and not self.columns.spans(axis, every):
                masks.append(f"{self.coordinate(axis, every)} == 0")
        self.lines.append(f"{self._access(op, run, masks, self.value(op.value))};")

    def fill(self, op: Fill, spread: str) -> None:
        """Write a store that runs over axes of its own."""
        over = op.over
        job = Block(self.kernel, {over: "flat"}, outer=self)
        job.store(op, None, ())
        self.lines.append(f"{spread}({size_text(extent_of(over))}, {job.as_lambda('u64 flat')});")

    def skeleton_value(self, node: Value) -> str | None:
        """The text of a value that only one skeleton has."""
        return None

    def _leaf(self, node: Value) -> str | None:
        if isinstance(node, Const):
            return None
        if self.outer and not self.kernel.varies[node] & self.own:
            return self.outer.value(node)
        if text := self.skeleton_value(node):
            return text
        match node:
            case Load():
                return self.load(node)
            case Index():
                value = node.value
                return f"i64({value})" if isinstance(value, int) else self.size(value)
            case Pair():
                return _call("at.pair", (), *map(self.value, node.operands))
            case Unpair() if node.axis.name not in self.kernel.varies[node.value]:
                return self.value(node.value)
            case Unpair():
                part = node.part, self.columns.after(node.axis)
                return _call("at.unpair", part, self.value(node.value))
        return None


def function(signature: str, lines: Iterable[str]) -> list[str]:
    return ["", f"{signature} const {{", *indent("\n".join(lines).splitlines()), "}"]


def getter(name: str, size: Size) -> str:
    return f"FW_ANYWHERE i64 {name}() const {{ return {size_text(size)}; }}"


def constants(kind: str, **values: object) -> str:
    listed = (f"k{name} = {str(v).lower() if kind == 'bool' else v}" for name, v in values.items())
    return f"static constexpr {kind} {', '.join(listed)};"


def _address_type(op: MemoryOp) -> str:
    if isinstance(op, Load):
        return "double" if op.by_value else f"const {op.dtype}*"
    return f"{op.dtype}*"


def _fields(kernel: Kernel) -> Iterable[str]:
    """The launch arguments, which the host copies into the struct as they come."""
    for group in parameters(kernel, _address_type, "i64"):
        runs = itertools.groupby(group, key=lambda parameter: parameter[1])
        yield " ".join(f"{kind} {', '.join(name for name, _ in run)};" for kind, run in runs)


def source(kernel: Kernel, skeleton: str, schedule: Iterable[str], functions: Iterable[str]) -> str:
    """The whole file. `Schedule` is a struct of its own, so `Body` can name types made from it."""
    lines = itertools.chain(
        [f"// Fusewright emitted this {kernel.skeleton} kernel.", ""],
        [f"#include <fusewright/{skeleton}.cuh>", "", "namespace fw {", ""],
        ["struct Schedule {", *indent(schedule), "};", ""],
        ["struct Body : Schedule {", *indent([*_fields(kernel), "", *functions]), "};", ""],
        ["}  // namespace fw", "", f"FUSEWRIGHT_EXPORT(fw::{skeleton.capitalize()}<fw::Body>)", ""],
    )
    return "\n".join(lines)
