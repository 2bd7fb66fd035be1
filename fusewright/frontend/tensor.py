"""The proxy that a traced function computes with. It reads like a `torch.Tensor`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from fusewright.frontend import build, misuse
from fusewright.frontend.dims import Dim, Solver, Wish, dim, size_of
from fusewright.frontend.matmul import Factor, matmul
from fusewright.frontend.mutation import Contents, viewed
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.interface import Record
from fusewright.ir.limits import MOST_VALUES
from fusewright.ir.sizes import Size
from fusewright.torch_types import TO_TORCH, from_torch

Operand: TypeAlias = "Tensor | Dim | float"
Dims: TypeAlias = int | Sequence[int] | None


def unwrap(*values: object) -> tuple[Solver, list[Node]]:
    """The nodes of traced values and Python numbers, and the trace that they belong to."""
    solvers = {v.solver for v in values if isinstance(v, Tensor | Dim) and v.solver.hints}
    if len(solvers) > 1:
        raise misuse.leaked()
    nodes = []
    for value in values:
        if isinstance(value, Tensor):
            nodes.append(value.node)
        elif isinstance(value, Dim):
            nodes.append(build.node("size", (), I64, (), value=value.size))
        elif isinstance(value, int | float):
            nodes.append(build.constant(value))
        else:
            raise misuse.not_an_operand(value)
    return (solvers.pop() if solvers else Solver()), nodes


def apply(op: str, *operands: Operand) -> Tensor:
    solver, nodes = unwrap(*operands)
    return Tensor(solver, build.elementwise(solver, op, nodes))


def _operator(op: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


def _augmented(op: str) -> Callable[[Tensor, Any], Tensor]:
    """As in PyTorch, `x += y` writes to x if it is an argument. Other values have no memory."""

    def method(self: Tensor, other: Operand) -> Tensor:
        result = apply(op, self, other)
        return self.copy_(result) if self.contents else result

    return method


def _sizes(values: Sequence[Any]) -> list[Size]:
    """Sizes given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], Sequence):
        values = values[0]
    if not all(isinstance(value, int | Dim) for value in values):
        raise FusewrightError(f"Expected integers or entries of a `.shape`, and got {values}.")
    return [size_of(value) for value in values]


