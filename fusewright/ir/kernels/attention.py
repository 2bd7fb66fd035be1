"""The attention kernel: a GEMM whose A is the exponential of scores, around an online maximum.

M counts queries, K keys, and N the features of a value. So it has a GEMM's epilogue. Its scores are
a generated body over one or more products of queries and keys, and are never in memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self, cast

from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, F32, I64, DType
from fusewright.ir.kernels.access import Access, Axes, Axis, Buffer, extent_of, position
from fusewright.ir.kernels.dot import Dot, Operand, Product
from fusewright.ir.kernels.gemm import GemmKernel
from fusewright.ir.kernels.index_arithmetic import sampled
from fusewright.ir.kernels.kernel import Kernel
from fusewright.ir.kernels.row import RowKernel
from fusewright.ir.kernels.values import (
    BlockReduce,
    Const,
    Fill,
    Index,
    Load,
    MemoryOp,
    Pair,
    Pointwise,
    Reduce,
    Reduction,
    Store,
    Unpair,
    Value,
    rebuild,
)
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size

_KEYS_IN_A_STEP = 64
"""A split gives each range a multiple of this many keys."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Value):
    """One query times one key, summed over the features of a head."""

    product: Product
    op: ClassVar[str] = "scores"
    dtype: ClassVar[DType] = F32

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.product.a.body, self.product.b.body

    def with_operands(self, operands: Sequence[Value]) -> Self:
        query, key = map(Operand, operands)
        return replace(self, product=Product(query, key, self.product.k))

    @property
    def binds(self) -> Axes:
        return self.product.k


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Dot):
    """The sum over keys of exp(A - maximum), rounded to the type of B, times B.

    Only the keys from `first` up to `end` count, and B may hold anything at keys that no query of
    the tile counts. The maximum is that of the row, or 0 if it has no finite score. A kernel may
    round around the maximum so far, and rescale its sums.
    """

    first: Value = field(kw_only=True)
    end: Value = field(kw_only=True)
    op: ClassVar[str] = "attention"

    @property
    def starts_at_zero(self) -> bool:
        """Whether every query's range of keys is known to start with the first key."""
        return isinstance(self.first, Const) and self.first.value <= 0

    @property
    def _streamed(self) -> tuple[Value, ...]:
        return *super()._streamed, self.first, self.end

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(super().with_operands(operands), first=operands[-2], end=operands[-1])


@dataclass(frozen=True, eq=False, repr=False)
class Statistic(Value):
    """For each query, the "max" of the scores, or the "sum" of the unrounded exponentials."""

    kind: str
    attention: Value
    over: Axes = ()
    """The axes of N, along which it does not vary."""
    op: ClassVar[str] = "statistic"
    dtype: ClassVar[DType] = F32

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.attention,)

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, attention=operands[0])

    @property
    def binds(self) -> Axes:
        return self.over


def _op(name: str, *operands: Value) -> Value:
    return Pointwise(name, operands, BOOL if name == "eq" else operands[-1].dtype)


