"""How the producer brings each of an attention's queries, keys and values: copied, or computed."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from fusewright.backends.cute.attention.schedule import padded
from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.backends.vectors import contiguous_along, position_varies
from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, F16, F32, FP8, I8, U8, DType
from fusewright.ir.kernels import (
    AttentionKernel,
    Axes,
    Const,
    Layout,
    Load,
    Operand,
    Scores,
    Value,
    columns_sharing,
    extent_of,
)

_MOST_BATCH_AXES = 3
"""A tensor map has five axes."""
_SHORT_RUN, _LONG_RUN = 8, 16
_BYTES = *FP8, I8, U8


def _holds(wide: DType, narrow: DType) -> bool:
    return (
        wide == narrow
        or (wide in (BF16, F16, F32) and narrow in _BYTES)
        or (wide == F32 and narrow in (BF16, F16))
    )


def _is_zero(value: Value) -> bool:
    while value.op == "cast":
        (value,) = value.operands
    return isinstance(value, Const) and value.value == 0


class Lines:
    """One operand, as lines of `features` along the axes `across`."""

    def __init__(
        self, kernel: AttentionKernel, operand: Operand, across: Axes, features: Axes, raw: bool
    ) -> None:
        """With `raw`, 8-bit elements may be copied too, since the consumers widen them."""
        self.kernel, self.across, self.features, self.raw = kernel, across, features, raw
        self.dtype, self.width = operand.dtype, sizes.estimate(extent_of(features))
        self.guard: Value | None = None
        """A line is zeros unless this holds for it."""
        self.value = self._unwrapped(operand.body)
        """An element where the guard holds, before its rounding to `dtype`."""

    def _unwrapped(self, body: Value) -> Value:
        """Without a `where` that zeros whole lines, and without the casts that change nothing."""
        value, casts = body, []
        while value.op == "cast" or (self._is_guarded(value) and not self.guard):
            if value.op == "cast":
                casts.append(value.dtype)
            else:
                self.guard = value.operands[0]
            value = value.operands[value.op == "select"]
        rounds_once = value.dtype == F32 and set(casts) <= {F32, self.dtype}
        if rounds_once or all(_holds(dtype, value.dtype) for dtype in casts):
            return value
        self.guard = None
        return body

    def _is_guarded(self, value: Value) -> bool:
        if value.op != "select" or self.kernel.varies_along(value.operands[0], self.features):
            return False
        return _is_zero(value.operands[2])

    @cached_property
    def stored(self) -> Load | None:
        """The load whose lines are copied as they are. If they are not aligned, it is repacked."""
        kernel, load = self.kernel, self.value
        if not isinstance(load, Load) or load.by_value:
            return None
        if load.dtype != self.dtype and not (self.raw and load.dtype in _BYTES):
            return None
        whole = self.features and load.access.among(self.features) == self.features
        if not whole or position_varies(kernel, load, self.features):
            return None
        expected = contiguous_along(kernel, load, self.features).expected(load.access)
        return load if expected or not (load.indirect or load.dtype in _BYTES) else None

    @cached_property
    def by_tma(self) -> bool:
        """Queries are few, and the heads that share a tile do not lie evenly."""
        kernel, load = self.kernel, self.stored
        if not load or load.indirect or self.guard or self.raw:
            return False
        if self.across != kernel.k or kernel.k[1:]:
            return False
        batch = load.access.among(kernel.batch)
        return bool(load.access.among(kernel.k)) and len(batch) <= _MOST_BATCH_AXES

    def sharing(self, value: Value) -> int:
        """The neighbouring features that share a value, or 0 if all do."""
        if not self.kernel.varies_along(value, self.features):
            return 0
        return columns_sharing(self.features, self.kernel.varies[value])

    def _vectors(self, run: int) -> dict[Load, Layout]:
        kernel, found = self.kernel, {}
        for load in Operand(self.value).loads if self.width % run == 0 else ():
            moving, every = load.access.among(self.features)[-1:], self.sharing(load)
            if not moving or position_varies(kernel, load, self.features) or every >= run:
                continue
            length, span = run // every * load.dtype.size, sizes.estimate(moving[0].extent) * every
            layout = replace(contiguous_along(kernel, load, moving), alignment=length)
            fits = run % every == span % run == 0 and length <= VECTOR_BYTES
            if fits and layout.expected(load.access):
                found[load] = layout
        return found

    @cached_property
    def run(self) -> int:
        """The features that a thread computes together. Narrow loads need more to fill a vector."""
        long, short = self._vectors(_LONG_RUN), self._vectors(_SHORT_RUN)
        return _LONG_RUN if long and len(long) == len(short) else _SHORT_RUN

    @cached_property
    def layouts(self) -> dict[Load, Layout]:
        if self.stored:
            return {self.stored: contiguous_along(self.kernel, self.stored, self.features)}
        return self._vectors(self.run)

    @property
    def line_bytes(self) -> int:
        """In shared memory."""
        return padded(self.width) * (self.stored or self).dtype.size

    @property
    def bytes_read(self) -> float:
        """For each line."""
        loads = (load for load in Operand(self.value).loads if self.sharing(load))
        return sum(self.width / self.sharing(load) * load.dtype.size for load in loads)


class Operands:
    def __init__(self, kernel: AttentionKernel, *, raw_cache: bool = False) -> None:
        products = [scores.product for scores in kernel.find(Scores)]
        self.queries = [Lines(kernel, a, kernel.m, k, False) for a, _, k in products]
        self.keys = [Lines(kernel, b, kernel.k, k, raw_cache) for _, b, k in products]
        self.values = Lines(kernel, kernel.values, kernel.k, kernel.n, raw_cache)
        self.cache = [*self.keys, self.values]
        self.all = [*self.queries, *self.cache]