class Tensor:
    """A value inside a fused function. It has a shape and a type, and no data."""

    def __init__(
        self,
        solver: Solver,
        node: Node,
        contents: Contents | None = None,
        views: tuple[Node, ...] = (),
    ) -> None:
        if next(solver.values) > MOST_VALUES:
            raise FusewrightError(
                f"This function makes more than {MOST_VALUES:,} values. Loops are unrolled, so "
                "fuse the body of a long one, and call that in a loop."
            )
        self.solver = solver
        self.contents = contents
        """The argument that this is a view of, if any."""
        self.views = views
        self._node = node

    @property
    def node(self) -> Node:
        if self.contents and self.contents.scatters:
            raise FusewrightError(
                "An argument cannot be used again after `scatter_rows` wrote to it. "
                "Use it before that, or in another call."
            )
        return self._latest

    @property
    def _latest(self) -> Node:
        if self.contents is None or self.contents.current is self.contents.argument:
            return self._node
        return viewed(self.contents.current, self.views)

    def _view(self, view: Node) -> Tensor:
        return Tensor(
            self.solver, view, self.contents, (*self.views, view) if self.contents else ()
        )

    def _reshaped(self, shape: Sequence[Size]) -> Tensor:
        return self._view(build.reshape(self.solver, self._latest, shape))

    def _narrow(self, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
        return self._view(build.narrow(self._latest, axis, start, count, step))

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    # Properties

    @property
    def shape(self) -> tuple[int | Dim, ...]:
        for size in self._node.shape if self.ndim > 1 else ():
            self.solver.specialise(size, up_to=Wish.FOLLOW)
        return tuple(dim(self.solver, size) for size in self._node.shape)

    @property
    def dtype(self) -> torch.dtype:
        return TO_TORCH[self._node.dtype]

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[build.axis_of(dim, self.ndim)]

    # Arithmetic

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __floordiv__ = _operator("floordiv")
    __mod__ = _operator("mod")
    __and__ = _operator("bitand")
    __or__ = _operator("bitor")
    __xor__ = _operator("bitxor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __radd__ = _operator("add", swap=True)
    __rsub__ = _operator("sub", swap=True)
    __rmul__ = _operator("mul", swap=True)
    __rtruediv__ = _operator("div", swap=True)
    __rfloordiv__ = _operator("floordiv", swap=True)
    __rmod__ = _operator("mod", swap=True)
    __rand__ = _operator("bitand", swap=True)
    __ror__ = _operator("bitor", swap=True)
    __rxor__ = _operator("bitxor", swap=True)
    __rlshift__ = _operator("shl", swap=True)
    __rrshift__ = _operator("shr", swap=True)
    __iadd__ = _augmented("add")
    __isub__ = _augmented("sub")
    __imul__ = _augmented("mul")
    __itruediv__ = _augmented("div")
    __ifloordiv__ = _augmented("floordiv")
    __imod__ = _augmented("mod")
    __iand__ = _augmented("bitand")
    __ior__ = _augmented("bitor")
    __ixor__ = _augmented("bitxor")
    __ilshift__ = _augmented("shl")
    __irshift__ = _augmented("shr")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", swap=True)
    __ge__ = _operator("le", swap=True)
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __invert__(self) -> Tensor:
        return apply("invert", self)

    def __pow__(self, exponent: float) -> Tensor:
        if isinstance(exponent, Tensor):
            exponent = math.nan
        return Tensor(self.solver, build.power(self.solver, self.node, exponent))

    def __rpow__(self, base: float) -> Tensor:
        return apply("exp", self * apply("log", base))

    def abs(self) -> Tensor:
        return apply("abs", self)

    __abs__ = abs

    def square(self) -> Tensor:
        return self * self

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        raised = self if min is None else apply("max", self, min)
        return raised if max is None else apply("min", raised, max)

    def __matmul__(self, other: Tensor) -> Tensor:
        if isinstance(other, Record):
            return NotImplemented
        solver, (a, b) = unwrap(self, other)
        return Tensor(solver, matmul(solver, Factor(a), Factor(b)))

    # Reductions

    def _axes(self, dim: Dims) -> list[int]:
        listed = range(self.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        return sorted({build.axis_of(axis, self.ndim) for axis in listed or range(self.ndim)})

    def _reduce(self, kind: str, dim: Dims, keepdim: bool) -> Tensor:
        axes = self._axes(dim)
        result = Tensor(self.solver, build.reduce(kind, self.node, axes))
        kept = [1 if axis in axes else size for axis, size in enumerate(self._node.shape)]
        return result._reshaped(kept) if keepdim else result

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("min", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    # Views

    def reshape(self, *shape: Any) -> Tensor:
        return self._reshaped(_sizes(shape))

    def view(self, *shape: Any) -> Tensor:
        """With a dtype in place of a shape: the same bits, read as that type."""
        if len(shape) != 1 or not isinstance(shape[0], torch.dtype):
            return self.reshape(*shape)
        dtype = from_torch(shape[0], "The argument of `.view`")
        return (
            self
            if dtype == self._node.dtype
            else Tensor(self.solver, build.bitcast(self.node, dtype))
        )

    def contiguous(self) -> Tensor:
        """Layout is the compiler's business, so this changes nothing."""
        return self

    def expand(self, *shape: Any) -> Tensor:
        wanted = _sizes(shape)
        own = (*[-1] * (len(wanted) - self.ndim), *self._node.shape)
        full = tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=False))
        if any(self.solver.hint(size) < 0 for size in full):
            raise FusewrightError("A new axis of `expand` needs a size. Give one in place of -1.")
        return self._view(build.stretch(self.solver, self.node, full))

    def permute(self, *dims: Any) -> Tensor:
        order = [build.axis_of(axis, self.ndim) for axis in _sizes(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise FusewrightError(f"`permute` must name each of the {self.ndim} axes once.")
        return self._view(build.permute(self._latest, order))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        a, b = build.axis_of(dim0, self.ndim), build.axis_of(dim1, self.ndim)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def unsqueeze(self, dim: int) -> Tensor:
        axis, shape = build.axis_of(dim, self.ndim + 1), self._node.shape
        return self._reshaped((*shape[:axis], 1, *shape[axis:]))

    def squeeze(self, dim: Dims = None) -> Tensor:
        gone = [axis for axis in self._axes(dim) if self.shape[axis] == 1]
        return self._reshaped([size for a, size in enumerate(self._node.shape) if a not in gone])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        shape = self._node.shape or (1,)
        first, last = (build.axis_of(axis, len(shape)) for axis in (start_dim, end_dim))
        if first > last:
            raise FusewrightError("`start_dim` comes after `end_dim`. Swap them.")
        return self._reshaped(
            (*shape[:first], sizes.product(shape[first : last + 1]), *shape[last + 1 :])
        )

    def unflatten(self, dim: int, sizes: Sequence[int | Dim]) -> Tensor:
        axis, shape = build.axis_of(dim, self.ndim), self._node.shape
        line = build.node("iota", (), I64, [shape[axis]])
        parts = build.reshape(self.solver, line, _sizes([sizes])).shape
        return self._reshaped((*shape[:axis], *parts, *shape[axis + 1 :]))

    def split(
        self, split_size: int | Dim | Sequence[int | Dim], dim: int = 0
    ) -> tuple[Tensor, ...]:
        axis = build.axis_of(dim, self.ndim)
        whole, lengths = self._node.shape[axis], _sizes([split_size])
        if not isinstance(split_size, Sequence) and self.solver.hint(lengths[0]) > 0:
            count = max(1, sizes.ceil_div(self.solver.hint(whole), self.solver.hint(lengths[0])))
            last = whole - lengths[0] * (count - 1)
            self.solver.at_most(1, last), self.solver.at_most(last, lengths[0])
            lengths = [*lengths * (count - 1), last]
        negative = not all(self.solver.at_most(0, length) for length in lengths)
        if negative or not self.solver.unify(sizes.total(lengths), whole):
            raise FusewrightError(
                f"Parts of {split_size} do not make up an axis of {self.solver.hint(whole)}. "
                "Give a positive size, or sizes that add up to it."
            )
        starts = itertools.accumulate(lengths, initial=sizes.total([]))
        return tuple(self._narrow(axis, *span) for span in zip(starts, lengths, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if not isinstance(chunks, int) or chunks < 1:
            raise FusewrightError(f"Cannot make {chunks} chunks. Give a positive integer.")
        whole = self.size(dim)
        length = whole // chunks
        return self.split([length] * chunks if whole % chunks == 0 else length + 1, dim)

    def _sliced(self, axis: int, key: slice) -> Tensor:
        whole, at_most = self._node.shape[axis], self.solver.at_most

        def bound(given: Any, default: Size) -> Size:
            if given is None:
                return default
            (at,) = _sizes([given])
            if at_most(0, at):
                return at if at_most(at, whole) else whole
            return at + whole if at_most(0, at + whole) else 0

        step = 1 if key.step is None else key.step
        if not isinstance(step, int) or step < 1:
            raise FusewrightError(f"A slice cannot have the step {step}. Use a positive integer.")
        start, stop = bound(key.start, 0), bound(key.stop, whole)
        count = self.solver.divmod(stop - start + step - 1, step)[0] if at_most(start, stop) else 0
        return self._narrow(axis, start, count, step)

    def _selected(self, axis: int, key: int | Dim) -> Tensor:
        whole, at = self._node.shape[axis], size_of(key)
        at = at if self.solver.at_most(0, at) else at + whole
        if not (self.solver.at_most(0, at) and self.solver.at_most(at + 1, whole)):
            size = self.solver.hint(whole)
            raise FusewrightError(f"Index {key} is outside an axis of {size}. Use a smaller one.")
        return self._narrow(axis, at, 1).squeeze(axis)

    def _gathered(self, rows: Tensor) -> Tensor:
        solver, (table, index) = unwrap(self, rows)
        index, count = build.row_index(index, "The index"), dim(solver, table.shape[0])
        if count < 1:
            raise FusewrightError("The table has no rows to gather. Pass one with at least a row.")
        if table.shape[1:] and index.shape:
            solver.counts_rows(index.shape[-1])
        # A kernel cannot raise, so an index that is out of range takes the nearest row.
        at = Tensor(solver, index)
        groups = index.operand.shape[0] - 1 if index.op == "group_of_row" else None
        if groups is None or not solver.unify(groups, table.shape[0]):
            at = (at + (at < 0) * count).clamp(0, count - 1)
        shape = (*index.shape, *table.shape[1:])
        return Tensor(solver, build.node("gather", [table, at.node], table.dtype, shape))

    def __getitem__(self, key: Any) -> Tensor:
        keys = key if isinstance(key, tuple) else (key,)
        if keys and isinstance(keys[0], Tensor) and self.ndim:
            return self[(slice(None), *keys[1:])]._gathered(keys[0])
        skipped = self.ndim - sum(k is not None and k is not ... for k in keys)
        if skipped < 0 or sum(k is ... for k in keys) > 1:
            raise FusewrightError(f"Too many indices. Give at most {self.ndim}, and one `...`.")
        result, axis = self, 0
        for k in keys:
            if k is ...:
                axis += skipped
            elif k is None:
                result, axis = result.unsqueeze(axis), axis + 1
            elif isinstance(k, slice):
                result, axis = result._sliced(axis, k), axis + 1
            elif isinstance(k, int | Dim) and not isinstance(k, bool):
                result = result._selected(axis, k)
            else:
                raise FusewrightError(
                    f"A {type(k).__name__} cannot be an index. Use integers, slices, `None` and "
                    "`...`. A tensor of row numbers can come first, as in `table[rows]`."
                )
        return result

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Rounding and writing

    def copy_(self, value: Operand) -> Tensor:
        """Round `value` to this argument's type and write it there. Later reads see it."""
        if self.contents is None:
            raise FusewrightError(
                "Only an argument, or a view of one, can be written in place. "
                "Build the new value with `fw.where` or `fw.cat` instead."
            )
        solver, (place, source) = unwrap(self, value)
        new = build.stretch(solver, build.cast(source, place.dtype), place.shape)
        self.contents.write(solver, self.views, new)
        return self

    def __setitem__(self, key: Any, value: Operand) -> None:
        if any(isinstance(k, Tensor) for k in (key if isinstance(key, tuple) else (key,))):
            raise FusewrightError(
                "To write rows by index, use `fw.scatter_rows(dst, index, value)`."
            )
        self[key].copy_(value)

    def to(self, dtype: torch.dtype) -> Tensor:
        """Round to `dtype`. Nothing else in a fused function rounds."""
        target = from_torch(dtype, "The argument of `.to`")
        same = target == self._node.dtype
        return self if same else Tensor(self.solver, build.cast(self.node, target))

    def float(self) -> Tensor:
        return self.to(TO_TORCH[F32])

    # What a value without data cannot do

    def __bool__(self) -> NoReturn:
        raise misuse.control_flow()

    def __index__(self) -> NoReturn:
        raise misuse.no_data()

    __int__ = __float__ = __index__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise misuse.no_data()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise misuse.no_such_attribute(name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[object] = (), kwargs: object = None
    ) -> NoReturn:
        captured = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        if captured is not None:
            raise misuse.not_an_operand(captured)
        raise misuse.torch_function(getattr(func, "__name__", str(func)))
