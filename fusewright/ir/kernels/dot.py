"""The accumulators of a GEMM, and the operands that feed its mainloop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias, cast

from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.kernels.access import Axes, Axis
from fusewright.ir.kernels.values import Load, Value, reachable
from fusewright.ir.sizes import Size

Side: TypeAlias = Literal["a", "b"]
SIDES: tuple[Side, Side] = "a", "b"


@dataclass(frozen=True, eq=False, repr=False)
class Scales(Load):
    """The block scales of one operand. The index mentions `mn_block` and `k_block`."""

    side: Side
    block: tuple[int, int]
    """The extent of a block along M or N, and along K."""
    mn_block: Axis
    """Counts blocks along M or N: it is `mn // block[0]`."""
    k_block: Axis
    """Counts blocks along K: it is the flat K coordinate `// block[1]`."""
    mn: Size | None
    """The operand's row (A) or column (B) at each point, or None if all have the same scales."""
    codes: tuple[str, str] | None = None
    """The types that the bytes of the operand and of the scales stand for, if the MMA decodes."""
    swizzled: bool = False
    """True if `k_block` is instead the scale's place in the tensor cores' swizzled layout."""

    def blocks_in(self, k: int) -> int | None:
        """How far `k_block` moves over `k` elements, or None if it moves unevenly after them."""
        # The MMA reads its scales four at a time, and each four start 512 swizzled bytes.
        count, rest = divmod(k, self.block[1])
        if rest or (self.codes and count % 4):
            return None
        return count // 4 * 512 if self.swizzled else count

    @property
    def computed_axes(self) -> Axes:
        return self.mn_block, self.k_block

    @property
    def mentions(self) -> frozenset[str]:
        return super().mentions | sizes.symbols(self.mn or 0)

    def substituted(self, values: Mapping[str, Size]) -> Self:
        mn = None if self.mn is None else sizes.substitute(self.mn, values)
        return replace(super().substituted(values), mn=mn)


@dataclass(frozen=True, eq=False, repr=False)
class Offsets(Load):
    """Group g of the batch owns the range of M, or of K, from offsets[g] up to offsets[g + 1]."""


class Operand(NamedTuple):
    body: Value
    """One element: a bare load, or a prologue of loads, gathers and pointwise ops."""
    scales: Scales | None = None

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @property
    def is_bare(self) -> bool:
        return isinstance(self.body, Load) and not self.body.indirect

    @property
    def load(self) -> Load:
        """The body of an operand that has no prologue."""
        assert isinstance(self.body, Load)
        return self.body

    @property
    def loads(self) -> list[Load]:
        return [value for value in reachable([self.body]) if isinstance(value, Load)]


class Product(NamedTuple):
    """The sum of a * b over the axes `k`."""

    a: Operand
    b: Operand
    k: Axes

    def operand(self, side: Side) -> Operand:
        return self.a if side == "a" else self.b

    @property
    def scales(self) -> list[Scales]:
        return [x.scales for x in (self.a, self.b) if x.scales]


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Value):
    """One set of accumulators, which holds the sum of its products."""

    products: tuple[Product, ...]
    dtype: DType = field()
    offsets: Offsets | None = None
    """With offsets M is ragged, and rows that belong to no group are zero."""
    factor: Value | None = None
    """A constant or a scalar argument that scales the first product, before others are added."""
    k_range: tuple[Offsets, ...] = ()
    """With a first and an end, K is ragged. Both are clamped to K, and only that range counts."""
    op: ClassVar[str] = "dot"

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self._streamed, self.factor) if self.factor else self._streamed

    @property
    def _streamed(self) -> tuple[Value, ...]:
        values = [x for each in self.products for x in (each.a.body, each.b.body, *each.scales)]
        return *values, *filter(None, [self.offsets]), *self.k_range

    @property
    def loads(self) -> list[Load]:
        return [value for value in reachable(self._streamed) if isinstance(value, Load)]

    def with_operands(self, operands: Sequence[Value]) -> Self:
        new = dict(zip(self.operands, operands, strict=True))

        def moved(old: Operand) -> Operand:
            return Operand(new[old.body], old.scales and cast(Scales, new[old.scales]))

        products = tuple(Product(moved(a), moved(b), k) for a, b, k in self.products)
        offsets = self.offsets and cast(Offsets, new[self.offsets])
        factor = self.factor and new[self.factor]
        k_range = tuple(cast(Offsets, new[bound]) for bound in self.k_range)
        return replace(self, products=products, offsets=offsets, factor=factor, k_range=k_range)

    @property
    def binds(self) -> Axes:
        return tuple(axis for product in self.products for axis in product.k)

    @property
    def columns(self) -> range | None:
        """The segment that has this B to itself, or None if B covers all of N."""
        return next(filter(None, (load.access.columns for load in self.products[0].b.loads)), None)