@dataclass(frozen=True, eq=False)
class AttentionKernel(GemmKernel):
    ranges: int = 1
    """In the first kernel of a split, how many CTAs share the keys of each query."""
    skeleton: ClassVar[str] = "attention"

    @property
    def attention(self) -> Attention:
        return cast(Attention, self.dots[0])

    @property
    def values(self) -> Operand:
        return self.products[0].b

    @property
    def operand_dtype(self) -> DType:
        return self.values.dtype

    @cached_property
    def prologues(self) -> list[Operand]:
        """Queries, keys and values. Each may be computed or gathered."""
        return [*(x for each in self.find(Scores) for x in each.product[:2]), self.values]

    @property
    def features(self) -> frozenset[str]:
        return frozenset()

    @property
    def head_extent(self) -> Size:
        """The features that a query and a key have, in all products."""
        return sizes.total(extent_of(scores.binds) for scores in self.find(Scores))

    @cached_property
    def loops(self) -> list[Axes]:
        return list(dict.fromkeys([*super().loops, *(x.binds for x in self.find(Scores))]))

    @property
    def problem(self) -> tuple[Hashable, ...]:
        return *super().problem, self.ranges

    def is_bare_operand(self, op: MemoryOp) -> bool:
        return False

    @property
    def flops(self) -> Size:
        """With every key."""
        queries = sizes.divide(extent_of((*self.batch, *self.m)), self.ranges) or 0
        return 2 * queries * self.k_extent * (self.head_extent + self.n_extent)

    def share_of_k(self, symbols: Mapping[str, int]) -> float:
        """All keys count if their range depends on data."""
        keys = sizes.evaluate(self.k_extent, symbols)
        bounds = self.attention.first, self.attention.end
        seen = [
            max(min(end, keys) - max(first, 0), 0)
            for first, end in sampled(bounds, (*self.batch, *self.m), symbols)
        ]
        return min(self.ranges * sum(seen) / (len(seen) * keys), 1.0) if seen and keys else 1.0

    def split(self, ranges: int) -> tuple[Kernel, Kernel] | None:
        """Each range of a query's keys has its own maximum, and the finish rescales them."""
        if self.ranges != 1 or any(map(self.find, (Reduction, Unpair, Fill))):
            return None
        part, rows = Axis("split", ranges), (*self.batch, *self.m)

        def place(name: str, columns: Axes) -> Access:
            groups = (part,), rows, *filter(None, [columns])
            buffer = Buffer(name, F32, tuple(map(extent_of, groups)), "temporary")
            return Access(buffer, tuple(map(position, groups)))

        places = place("partials", self.n), place("maxima", ()), place("totals", ())
        own = self._within(part)
        values = own, *(Statistic(kind, own, self.n) for kind in ("max", "sum"))
        stores = tuple(map(Store, places, values))
        partials = AttentionKernel(stores, self.m, self.n, (*self.batch, part), ranges=ranges)
        return partials, RowKernel(
            self._finished(part, *map(Load, places)), (*rows, *self.n), (part,)
        )

    def _within(self, part: Axis) -> Attention:
        """The attention over one of `part`'s equal ranges of each query's own keys."""
        whole, step = self.attention, Const(_KEYS_IN_A_STEP, I64)
        first, end = (
            _op("max", whole.first, Const(0, I64)),
            _op("min", whole.end, Index(self.k_extent)),
        )
        in_all = Index(part.extent * _KEYS_IN_A_STEP)
        steps = _op(
            "neg", _op("floordiv", _op("min", _op("sub", first, end), Const(0, I64)), in_all)
        )
        length = _op("mul", steps, step)
        start = _op("add", first, _op("mul", length, Index(part.symbol)))
        return replace(whole, first=start, end=_op("min", _op("add", start, length), end))

    def _finished(self, part: Axis, sums: Load, maxima: Load, totals: Load) -> tuple[Store, ...]:
        top = Reduce("max", (part,), maxima)
        is_empty = _op("eq", top, Const(identity("max", F32), F32))
        weight = _op("exp", _op("sub", maxima, _op("select", is_empty, Const(0.0, F32), top)))
        whole, total = (Reduce("sum", (part,), _op("mul", x, weight)) for x in (sums, totals))

        def rule(value: Value) -> Value:
            if isinstance(value, Statistic):
                return top if value.kind == "max" else total
            return whole if isinstance(value, Attention) else value

        return rebuild(self.stores, rule)

    def violations(self) -> Iterator[str]:
        if len(self.dots) != 1 or self.boundaries or self.unpadded or self.find(Pair):
            yield "an attention has one set of sums, with the same work in all of their columns"
            return
        attention, values = self.attention, self.values.body
        for query, key in (scores.operands for scores in self.find(Scores)):
            if self.varies_along(query, self.k) or self.varies_along(key, self.m):
                yield "each score must be the product of its own query and its own key"
        if self.varies_along(self.products[0].a.body, self.n) or self.varies_along(values, self.m):
            yield "scores must not vary along N, nor values along M"
        if any(self.varies_along(x, (*self.k, *self.n)) for x in (attention.first, attention.end)):
            yield "a range of keys belongs to a whole query"
        if self.find(Reduce) or any(set(x.over) & set(self.m) for x in self.find(BlockReduce)):
            yield "an attention's epilogue can only reduce within a head"
        yield from self._reduction_violations()
