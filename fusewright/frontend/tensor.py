"""The proxy that a traced function computes with. It reads like a `torch.Tensor`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch

from fusewright.frontend import arithmetic, build, gathers, indexing, misuse, powers, selection
from fusewright.frontend.active import ACTIVE, active_solver
from fusewright.frontend.aliasing import Choice
from fusewright.frontend.arithmetic import Precedence
from fusewright.frontend.dims import Dim, TracedShape, dim, sizes_of
from fusewright.frontend.matmul import Factor, matmul
from fusewright.frontend.mutation import Contents, Place
from fusewright.frontend.prefix_sums import cumsum
from fusewright.frontend.scatter_add import IndexAdd, scatter_add
from fusewright.frontend.solver import Solver
from fusewright.frontend.top_k import top_k
from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, F32, I32, I64, U8, DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size
from fusewright.pytrees import PytreeNode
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
            nodes.append(build.size_node(value.size))
        elif isinstance(value, int | float):
            nodes.append(build.constant(value))
        else:
            raise misuse.not_an_operand(value)
    return (solvers.pop() if solvers else active_solver()), nodes


def derived(
    solver: Solver, node: Node, operands: Sequence[Operand], *, elementwise: bool = True
) -> Tensor:
    """A new tensor, which notes the type and the layout that PyTorch gives it for `operands`."""
    tensors = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, Number)]
    if not tensors:
        return Tensor(solver, node)
    ranked = [
        (Precedence.TENSOR if x.ndim else Precedence.SCALAR_TENSOR, x.place.eager_dtype)
        for x in tensors
    ]
    if len(tensors) < len(operands):
        ranked.append((Precedence.NUMBER, F32 if node.dtype.kind == "float" else I64))
    model = next((x for x in tensors if x.ndim == len(node.shape)), None)
    order = model.place.order if model is not None and elementwise else ()
    contents = Contents(solver, node, arithmetic.eager_dtype(ranked, node.dtype), order)
    return Tensor(solver, Place(contents, node))


def apply(op: str, *operands: Operand) -> Tensor:
    solver, nodes = unwrap(*operands)
    if all(isinstance(x, int | float) for x in operands):
        return Number(solver, build.elementwise(solver, op, nodes))
    return derived(solver, arithmetic.on_tensors(solver, op, nodes), operands)


def power(base: Operand, exponent: Operand, *, from_exp: bool = False) -> Tensor:
    """`base ** exponent`. With `from_exp`, a constant base may use the approximate `exp`."""
    base, exponent = (int(x) if isinstance(x, Dim) else x for x in (base, exponent))
    solver, (x, y) = unwrap(base, exponent)
    if not isinstance(exponent, Tensor):
        result = powers.to_constant(solver, x, exponent)
    elif not isinstance(base, Tensor):
        result = powers.of_constant(solver, base, y, from_exp=from_exp)
    else:
        result = powers.of_tensors(solver, x, y)
    if isinstance(base, int | float) and isinstance(exponent, int | float):
        return Number(solver, result)
    return derived(solver, result, [base, exponent])


def rounded(op: str, x: Operand, decimals: int = 0) -> Tensor:
    solver, (node,) = unwrap(x)
    return derived(solver, arithmetic.rounded(solver, op, node, decimals), [x])


class Extremes(NamedTuple):
    """What `topk` returns, and `max` and `min` when they are given an axis."""

    values: Tensor
    indices: Tensor


def _operator(op: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


def _augmented(operator: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """As in PyTorch, `x += y` writes to x, and every view of it sees that."""

    def method(self: Tensor, other: Operand) -> Tensor:
        result = operator(self, other)
        return self.copy_(result) if self._can_hold(result) else result

    return method


@misuse.checks_arguments_of_methods
class Tensor:
    """A value inside a fused function. It has a shape and a type, and no data."""

    def __new__(cls, solver: Solver, value: Node | Place) -> Any:
        if cls is Tensor:
            return torch.Tensor._make_subclass(_TorchTensor, _NO_DATA)
        return super().__new__(cls)

    def __init__(self, solver: Solver, value: Node | Place) -> None:
        """A node makes a tensor with storage of its own, and a Place makes a view."""
        solver.count()
        self.solver = solver
        if isinstance(value, Node):
            value = Place(Contents(solver, value, value.dtype), value)
        self.place, self.contents, self._node = value, value.contents, value.node

    @property
    def node(self) -> Node:
        if self.contents.scatters:
            raise FusewrightError(
                "An argument cannot be used again after `scatter_rows` wrote to it. "
                "Use it before that, or in another call."
            )
        return self.place.read()

    def _view(self, view: Node) -> Tensor:
        return Tensor(self.solver, self.place.through(view))

    def _copy(self, node: Node, order: tuple[int, ...], eager_dtype: DType | None = None) -> Tensor:
        contents = Contents(self.solver, node, eager_dtype or self.place.eager_dtype, order)
        return Tensor(self.solver, Place(contents, node))

    def _view_or_copy(self, view: Node | None) -> Tensor:
        """A reshape, or `contiguous` if `view` is None. It copies where PyTorch would."""
        choice = Choice(self.place, view.shape if view else None)
        if choice.is_view(self.place.strides, self.solver.hint):
            result = self._view(view) if view else self
        else:
            node = build.node("reshape", [self.node], self.node.dtype, (view or self._node).shape)
            result = self._copy(node, ())
            choice.copy = result.contents
        if active := ACTIVE.get():
            active.choices.append(choice)
        return result

    def _reshaped(self, shape: Sequence[Size]) -> Tensor:
        return self._view(build.reshape(self.solver, self._node, shape))

    def _narrow(self, axis: int, kept: indexing.Range) -> Tensor:
        return self._view(build.narrow(self._node, axis, *kept))

    def __format__(self, specification: str) -> str:
        if specification:
            raise misuse.no_data()
        return repr(self)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    # Properties

    @property
    def shape(self) -> tuple[int | Dim, ...]:
        for size in self._node.shape if self.ndim > 1 else ():
            self.solver.prefer_fixed(size)
        return TracedShape(dim(self.solver, size) for size in self._node.shape)

    @property
    def dtype(self) -> torch.dtype:
        return TO_TORCH[self.place.dtype]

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
    __iadd__ = _augmented(__add__)
    __isub__ = _augmented(__sub__)
    __imul__ = _augmented(__mul__)
    __itruediv__ = _augmented(__truediv__)
    __ifloordiv__ = _augmented(__floordiv__)
    __imod__ = _augmented(__mod__)
    __iand__ = _augmented(__and__)
    __ior__ = _augmented(__or__)
    __ixor__ = _augmented(__xor__)
    __ilshift__ = _augmented(__lshift__)
    __irshift__ = _augmented(__rshift__)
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
        # A byte is held as int32, whose other bits must stay clear.
        inverted = apply("invert", self)
        return inverted & 0xFF if self.place.eager_dtype == U8 else inverted

    def pow(self, exponent: Operand) -> Tensor:
        return power(self, exponent)

    __pow__ = pow
    __ipow__ = _augmented(pow)

    def __rpow__(self, base: Operand) -> Tensor:
        return power(base, self, from_exp=True)

    def sin(self) -> Tensor:
        return apply("sin", self)

    def cos(self) -> Tensor:
        return apply("cos", self)

    def log1p(self) -> Tensor:
        return apply("log1p", self)

    def expm1(self) -> Tensor:
        return apply("expm1", self)

    def floor(self) -> Tensor:
        return rounded("floor", self)

    def ceil(self) -> Tensor:
        return rounded("ceil", self)

    def round(self, *, decimals: int = 0) -> Tensor:
        return rounded("roundeven", self, decimals)

    def abs(self) -> Tensor:
        return apply("abs", self)

    __abs__ = abs

    def square(self) -> Tensor:
        return self * self

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        raised = self if min is None else apply("max", self, min)
        return raised if max is None else apply("min", raised, max)

    def __matmul__(self, other: Tensor) -> Tensor:
        if isinstance(other, PytreeNode):
            return NotImplemented
        solver, (a, b) = unwrap(self, other)
        product = matmul(solver, Factor(a), Factor(b))
        return derived(solver, product, [self, other], elementwise=False)

    # Reductions

    def _axes(self, dim: Dims) -> list[int]:
        listed = range(self.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        return sorted({build.axis_of(axis, self.ndim) for axis in listed or range(self.ndim)})

    def _reduced(self, node: Node, axes: Sequence[int], keepdim: bool, eager: DType) -> Tensor:
        """The tensor for `node`, which is this one without `axes`, and is `eager` in PyTorch."""
        result = self._copy(node, (), eager)
        kept = [1 if axis in axes else size for axis, size in enumerate(self._node.shape)]
        return result._reshaped(kept) if keepdim else result

    def _reduce(self, kind: str, dim: Dims, keepdim: bool) -> Tensor:
        axes = self._axes(dim)
        node = build.reduce(kind, self.node, axes)
        counts = kind == "sum" and node.dtype == I64
        return self._reduced(node, axes, keepdim, I64 if counts else self.place.eager_dtype)

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("min", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    def cumsum(self, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
        if dtype is not None:
            return self.to(dtype).cumsum(dim).to(dtype)
        totals = cumsum(self.solver, self.node, dim)
        return self._copy(totals, (), I64 if totals.dtype == I64 else None)

    def _truth(self, kind: str, dim: Dims, keepdim: bool) -> Tensor:
        """As in PyTorch, an empty `dim` reduces nothing, and bytes give bytes."""
        axes = [] if isinstance(dim, Sequence) and not dim else self._axes(dim)
        dtype = U8 if self.place.eager_dtype == U8 else BOOL
        node = build.reduce(kind, build.cast(self.node, BOOL), axes)
        return self._reduced(build.cast(node, dtype), axes, keepdim, dtype)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._truth("max", dim, keepdim)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._truth("min", dim, keepdim)

    # Selection

    def _position(self, kind: str, dim: int | None, keepdim: bool) -> Tensor:
        axes = selection.axes_to_search(self.solver, self._node, dim)
        return self._reduced(
            selection.position(self.solver, kind, self.node, axes), axes, keepdim, I64
        )

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._position("max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._position("min", dim, keepdim)

    def _extreme(self, kind: str, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
        if isinstance(dim, Tensor) and other is None:
            dim, other = None, dim
        if other is not None:
            if dim is not None or keepdim:
                raise FusewrightError(f"`{kind}` takes an axis or another tensor. Give only one.")
            return apply(kind, self, other)
        axes = selection.axes_to_search(self.solver, self._node, dim)
        # The extreme is one of the elements, so this cast rounds nothing.
        node = build.cast(build.reduce(kind, self.node, axes), self.place.dtype)
        values = self._reduced(node, axes, keepdim, self.place.eager_dtype)
        return values if dim is None else Extremes(values, self._position(kind, dim, keepdim))

    def max(self, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        """The largest element, the `Extremes` along an axis, or the larger of two tensors."""
        return self._extreme("max", dim, keepdim, other)

    def min(self, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        return self._extreme("min", dim, keepdim, other)

    def topk(
        self, k: int | Dim, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Extremes:
        """The result is sorted either way."""
        count = int(k) if isinstance(k, Dim) else k
        values, indices = top_k(self.solver, self.node, count, dim, largest)
        # Each value is one of the elements, so this cast rounds nothing.
        values = build.cast(values, self.place.dtype)
        return Extremes(self._copy(values, ()), self._copy(indices, (), I64))

    def gather(self, dim: int, index: Tensor) -> Tensor:
        solver, (table, at) = unwrap(self, index)
        return self._copy(gathers.elements(solver, table, dim, at), ())

    def take_along_dim(self, indices: Tensor, dim: int | None = None) -> Tensor:
        solver, (table, at) = unwrap(self, indices)
        return self._copy(gathers.broadcast_elements(solver, table, dim, at), ())

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        solver, (table, at) = unwrap(self, index)
        return self._copy(gathers.slices(solver, table, dim, at), ())

    # Scatter-add

    def _index_add(self, dim: int, index: Tensor, source: Tensor, alpha: Operand) -> IndexAdd:
        solver, (table, at, rows, factor) = unwrap(self, index, source, alpha)
        plain = not isinstance(alpha, Tensor | Dim) and alpha == 1
        return IndexAdd(solver, table, dim, at, rows, None if plain else factor)

    def index_add(self, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
        return self._copy(self._index_add(dim, index, source, alpha).whole(), ())

    def index_add_(self, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
        addition = self._index_add(dim, index, source, alpha)
        self.copy_(self._copy(addition.whole(), ()))
        if self.contents.is_argument and self.contents.version == 1 and not self.place.parent:
            self.contents.sparse_write = addition.as_scatter()
        return self

    def scatter_add(self, dim: int, index: Tensor, src: Tensor) -> Tensor:
        solver, (table, at, terms) = unwrap(self, index, src)
        return self._copy(scatter_add(solver, table, dim, at, terms), ())

    def scatter_add_(self, dim: int, index: Tensor, src: Tensor) -> Tensor:
        return self.copy_(self.scatter_add(dim, index, src))

    # Views

    def reshape(self, *shape: Any) -> Tensor:
        return self._view_or_copy(build.reshape(self.solver, self._node, sizes_of(shape)))

    def view(self, *shape: Any) -> Tensor:
        """With a dtype in place of a shape: the same bits, read as that type."""
        if len(shape) != 1 or not isinstance(shape[0], torch.dtype):
            return self._reshaped(sizes_of(shape))
        dtype = from_torch(shape[0], "The argument of `.view`")
        if dtype == self.place.dtype:
            return self
        return self._view(build.bitcast(self._node, dtype))

    def contiguous(self) -> Tensor:
        """Layout is the compiler's business, so this only decides who sees a later write."""
        return self._view_or_copy(None)

    def clone(self) -> Tensor:
        return self._copy(self.node, self.place.order, self.place.eager_dtype)

    def expand(self, *shape: Any) -> Tensor:
        wanted = sizes_of(shape)
        own = (*[-1] * (len(wanted) - self.ndim), *self._node.shape)
        full = tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=False))
        if any(self.solver.hint(size) < 0 for size in full):
            raise FusewrightError("A new axis of `expand` needs a size. Give one in place of -1.")
        view = build.stretch(self.solver, self._node, full)
        repeats = self.solver.resolve(sizes.product(full) - sizes.product(self._node.shape)) != 0
        return self._view(view) if repeats else self._reshaped(full)

    def permute(self, *dims: Any) -> Tensor:
        order = [build.axis_of(axis, self.ndim) for axis in sizes_of(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise FusewrightError(f"`permute` must name each of the {self.ndim} axes once.")
        return self._view(build.permute(self._node, order))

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
        listed = [] if isinstance(dim, Sequence) and not dim else self._axes(dim)
        gone = [axis for axis in listed if self.shape[axis] == 1]
        return self._reshaped([size for a, size in enumerate(self._node.shape) if a not in gone])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        shape = self._node.shape or (1,)
        first, last = (build.axis_of(axis, len(shape)) for axis in (start_dim, end_dim))
        if first > last:
            raise FusewrightError("`start_dim` comes after `end_dim`. Swap them.")
        flat = (*shape[:first], sizes.product(shape[first : last + 1]), *shape[last + 1 :])
        return self._view_or_copy(build.reshape(self.solver, self._node, flat))

    def unflatten(self, dim: int, sizes: Sequence[int | Dim]) -> Tensor:
        axis, shape = build.axis_of(dim, self.ndim), self._node.shape
        line = build.node("iota", (), I64, [shape[axis]])
        parts = build.reshape(self.solver, line, sizes_of([sizes])).shape
        return self._reshaped((*shape[:axis], *parts, *shape[axis + 1 :]))

    def split(
        self, split_size: int | Dim | Sequence[int | Dim], dim: int = 0
    ) -> tuple[Tensor, ...]:
        axis = build.axis_of(dim, self.ndim)
        parts = indexing.of_split(self.solver, self._node.shape[axis], split_size)
        return tuple(self._narrow(axis, part) for part in parts)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if not isinstance(chunks, int) or chunks < 1:
            raise FusewrightError(f"Cannot make {chunks} chunks. Give a positive integer.")
        whole, chunks = self.size(dim), int(chunks)
        length = whole // chunks
        return self.split([length] * chunks if whole % chunks == 0 else length + 1, dim)

    # Indexing

    def _sliced(self, axis: int, key: slice) -> Tensor:
        return self._narrow(axis, indexing.of_slice(self.solver, self._node.shape[axis], key))

    def _selected(self, axis: int, key: int | Dim) -> Tensor:
        kept = indexing.of_integer(self.solver, self._node.shape[axis], key)
        return self._narrow(axis, kept).squeeze(axis)

    def __getitem__(self, key: Any) -> Tensor:
        keys = key if isinstance(key, tuple) else (key,)
        skipped = self.ndim - sum(k is not None and k is not ... for k in keys)
        if skipped < 0 or sum(k is ... for k in keys) > 1:
            raise FusewrightError(f"Too many indices. Give at most {self.ndim}, and one `...`.")
        result, axis = self, 0
        tensors: dict[int, object] = {}
        for k in keys:
            if k is ...:
                axis += skipped
            elif k is None:
                result, axis = result.unsqueeze(axis), axis + 1
            elif isinstance(k, slice):
                result, axis = result._sliced(axis, k), axis + 1
            elif isinstance(k, torch.Tensor | Tensor):
                tensors[axis], axis = k, axis + 1
            elif isinstance(k, int | Dim) and not isinstance(k, bool):
                result = result._selected(axis, k)
            else:
                raise FusewrightError(
                    f"A {type(k).__name__} cannot be an index. Use integers, slices, `None`, `...` "
                    "and tensors of integers."
                )
        if not tensors:
            return result
        solver, (table, *indices) = unwrap(result, *tensors.values())
        by_axis = dict(zip(tensors, indices, strict=True))
        return result._copy(gathers.indexed(solver, table, by_axis), ())

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __reversed__(self) -> Iterator[Tensor]:
        """PyTorch flips the rows, which copies them."""
        return reversed(list(self.clone()))

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    # Rounding and writing

    def _can_hold(self, result: Tensor) -> bool:
        """Whether `x += y` writes. If PyTorch would refuse to, it means `x = x + y`."""
        if self.contents.is_argument:
            return True
        place = self.place
        repeats = any(
            n > 1 and not step for n, step in zip(place.hints, place.strides, strict=True)
        )
        repeats = (repeats and 0 not in place.hints) or place.node.op == "broadcast"
        same_shape = place.hints == result.place.hints
        return same_shape and not repeats and arithmetic.fits(result.place.dtype, place.dtype)

    def copy_(self, value: Operand) -> Tensor:
        """Round `value` to this tensor's type and write it there. Later reads see it."""
        solver, (old, source) = unwrap(self, value)
        # `mask * 3` is int32 here and int64 in PyTorch, so writing an int64 to it widens it.
        grows = (old.dtype, self.place.eager_dtype, source.dtype) == (I32, I64, I64)
        dtype = I64 if grows and not self.place.parent else old.dtype
        new = build.stretch(solver, build.cast(source, dtype), self._node.shape)
        self.contents.write(self.place.views, new)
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
        if target == self.place.dtype == self.place.eager_dtype:
            return self
        return self._copy(build.cast(self.node, target), self.place.order, target)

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
        captured = next(filter(is_real, args), None)
        if captured is not None:
            raise misuse.not_an_operand(captured)
        raise misuse.torch_function(getattr(func, "__name__", str(func)))


class Number(Tensor):
    """A Python float that was passed as an argument, or a number computed from such floats."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(scale, float)` must take the branch that it takes in PyTorch."""
        return {"float": float, "int": int, "bool": bool}[self._node.dtype.kind]

    def _can_hold(self, result: Tensor) -> bool:
        return False

    def __round__(self, *_: object) -> NoReturn:
        raise misuse.no_data()

    __trunc__ = __divmod__ = __rdivmod__ = __round__


class _TorchTensor(Tensor, torch.Tensor):  # type: ignore[misc, override]
    """The class of every traced tensor but a Number, so that it is a `torch.Tensor` too."""


def _missing(self: Tensor) -> NoReturn:
    """Hands the look-up of one of PyTorch's attributes on to `Tensor.__getattr__`."""
    raise AttributeError


for _name in set(dir(torch.Tensor)) - set(dir(Tensor)):
    if not _name.startswith("_"):
        setattr(_TorchTensor, _name, property(_missing))

_NO_DATA = torch.empty(0, device="meta")


def is_real(value: object) -> bool:
    """Whether `value` is a PyTorch tensor that is not traced."""
    return isinstance(value, torch.Tensor) and not isinstance(value, Tensor)
