"""The methods of a traced tensor that reduce, select and scatter along its axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from fusewright.frontend import build, gathers, misuse, selection
from fusewright.frontend.custom_gradients import with_gradient_of
from fusewright.frontend.dims import Dim
from fusewright.frontend.prefix_sums import cumsum
from fusewright.frontend.proxy import Dims, Proxy, Value, unwrap
from fusewright.frontend.scatter_add import IndexAdd, scatter_add
from fusewright.frontend.top_k import top_k
from fusewright.ir.dtypes import BOOL, I64, U8, DType
from fusewright.ir.graph import Node


class Extremes(NamedTuple):
    """What `topk` returns, and `max` and `min` when they are given an axis."""

    values: Any
    indices: Any


@misuse.takes_pytorch_arguments
class Reductions(Proxy):
    def _reduced(self, node: Node, axes: Sequence[int], keepdim: bool, eager: DType) -> Self:
        """The tensor for `node`, which is this one without `axes`, and is `eager` in PyTorch."""
        result = self._copy(node, (), eager)
        kept = [1 if axis in axes else size for axis, size in enumerate(self._node.shape)]
        return result._reshaped(kept) if keepdim else result

    def _reduce(self, kind: str, dim: Dims, keepdim: bool) -> Self:
        axes = self._axes(dim)
        node = build.reduce(kind, self.node, axes)
        counts = kind == "sum" and node.dtype == I64
        return self._reduced(node, axes, keepdim, I64 if counts else self.place.eager_dtype)

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("sum", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("min", dim, keepdim)

    def cumsum(self, dim: int, *, dtype: torch.dtype | None = None) -> Self:
        if dtype is not None:
            return self.to(dtype).cumsum(dim).to(dtype)
        totals = cumsum(self.solver, self.node, dim)
        return self._copy(totals, (), I64 if totals.dtype == I64 else None)

    def _truth(self, kind: str, dim: Dims, keepdim: bool) -> Self:
        """As in PyTorch, an empty `dim` reduces nothing, and bytes give bytes."""
        axes = [] if isinstance(dim, Sequence) and not dim else self._axes(dim)
        dtype = U8 if self.place.eager_dtype == U8 else BOOL
        node = build.reduce(kind, build.cast(self.node, BOOL), axes)
        return self._reduced(build.cast(node, dtype), axes, keepdim, dtype)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._truth("max", dim, keepdim)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._truth("min", dim, keepdim)

    # Selection

    def _position(self, kind: str, dim: int | None, keepdim: bool) -> Self:
        axes = selection.axes_to_search(self.solver, self._node, dim)
        return self._reduced(
            selection.position(self.solver, kind, self.node, axes), axes, keepdim, I64
        )

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self._position("max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self._position("min", dim, keepdim)

    def _extremes(self, kind: str, dim: int | None, keepdim: bool) -> Any:
        axes = selection.axes_to_search(self.solver, self._node, dim)
        # The extreme is one of the elements, so this cast rounds nothing.
        node = build.cast(build.reduce(kind, self.node, axes), self.place.dtype)
        if dim is None:
            return self._reduced(node, axes, keepdim, self.place.eager_dtype)
        indices = self._position(kind, dim, keepdim)
        for axis in axes:
            node = self._chosen(node, axis, indices.node)
        return Extremes(self._reduced(node, axes, keepdim, self.place.eager_dtype), indices)

    def _chosen(self, values: Node, axis: int, indices: Node) -> Node:
        """`values`, whose gradient goes to the elements at `indices` and to no others that tie."""

        def gathered() -> Node:
            shape = list(self._node.shape)
            shape[axis] = values.shape[axis] if len(values.shape) == len(shape) else 1
            found = gathers.along(self.node, axis, build.reshape(self.solver, indices, shape))
            return build.reshape(self.solver, found, values.shape)

        return with_gradient_of(values, gathered)

    def topk(
        self, k: int | Dim, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Extremes:
        """The result is sorted either way."""
        count = int(k) if isinstance(k, Dim) else k
        values, indices = top_k(self.solver, self.node, count, dim, largest)
        # Each value is one of the elements, so this cast rounds nothing.
        values = build.cast(values, self.place.dtype)
        values = self._chosen(values, build.axis_of(dim, self.ndim), indices)
        return Extremes(self._copy(values, ()), self._copy(indices, (), I64))

    def gather(self, dim: int, index: Proxy) -> Self:
        solver, (table, at) = unwrap(self, index)
        return self._copy(gathers.elements(solver, table, dim, at), ())

    def take_along_dim(self, indices: Proxy, dim: int | None = None) -> Self:
        solver, (table, at) = unwrap(self, indices)
        return self._copy(gathers.broadcast_elements(solver, table, dim, at), ())

    def index_select(self, dim: int, index: Proxy) -> Self:
        solver, (table, at) = unwrap(self, index)
        return self._copy(gathers.slices(solver, table, dim, at), ())

    # Scatter-add

    def _index_add(self, dim: int, index: Proxy, source: Proxy, alpha: Value) -> IndexAdd:
        solver, (table, at, rows, factor) = unwrap(self, index, source, alpha)
        plain = not isinstance(alpha, Proxy | Dim) and alpha == 1
        return IndexAdd(solver, table, dim, at, rows, None if plain else factor)

    def index_add(self, dim: int, index: Proxy, source: Proxy, *, alpha: Value = 1) -> Self:
        return self._copy(self._index_add(dim, index, source, alpha).whole(), ())

    def index_add_(self, dim: int, index: Proxy, source: Proxy, *, alpha: Value = 1) -> Self:
        addition = self._index_add(dim, index, source, alpha)
        self.copy_(self._copy(addition.whole(), ()))
        if self.contents.is_argument and self.contents.version == 1 and not self.place.parent:
            self.contents.sparse_write = addition.as_scatter()
        return self

    def scatter_add(self, dim: int, index: Proxy, src: Proxy) -> Self:
        solver, (table, at, terms) = unwrap(self, index, src)
        return self._copy(scatter_add(solver, table, dim, at, terms), ())

    def scatter_add_(self, dim: int, index: Proxy, src: Proxy) -> Self:
        return self.copy_(self.scatter_add(dim, index, src))
