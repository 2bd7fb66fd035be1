"""What every traced value has: a place in some contents, a shape and a type, and no data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import torch

from fusewright.frontend import build, misuse
from fusewright.frontend.active import active_solver
from fusewright.frontend.custom_gradients import (
    Edge,
    as_recorded,
    detached,
    is_training,
    with_edges,
    with_gradient_of,
)
from fusewright.frontend.dims import Dim, TracedShape, dim
from fusewright.frontend.mutation import Contents, Place
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import F32, I32, I64, DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size
from fusewright.torch_types import TO_TORCH, from_torch

Value: TypeAlias = "Proxy | Dim | float"
Dims: TypeAlias = int | Sequence[int] | None

DEVICE = torch.device("meta")
"""The device of every traced value, since one trace serves all. It is recognised by identity."""


def unwrap(*values: object) -> tuple[Solver, list[Node]]:
    """The nodes of traced values and Python numbers, and the trace that they belong to."""
    solvers = {v.solver for v in values if isinstance(v, Proxy | Dim) and v.solver.hints}
    if len(solvers) > 1:
        raise misuse.leaked()
    nodes = []
    for value in values:
        if isinstance(value, Proxy):
            nodes.append(value.node)
        elif isinstance(value, Dim):
            nodes.append(build.size_node(value.size))
        elif isinstance(value, int | float):
            nodes.append(build.constant(value))
        else:
            raise misuse.not_an_operand(value)
    return (solvers.pop() if solvers else active_solver()), nodes


@misuse.takes_pytorch_arguments
class Proxy:
    """The base of `Tensor` and of the classes that give it its methods."""

    def __init__(self, solver: Solver, value: Node | Place) -> None:
        """A node makes a tensor with storage of its own, and a Place makes a view."""
        solver.count()
        self.solver = solver
        if isinstance(value, Node):
            value = Place(Contents(solver, value, value.dtype), value)
        self._stand_for(as_recorded(value))

    def _stand_for(self, place: Place) -> None:
        self.place, self.contents, self._node = place, place.contents, place.node

    @property
    def node(self) -> Node:
        if self.contents.scatters:
            raise FusewrightError(
                "An argument cannot be used again after `scatter_rows` wrote to it. "
                "Use it before that, or in another call."
            )
        return self.place.read()

    def _at(self, place: Place) -> Self:
        """The tensor that stands for `place`."""
        raise NotImplementedError

    def _view(self, view: Node) -> Self:
        return self._at(self.place.through(view))

    def _copy(self, node: Node, order: tuple[int, ...], eager_dtype: DType | None = None) -> Self:
        contents = Contents(self.solver, node, eager_dtype or self.place.eager_dtype, order)
        return self._at(Place(contents, node))

    def _reshaped(self, shape: Sequence[Size]) -> Self:
        return self._view(build.reshape(self.solver, self._node, shape))

    def _axes(self, dim: Dims) -> list[int]:
        listed = range(self.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        return sorted({build.axis_of(axis, self.ndim) for axis in listed or range(self.ndim)})

    def __format__(self, specification: str) -> str:
        if specification:
            raise misuse.no_data()
        return repr(self)

    def __repr__(self) -> str:
        return f"Proxy(shape={self.shape}, dtype={self.dtype})"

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

    @property
    def device(self) -> torch.device:
        return DEVICE

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[build.axis_of(dim, self.ndim)]

    # Rounding and writing

    def copy_(self, value: Value) -> Self:
        """Round `value` to this tensor's type and write it there. Later reads see it."""
        solver, (old, source) = unwrap(self, value)
        # `mask * 3` is int32 here and int64 in PyTorch, so writing an int64 to it widens it.
        grows = (old.dtype, self.place.eager_dtype, source.dtype) == (I32, I64, I64)
        dtype = I64 if grows and not self.place.parent else old.dtype
        new = build.stretch(solver, build.cast(source, dtype), self._node.shape)
        self.contents.write(self.place.views, new)
        return self

    def to(self, dtype: torch.dtype) -> Self:
        """Round to `dtype`. Arithmetic in a fused function does not."""
        if isinstance(dtype, torch.Tensor | torch.device | str):
            return misuse.call_pytorch_method("to", self, dtype)  # type: ignore[no-any-return]
        target = from_torch(dtype, "The argument of `.to`")
        if target == self.place.dtype == self.place.eager_dtype:
            return self
        return self._copy(build.cast(self.node, target), self.place.order, target)

    def float(self) -> Self:
        return self.to(TO_TORCH[F32])

    # Gradients

    def detach(self) -> Self:
        return self._at(detached(self.place)) if is_training() else self

    def detach_(self) -> Self:
        self._stand_for(detached(self.place))
        return self

    def _with_gradient_of(self, surrogate: Callable[[], Proxy]) -> Self:
        """This new tensor, which is differentiated as if it were the surrogate."""
        return self._marked(with_gradient_of(self.node, lambda: surrogate().node))

    def _with_gradients(self, *shares: tuple[Value, Callable[[Self], Proxy]]) -> Self:
        """This new tensor, with a function from its cotangent to that of each of its sources."""

        def edge(source: Proxy, share: Callable[[Self], Proxy]) -> Edge:
            return Edge(source.node, lambda g: share(self._copy(g, (), g.dtype)).node)

        edges = (edge(source, share) for source, share in shares if isinstance(source, Proxy))
        return self._marked(with_edges(self.node, *edges))

    def _marked(self, mark: Node) -> Self:
        has_no_gradient = mark is self.node or not isinstance(self, torch.Tensor)
        return self if has_no_gradient else self._copy(mark, self.place.order)

    # What a value without data cannot do

    def __bool__(self) -> NoReturn:
        raise misuse.control_flow()

    def __index__(self) -> NoReturn:
        raise misuse.no_data()

    __int__ = __float__ = __index__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise misuse.no_data()
