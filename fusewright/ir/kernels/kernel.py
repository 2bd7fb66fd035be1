"""What every kind of kernel has, and the variants that scheduling gives it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from fusewright.ir import sizes
from fusewright.ir.kernels.access import ALIGNMENT, Access, Axes, Buffer, extent_of, names_of
from fusewright.ir.kernels.signature import Signature
from fusewright.ir.kernels.values import (
    Fill,
    Index,
    Load,
    MemoryOp,
    Reduce,
    ReducingLoad,
    Reduction,
    Store,
    Value,
    free_symbols,
    reachable,
)
from fusewright.ir.regions import EVERYWHERE, Extents, Region, evaluate_extents
from fusewright.ir.sizes import Shape, Size

_Kind = TypeVar("_Kind", bound=Value)


class Schedule(Protocol):
    """A dataclass of a backend's own, whose fields `explain` prints and tuning records store."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


@dataclass(frozen=True)
class Layout:
    """What a variant assumes of one access, so that it can use vectors or TMA.

    Each group of axes has one even stride. The first group is contiguous, and the pointer and the
    other strides are aligned. A load that turns out otherwise is repacked into the workspace by
    `copy`. Without a copy kernel, the call goes to the next variant.
    """

    groups: tuple[Axes, ...]
    copy: Kernel | None = None
    alignment: int = ALIGNMENT
    certain: bool = False
    """True if we allocate the buffer, so the layout needs no check at launch."""

    def expected(self, access: Access) -> bool:
        """Whether the layout holds if the buffer has its expected strides."""
        inner, *outer = (access.stride(group) for group in self.groups)
        start = sizes.substitute(access.offset, {a.name: 0 for g in self.groups for a in g})
        unit = self.alignment // access.buffer.dtype.size
        aligned = all(s is not None and sizes.divide(s, unit) is not None for s in (start, *outer))
        return aligned and (inner == 1 or not self.groups[0])


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. A launch takes the first variant whose conditions it meets."""

    schedule: Schedule
    layouts: tuple[Layout | None, ...]
    """One layout for each of the kernel's accesses. None accepts any strides."""
    regions: tuple[Region, ...] = EVERYWHERE
    """The sizes that the variant is meant for. It gives right results at any size."""
    n_multiple: int = 1
    """The variant only runs if this divides N."""
    gpu: str | None = None
    """The card that the variant was tuned on, and is only used on."""
    split: Split | None = None
    """If set, two other kernels run in this one's place, and `schedule` is the first one's."""

    @property
    def general(self) -> bool:
        """Whether the variant takes any strides and any N."""
        unconditional = all(not each or each.copy or each.certain for each in self.layouts)
        return unconditional and self.n_multiple == 1


class Split(NamedTuple):
    """How a variant shares a kernel's longest reduction among CTAs: see `Kernel.split`."""

    ranges: int
    partials: tuple[Variant, ...]
    """The variant of the first kernel, and a general one behind it if it has conditions."""
    finish: tuple[Variant, ...]


class Count(NamedTuple):
    """A symbol that a variant defines at launch, as `extent` over `grain`, rounded up."""

    symbol: str
    extent: Size
    grain: int
    most: int | None = None
    """A limit on its value."""

    def at(self, symbols: Mapping[str, int]) -> int:
        count = sizes.ceil_div(sizes.evaluate(self.extent, symbols), self.grain)
        return count if self.most is None else min(count, self.most)


