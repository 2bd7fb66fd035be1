"""The views of a traced tensor, and its indexing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch

from fusewright.frontend import build, gathers, indexing, misuse
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.aliasing import Choice
from fusewright.frontend.dims import Dim, sizes_of
from fusewright.frontend.proxy import Dims, Proxy, Value, unwrap
from fusewright.ir import sizes
from fusewright.ir.dtypes import I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.torch_types import from_torch


@misuse.takes_pytorch_arguments
class Views(Proxy):
    def _view_or_copy(self, view: Node | None) -> Self:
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

    def _narrow(self, axis: int, kept: indexing.Range) -> Self:
        return self._view(build.narrow(self._node, axis, *kept))

    def reshape(self, *shape: Any) -> Self:
        return self._view_or_copy(build.reshape(self.solver, self._node, sizes_of(shape)))

    def view(self, *shape: Any) -> Self:
        """With a dtype in place of a shape: the same bits, read as that type."""
        if len(shape) != 1 or not isinstance(shape[0], torch.dtype):
            return self._reshaped(sizes_of(shape))
        dtype = from_torch(shape[0], "The argument of `.view`")
        if dtype == self.place.dtype:
            return self
        return self._view(build.bitcast(self._node, dtype))

    def contiguous(self) -> Self:
        """Layout is the compiler's business, so this only decides who sees a later write."""
        return self._view_or_copy(None)

    def clone(self) -> Self:
        return self._copy(self.node, self.place.order, self.place.eager_dtype)

    def expand(self, *shape: Any) -> Self:
        wanted = sizes_of(shape)
        own = (*[-1] * (len(wanted) - self.ndim), *self._node.shape)
        full = tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=False))
        if any(self.solver.hint(size) < 0 for size in full):
            raise FusewrightError("A new axis of `expand` needs a size. Give one in place of -1.")
        view = build.stretch(self.solver, self._node, full)
        repeats = self.solver.resolve(sizes.product(full) - sizes.product(self._node.shape)) != 0
        return self._view(view) if repeats else self._reshaped(full)

    def permute(self, *dims: Any) -> Self:
        order = [build.axis_of(axis, self.ndim) for axis in sizes_of(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise FusewrightError(f"`permute` must name each of the {self.ndim} axes once.")
        return self._view(build.permute(self._node, order))

    def transpose(self, dim0: int, dim1: int) -> Self:
        a, b = build.axis_of(dim0, self.ndim), build.axis_of(dim1, self.ndim)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Self:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    def unsqueeze(self, dim: int) -> Self:
        axis, shape = build.axis_of(dim, self.ndim + 1), self._node.shape
        return self._reshaped((*shape[:axis], 1, *shape[axis:]))

    def squeeze(self, dim: Dims = None) -> Self:
        listed = [] if isinstance(dim, Sequence) and not dim else self._axes(dim)
        gone = [axis for axis in listed if self.shape[axis] == 1]
        return self._reshaped([size for a, size in enumerate(self._node.shape) if a not in gone])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape = self._node.shape or (1,)
        first, last = (build.axis_of(axis, len(shape)) for axis in (start_dim, end_dim))
        if first > last:
            raise FusewrightError("`start_dim` comes after `end_dim`. Swap them.")
        flat = (*shape[:first], sizes.product(shape[first : last + 1]), *shape[last + 1 :])
        return self._view_or_copy(build.reshape(self.solver, self._node, flat))

    def unflatten(self, dim: int, sizes: Sequence[int | Dim]) -> Self:
        axis, shape = build.axis_of(dim, self.ndim), self._node.shape
        line = build.node("iota", (), I64, [shape[axis]])
        parts = build.reshape(self.solver, line, sizes_of([sizes])).shape
        return self._reshaped((*shape[:axis], *parts, *shape[axis + 1 :]))

    def split(self, split_size: int | Dim | Sequence[int | Dim], dim: int = 0) -> tuple[Self, ...]:
        axis = build.axis_of(dim, self.ndim)
        parts = indexing.of_split(self.solver, self._node.shape[axis], split_size)
        return tuple(self._narrow(axis, part) for part in parts)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        if not isinstance(chunks, int) or chunks < 1:
            raise FusewrightError(f"Cannot make {chunks} chunks. Give a positive integer.")
        whole, chunks = self.size(dim), int(chunks)
        length = whole // chunks
        return self.split([length] * chunks if whole % chunks == 0 else length + 1, dim)

    # Indexing

    def _sliced(self, axis: int, key: slice) -> Self:
        return self._narrow(axis, indexing.of_slice(self.solver, self._node.shape[axis], key))

    def _selected(self, axis: int, key: int | Dim) -> Self:
        kept = indexing.of_integer(self.solver, self._node.shape[axis], key)
        return self._narrow(axis, kept).squeeze(axis)

    def __getitem__(self, key: Any) -> Self:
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
            elif isinstance(k, torch.Tensor | Proxy):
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

    def __setitem__(self, key: Any, value: Value) -> None:
        if any(isinstance(k, Proxy) for k in (key if isinstance(key, tuple) else (key,))):
            raise FusewrightError(
                "To write rows by index, use `fw.scatter_rows(dst, index, value)`."
            )
        self[key].copy_(value)

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __reversed__(self) -> Iterator[Self]:
        """PyTorch flips the rows, which copies them."""
        rows = self.clone()
        return (rows[row] for row in reversed(range(len(rows))))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()
