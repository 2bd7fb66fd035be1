"""A body's values as Triton tensors.

A tile has a dimension for its rows, one for its columns, and one more for each axis of a block or a
pair. A value has size 1 along those that it does not vary with, so each value is computed once.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fusewright.backends import body
from fusewright.backends.transposed import padded
from fusewright.backends.triton.lanes import Lanes, moving
from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, DType
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Const,
    Fill,
    Index,
    Load,
    MemoryOp,
    Pair,
    Reduce,
    ReducingLoad,
    Reduction,
    Store,
    Unpair,
    Value,
    Variant,
    buffers_of,
    extent_of,
    names_of,
)
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size

_INFIX = ("add", "sub", "mul", "bitand", "bitor", "lt", "le")
"""After these operators a bare number takes the type of the tensor before them."""


def type_name(dtype: DType) -> str:
    special = {"bool": "int1", "e4m3": "float8e4nv", "e5m2": "float8e5"}
    return "tl." + ("uint8" if dtype.kind == "bits" else special.get(dtype.name, dtype.torch_name))


def text(size: Size | str) -> str:
    """`size` as source, in brackets if it is more than a name or a number."""
    spelled = size if isinstance(size, str) else body.size_text(size)
    return spelled if spelled.isidentifier() or spelled.isdigit() else f"({spelled})"


def filled(shape: Sequence[int], value: float, dtype: DType) -> str:
    if value == 0 and math.copysign(1, value) < 0:  # Triton would drop the sign.
        return f"({filled(shape, 0.0, dtype)} * -1)"
    return f"tl.full({list(shape)}, {body.python_literal(value)}, {type_name(dtype)})"


@dataclass(frozen=True)
class Dim:
    """Some axes, as one flat range along one dimension of a tile."""

    axes: Axes
    place: int
    lanes: int
    inside: str | None
    """The mask of the lanes that exist, unless all do."""


class Tile(body.Scope):
    """The lines of one block of code. Each axis in reach is a variable of its own name."""

    expressions = body.op_table("ops.") | {
        **{op: f"tl.{op}({{}})" for op in ("exp", "exp2", "log", "rsqrt", "erf", "abs")},
        "sqrt": "tl.sqrt_rn({})",
        "div": "tl.div_rn({}, {})",
        "rcp": "1.0 / {}",
        "neg": "{} * -1",  # Triton's minus subtracts from 0, which never gives -0.0.
        "invert": "~{}",
        "ne": "{} != {}",
        "select": "tl.where({}, {}, {})",
    }

    column_place = 1
    """The dimension along which a loop lays its axes."""

    def __init__(self, plan: Lanes, variant: Variant, rank: int) -> None:
        super().__init__(lambda node, tile: tile.from_skeleton(node))
        self.plan, self.kernel, kernel = plan, plan.kernel, plan.kernel
        self.variant, self.rank, self.accesses = variant, rank, body.access_names(kernel)
        self.layouts = dict(zip(kernel.accesses, variant.layouts, strict=True))
        self.dims: dict[str | Axis, Dim] = {}
        """Each flat range is keyed by a word for its role, and each axis of a block by itself."""
        self.functions: dict[tuple[str, ...], str] = {}
        """The name of each function that the lines call, by its parameters and its own lines."""

    def define(self, stem: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
        key = ", ".join(parameters), *lines
        return self.functions.setdefault(key, f"{stem}{len(self.functions)}")

    def constant(self, node: Const) -> str:
        return filled((), node.value, node.dtype)

    def expression(self, node: Value, operands: list[str]) -> str:
        """Narrow values keep their own types here."""
        if isinstance(node, Pair):
            return f"tl.where({node.axis.name} == 0, {operands[0]}, {operands[1]})"
        if isinstance(node, Unpair):
            axis, part = node.axis, node.part
            return f"ops.pick({operands[0]}, {axis.name} == {part}, {self.dims[axis].place})"
        last = node.operands[-1]
        if node.op in _INFIX and isinstance(last, Const) and last.value not in (0, True):
            operands[-1] = body.python_literal(last.value)
        if node.op in ("cast", "bitcast"):
            spelled = f"ops.{node.op}({operands[0]}, {type_name(node.dtype)})"
        else:
            spelled = super().expression(node, operands)
        # The interpreter gives a comparison of scalars its operands' type.
        scalar = node.dtype == BOOL and not self._along(self.kernel.varies[node])
        return f"tl.where({spelled}, True, False)" if scalar else spelled

    def from_skeleton(self, node: Value) -> str | None:
        if isinstance(node, Index):
            return f"tl.cast({body.size_text(node.value)}, tl.int64)"
        if not isinstance(node, Load):
            return self.reduce(node) if isinstance(node, Reduction) else None
        if node.by_value:
            return f"tl.full([], {self.accesses[node]}, tl.float32)"
        at = self._indirect(node)
        loaded = self.load(node, self._along(self.kernel.varies[node]), at)
        if not isinstance(node, ReducingLoad):
            return loaded
        total, (axis,) = self._total(node, self._along(self.kernel.varies[node])), node.over
        with self.block(f"for {axis.name} in range({body.size_text(axis.extent)})") as step:
            step.lines.append(f'{total} = ops.combine("{node.kind}", {total}, {loaded})')
        return total

    def unravel(self, axes: Axes, flat: str) -> None:
        for number, axis in enumerate(axes):
            after = extent_of(axes[number + 1 :]) or 1
            whole = flat if after == 1 else f"{flat} // {text(after)}"
            wrapped = f"{whole} % {text(axis.extent or 1)}" if number else whole
            if wrapped != axis.name:
                self.lines.append(f"{axis.name} = {wrapped}")

    def bind(
        self, role: str | Axis, axes: Axes, place: int, lanes: int, start: str, end: Size | str
    ) -> Dim:
        """Lay `axes` along a dimension. `start` is a multiple of `lanes`, unless `end` is text."""
        name = axes[0].name if len(axes) == 1 else str(role)
        slots = ", ".join(":" if n == place else "None" for n in range(self.rank))
        steps = f"tl.arange(0, {lanes}).to(tl.int64)[{slots}]"
        self.lines.append(f"{name} = {start} + {steps}" if start else f"{name} = {steps}")
        self.unravel(axes, name)
        whole = not isinstance(end, str) and end != 0 and sizes.divide(end, lanes) is not None
        self.dims[role] = Dim(axes, place, lanes, None if whole else f"{name}_inside")
        self.lines += [] if whole else [f"{name}_inside = {name} < {text(end)}"]
        return self.dims[role]

    def bind_blocks(self, axes: Axes, first_place: int) -> None:
        for place, axis in enumerate(axes, first_place):
            self.bind(axis, (axis,), place, padded(axis.extent), "", axis.extent)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[Self]:
        """An indented block. Values that are computed inside it are forgotten afterwards."""
        inner = copy.copy(self)
        inner.lines, inner.names, inner.dims = [], dict(self.names), dict(self.dims)
        yield inner
        self.lines += [f"{header}:", *body.indent(inner.lines or ["pass"])]

    @contextlib.contextmanager
    def walk(
        self, axes: Axes, lanes: int, needs: Iterable[Value], shared: bool = False
    ) -> Iterator[Tile]:
        """A loop over `axes`, with the invariants of `needs` hoisted. Programs may share it."""
        names, varies = {axis.name for axis in axes}, self.kernel.varies
        for node in postorder(needs, lambda n: n.operands if varies[n] & names else ()):
            if not varies[node] & names:
                self.value(node)
        extent, start = extent_of(axes), self.fresh("start")
        lanes = padded(extent, lanes)
        first, step = (f"program * {lanes}", f"programs * {lanes}") if shared else (0, lanes)
        with self.block(f"for {start} in range({first}, {body.size_text(extent)}, {step})") as tile:
            tile.bind("walked", axes, self.column_place, lanes, start, extent)
            yield tile

    def _along(self, names: Iterable[str]) -> list[Dim]:
        return [dim for dim in self.dims.values() if any(a.name in names for a in dim.axes)]

    @staticmethod
    def _mask(dims: Iterable[Dim], bounds: Iterable[Size], tests: Iterable[str] = ()) -> str:
        tests = [*(f"{body.size_text(bound)} >= 0" for bound in bounds), *tests]
        parts = [*(dim.inside for dim in dims if dim.inside), *map(text, tests)]
        return " & ".join(dict.fromkeys(parts)) or "True"

    def _shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        lanes = {dim.place: dim.lanes for dim in dims}
        return tuple(lanes.get(place, 1) for place in range(self.rank))

    def _total(self, node: Reduction | ReducingLoad, dims: Iterable[Dim]) -> str:
        """A variable in which a loop gathers a reduction."""
        name, nothing = self.fresh("total"), identity(node.kind, node.dtype)
        self.lines.append(f"{name} = {filled(self._shape(dims), nothing, node.dtype)}")
        return name

    def _terms(self, node: Reduction) -> str:
        """The terms in the lanes of this tile. A flat range may hold more axes than are reduced."""
        over, term = node.over, self.value(node.term)
        dims = self._along(names := names_of(over))
        once = [f"{axis.name} == 0" for dim in dims for axis in dim.axes if axis not in over]
        ends = self.plan.end_bounds(names) if isinstance(node, Reduce) else []
        if (mask := self._mask(dims, ends, once)) == "True":
            return term
        return (
            f"tl.where({mask}, {term}, {filled((), identity(node.kind, node.dtype), node.dtype)})"
        )

    def accumulate(self, node: Reduction, outer: Tile) -> str:
        """In a loop, add each lane's term to a partial of its own, which `outer` declares."""
        partials = outer._total(node, self._along(self.kernel.varies[node] | names_of(node.over)))
        terms = self._terms(node)
        self.lines.append(f'{partials} = ops.combine("{node.kind}", {partials}, {terms})')
        return partials

    def finish(self, node: Reduction, loop: Tile, partials: str) -> None:
        """After the loop, reduce the lanes' partials to the value of `node`."""
        self._name(node, loop._fold(node, partials))

    def _fold(self, node: Reduction, terms: str) -> str:
        shape = self._shape(self._along(names_of(node.over)))
        return f'ops.reduce("{node.kind}", {terms}, {shape})'

    def reduce(self, node: Reduction) -> str:
        """Reduce over the lanes of this tile."""
        return self._fold(node, self._terms(node))

    def runs_down(self, op: MemoryOp) -> bool:
        """Whether `op` is expected to be dense along the first dimension, and not the last."""
        return False

    def _access(self, op: MemoryOp, mask: str, at: Mapping[Axis, str], vectors: bool = True) -> str:
        """The arguments that `ops.load` and `ops.store` share."""
        name, layout = self.accesses[op], self.layouts[op]
        dense = layout.groups[0] if layout else ()
        strides = {axis: f"{name}_{axis.name}" for axis in self.kernel.strided(op)}
        strides |= {axis: text(extent_of(dense[i + 1 :])) for i, axis in enumerate(dense)}
        steps = [f"{at.get(a, a.name)} * {n}".removesuffix(" * 1") for a, n in strides.items()]
        given = f"{name}, {' + '.join(steps) or 0}, {mask}"
        if not (layout and dense):
            return f"{given}, down=True" if self.runs_down(op) else given
        dims = self._along({axis.name for axis in dense})
        lanes = math.prod(dim.lanes for dim in dims) if vectors else 1
        count = min(layout.alignment // op.dtype.size, lanes)
        return f"{given}, vector={(1, count) if dims[0].place else (count, 1)}"

    def load(
        self, op: MemoryOp, dims: Iterable[Dim], at: Mapping[Axis, str], vectors: bool = True
    ) -> str:
        """The text of a load. `at` spells the coordinates that are not variables."""
        mask = self._mask(dims, self.plan.bounds(op))
        return f"ops.load({self._access(op, mask, at, vectors)})"

    def store(self, stores: Sequence[Store], without: Axes = (), tests: Sequence[str] = ()) -> None:
        """Of the points that share an element, the first writes it. All reads come before."""
        kernel = self.kernel
        values = [[self.value(node) for node in store.operands] for store in stores]
        if buffers_of(kernel.loads) & buffers_of(stores):
            self.lines.append("tl.debug_barrier()")
        for store, (value, *position) in zip(stores, values, strict=True):
            names = moving(kernel, store)
            reduces = isinstance(store.value, Reduction | ReducingLoad)
            gone = {*without, *(store.value.binds if reduces else ())}
            flat = [dim for role, dim in self.dims.items() if isinstance(role, str)]
            flat = [dim for dim in flat if not (dim.axes and gone.issuperset(dim.axes))]
            outer = () if isinstance(store, Fill) else self.plan.program_axes
            axes = (*outer, *(axis for dim in flat for axis in dim.axes))
            once = [f"{axis.name} == 0" for axis in axes if axis.name not in names]
            more = [*once, *tests, *(f"{at} >= 0" for at in position)]
            mask = self._mask([*flat, *self._along(names)], self.plan.bounds(store), more)
            access = self._access(store, mask, self._indirect(store))
            self.lines.append(f"ops.store({value}, {access})")

    def _indirect(self, op: MemoryOp) -> dict[Axis, str]:
        if op.indirect is None:
            return {}
        return {op.indirect.axis: f"{self.value(op.indirect.position)}.to(tl.int64)"}