@dataclass(frozen=True, eq=False)
class Kernel(ABC):
    """A body, and the groups of axes that a skeleton runs it over."""

    stores: tuple[Store, ...]
    variants: tuple[Variant, ...] = field(default=(), kw_only=True)
    skeleton: ClassVar[str]
    repacks_loads: ClassVar[bool] = False
    """True if a load that misses its layout is copied, so that no general variant is built."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stores", tuple(dict.fromkeys(self.stores)))

    @property
    @abstractmethod
    def domain(self) -> dict[str, Axes]:
        """The skeleton's groups of axes, by name and outermost first."""

    @property
    @abstractmethod
    def columns(self) -> Axes:
        """The innermost group of axes, along which threads take vectors."""

    @property
    @abstractmethod
    def extents(self) -> Extents:
        """The sizes that variants are chosen by. M counts the rows of all groups."""

    @property
    @abstractmethod
    def points(self) -> Size:
        """A size that is 0 if the skeleton has nothing to walk."""

    @abstractmethod
    def violations(self) -> Iterator[str]:
        """The rules of this kind of kernel that the body breaks."""

    @property
    def features(self) -> frozenset[str]:
        """What it needs that a template has only if its own `features` say so."""
        return frozenset()

    @cached_property
    def body(self) -> list[Value]:
        return reachable(self.stores)

    @cached_property
    def _found(self) -> dict[type, list[Any]]:
        return {}

    def find(self, kind: type[_Kind]) -> list[_Kind]:
        """The values of the body that are instances of `kind`."""
        if kind not in self._found:
            self._found[kind] = [value for value in self.body if isinstance(value, kind)]
        return self._found[kind]

    @property
    def loads(self) -> list[Load]:
        return self.find(Load)

    @cached_property
    def accesses(self) -> list[MemoryOp]:
        """The loads and then the stores, in the order of the launch arguments."""
        return [*self.loads, *self.stores]

    @cached_property
    def loops(self) -> list[Axes]:
        """The groups of axes that reductions and fills run over."""
        looping = (v for v in self.body if isinstance(v, Reduction | ReducingLoad | Fill))
        return list(dict.fromkeys(value.over for value in looping))

    @cached_property
    def axes(self) -> Axes:
        """Every axis that a loop of the kernel walks."""
        groups = (*self.domain.values(), *self.loops)
        return tuple(dict.fromkeys(axis for group in groups for axis in group))

    @cached_property
    def varies(self) -> dict[Value, frozenset[str]]:
        """The names of the axes along which each value of the body changes."""
        names = names_of(self.axes)
        return {value: used & names for value, used in free_symbols(self.body).items()}

    def varies_along(self, value: Value, axes: Axes) -> bool:
        return any(axis.name in self.varies[value] for axis in axes)

    def strided(self, op: MemoryOp) -> Axes:
        """The axes for which the launch passes a stride of `op`."""
        return op.access.among((*self.axes, *op.computed_axes))

    def copied_extents(self, load: MemoryOp) -> Shape:
        """How far along each axis of `strided` a repacking copy of `load` goes."""
        return tuple(axis.extent for axis in self.strided(load))

    def sizes_used(self) -> Iterator[Size]:
        """The sizes that the kernel's code evaluates. Its grid gives the number of partials."""
        yield from (axis.extent for axis in self.axes if axis not in self.partial_axes)
        yield from (bound for op in self.accesses for bound in op.access.mask)
        computed = (value for value in self.body if not isinstance(value, MemoryOp))
        yield from (sizes.symbol(name) for value in computed for name in value.mentions)

    @cached_property
    def signature(self) -> Signature:
        symbols = sizes.symbols(*self.sizes_used()) - names_of(self.axes)
        return Signature(tuple(map(self.strided, self.accesses)), tuple(sorted(symbols)))

    def once_per_launch(self, store: Store) -> bool:
        """Whether `store` belongs to no row, and so happens once however many rows there are."""
        return isinstance(store, Fill)

    @property
    def implicit_axes(self) -> Axes:
        """Axes that a stored value may vary along although its index does not."""
        return ()

    @property
    def group_count(self) -> Size:
        """The number of ragged groups that share M."""
        return 1

    @property
    def flops(self) -> Size:
        """The work of the tensor cores."""
        return 0

    def share_of_k(self, symbols: Mapping[str, int]) -> float:
        """How much of K a row's sum covers on average. An attention's mask may make it less."""
        return 1.0

    def flops_needed(self, symbols: Mapping[str, int]) -> int:
        return round(sizes.evaluate(self.flops, symbols) * self.share_of_k(symbols))

    @property
    def parts(self) -> int:
        """The accumulators for each column: two if a GEMM's epilogue is gated."""
        return 1

    def elements_touched(self, op: MemoryOp) -> Size:
        """How many elements `op` moves. A gather or a scatter moves one for each position."""
        if op.indirect:
            return extent_of(axis for axis in self.axes if axis.name in self.varies[op])
        return extent_of(op.access.among(self.axes))

    def elements_reached(self, op: MemoryOp, symbols: Mapping[str, int]) -> int:
        """The most elements that `op` can move in a launch at those sizes."""
        return sizes.evaluate(self.elements_touched(op), symbols)

    def traffic(self, ops: Iterable[MemoryOp], symbols: Mapping[str, int]) -> dict[Buffer, int]:
        """The bytes of each buffer that `ops` move, counting each element once."""
        moved: dict[Buffer, int] = {}
        for op in ops:
            if (buffer := op.buffer).role != "scalar":
                count = moved.get(buffer, 0) + self.elements_reached(op, symbols)
                moved[buffer] = min(count, sizes.evaluate(sizes.product(buffer.shape), symbols))
        return {buffer: count * buffer.dtype.size for buffer, count in moved.items()}

    def bytes_moved(self, symbols: Mapping[str, int]) -> int:
        """All that the kernel reads and writes."""
        return sum(sum(self.traffic(ops, symbols).values()) for ops in (self.loads, self.stores))

    def mask(self, op: MemoryOp) -> tuple[Size, ...]:
        """Sizes of which one is negative wherever `op` must not happen."""
        return op.access.mask

    @property
    def indexed_in_32_bits(self) -> tuple[Size, ...]:
        """The extents that the skeleton may count in 32 bits, which the launcher checks."""
        return ()

    @property
    def partial_axes(self) -> Axes:
        """The axes that number partial results. Their extents are symbols that `counts` defines."""
        return ()

    def counts(self, variant: Variant) -> list[Count]:
        """The extent of each of `partial_axes`. The finish of a split stores a single partial."""
        return [Count(str(axis.extent), 1, 1) for axis in self.partial_axes]

    def split(self, ranges: int) -> tuple[Kernel, Kernel] | None:
        """The same work as two kernels, if the longest reduction can be cut into so many `ranges`.

        The first stores a partial for each range. The second adds them in order and does the rest.
        """
        return None

    def steps(self, variant: Variant) -> list[Kernel]:
        """The scheduled kernels that run in this one's place, if `variant` is split."""
        if variant.split is None:
            return []
        kernels = self.split(variant.split.ranges)
        assert kernels is not None
        variants = variant.split.partials, variant.split.finish
        return [replace(k, variants=v) for k, v in zip(kernels, variants, strict=True)]

    def with_partial_axes(self, tag: str) -> Self:
        """This kernel with the `partial_axes` that it needs. `tag` keeps their symbols apart."""
        return self

    def partials_of(self, reduction: Reduce) -> Axes:
        """The axes that number the CTAs which share `reduction`. Empty if one CTA has it all."""
        return ()

    def with_totals(self, totals: Mapping[Load, Reduce], *, few: bool) -> Self | None:
        """This kernel reducing partials in place of those loads, if it would seldom repeat that."""
        return None

    def remappings(self) -> Iterator[Kernel]:
        """The same body with its axes in other groups of the domain."""
        return iter(())

    def extents_at(self, symbols: Mapping[str, int]) -> Extents:
        return evaluate_extents(self.extents, self.group_count, symbols)

    def untuned(self, size: Extents | float) -> Variant:
        """The cost model's choice if every access is aligned. One number stands for all sizes."""
        extents = size if isinstance(size, Extents) else Extents(size, size, size, size)
        meant = (v for v in self.variants if any(region.holds(extents) for region in v.regions))
        return next(variant for variant in meant if not variant.gpu)

    def structure(self) -> Hashable:
        """A key that is equal for kernels that differ only in their buffers, as layers do."""
        stand_ins: dict[Value, Value] = {}
        keys = []
        for number, value in enumerate(self.body):
            stand_ins[value] = _stand_in(number)
            plain = value.with_operands([stand_ins[operand] for operand in value.operands])
            if isinstance(plain, MemoryOp):
                plain = replace(plain, access=_anonymous(plain.access))
            keys.append(plain.key())
        return self.skeleton, *self.problem, *keys

    @property
    def problem(self) -> tuple[Hashable, ...]:
        """All that `structure` holds besides the body."""
        return tuple(self.domain.values())


@cache
def _stand_in(number: int) -> Value:
    return Index(number)


def _anonymous(access: Access) -> Access:
    """Without the buffer's name and length, and with a start that only tells its alignment."""
    buffer, start = access.buffer, sizes.constant_term(access.offset) % ALIGNMENT
    moves = (index - sizes.constant_term(index) for index in access.index)
    plain = Buffer("", buffer.dtype, buffer.shape[-1:], buffer.role, pitches=buffer.strides)
    return replace(access, buffer=plain, index=(*moves, start))
