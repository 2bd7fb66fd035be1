"""The values of a kernel's body, which is the scalar computation at one point of its axes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar, cast

from fusewright.ir import sizes
from fusewright.ir.dtypes import I64, DType
from fusewright.ir.errors import Origin
from fusewright.ir.graph import postorder
from fusewright.ir.kernels.access import Access, Axes, Axis, Buffer, names_of
from fusewright.ir.sizes import Size

_Root = TypeVar("_Root", bound="Value")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a body. Values are compared by identity, and `rebuild` merges equal ones."""

    origin: Origin | None = field(default=None, kw_only=True)

    if TYPE_CHECKING:  # Each subclass has these two as a field, a constant or a property.

        @property
        def op(self) -> str: ...

        @property
        def dtype(self) -> DType: ...

    def __repr__(self) -> str:
        return f"{self.op}: {self.dtype}"

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return self

    def substituted(self, values: Mapping[str, Size]) -> Self:
        """This node with other expressions for the axes that it mentions. Operands stay."""
        return self

    @property
    def mentions(self) -> frozenset[str]:
        """The symbols on which this node depends directly."""
        return frozenset()

    @property
    def binds(self) -> Axes:
        """The axes that this node removes, so that its result does not vary along them."""
        return ()

    @property
    def widens(self) -> bool:
        """Whether this is a cast to the type in which a register holds its operand anyway."""
        return self.op == "cast" and self.dtype == self.operands[0].dtype.wide

    def key(self) -> Hashable:
        """A key that is equal for nodes that compute the same thing from the same operands."""
        contents = (getattr(self, f.name) for f in fields(self) if f.name != "origin")
        return type(self).__name__, *contents


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    value: bool | int | float
    dtype: DType = field()
    op: ClassVar[str] = "const"

    def key(self) -> Hashable:
        # As floats, 0.0 equals -0.0 and NaN equals nothing.
        return Const, self.dtype, self.value.hex() if isinstance(self.value, float) else self.value


@dataclass(frozen=True, eq=False, repr=False)
class Index(Value):
    """A size, which may mention axes, as a number to compute with."""

    value: Size
    op: ClassVar[str] = "index"
    dtype: ClassVar[DType] = I64

    def substituted(self, values: Mapping[str, Size]) -> Self:
        return replace(self, value=sizes.substitute(self.value, values))

    @property
    def mentions(self) -> frozenset[str]:
        return frozenset(sizes.symbols(self.value))


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Value):
    """One of the Graph's pointwise ops, on scalars."""

    op: str = field()
    inputs: tuple[Value, ...] = field()
    dtype: DType = field()

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs

    @property
    def operand(self) -> Value:
        (only,) = self.inputs
        return only

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, inputs=tuple(operands))


@dataclass(frozen=True)
class Indirect:
    """The coordinate of a gather or a scatter: in the access's index, `axis` is `position`."""

    axis: Axis
    position: Value


@dataclass(frozen=True, eq=False, repr=False)
class MemoryOp(Value):
    """A load or a store. Each has its own address and strides among the launch arguments."""

    access: Access
    indirect: Indirect | None = field(default=None, kw_only=True)

    @property
    def buffer(self) -> Buffer:
        return self.access.buffer

    @property
    def positions(self) -> tuple[Value, ...]:
        """The computed coordinate, if there is one."""
        return (self.indirect.position,) if self.indirect else ()

    @property
    def computed_axes(self) -> Axes:
        """The axes of the index whose coordinates come from no loop."""
        return (self.indirect.axis,) if self.indirect else ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.positions

    def with_operands(self, operands: Sequence[Value]) -> Self:
        if self.indirect is None:
            return self
        return replace(self, indirect=Indirect(self.indirect.axis, operands[-1]))

    def substituted(self, values: Mapping[str, Size]) -> Self:
        return replace(self, access=self.access.substituted(values))

    @property
    def mentions(self) -> frozenset[str]:
        return frozenset(sizes.symbols(*self.access.index)) - names_of(self.computed_axes)


@dataclass(frozen=True, eq=False, repr=False)
class Load(MemoryOp):
    """One element of a buffer. Where the access is masked, the value is undefined."""

    op: ClassVar[str] = "load"

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def by_value(self) -> bool:
        """True for a Python float, which the launch passes in place of an address."""
        return self.buffer.role == "scalar"


@dataclass(frozen=True, eq=False, repr=False)
class ReducingLoad(Load):
    """The total of the partials that an earlier kernel stored along the axes `over`."""

    kind: str
    over: Axes

    @property
    def binds(self) -> Axes:
        return self.over


@dataclass(frozen=True, eq=False, repr=False)
class Store(MemoryOp):
    """Writes `value`. A scatter skips the points whose position is negative."""

    value: Value
    op: ClassVar[str] = "store"

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value, *self.positions)

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(super().with_operands(operands), value=operands[0])


@dataclass(frozen=True, eq=False, repr=False)
class Fill(Store):
    """A store over axes of its own, which spare threads do once a launch, such as padding."""

    over: Axes

    @property
    def binds(self) -> Axes:
        return self.over


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Value):
    """`term` reduced over some axes. `kind` is one of `ops.REDUCTIONS`."""

    kind: str
    over: Axes
    term: Value

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.term,)

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, term=operands[0])

    @property
    def binds(self) -> Axes:
        return self.over


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Reduction):
    """Any reduction of a row kernel. In a GEMM it crosses tiles, and can only be stored."""

    op: ClassVar[str] = "reduce"


@dataclass(frozen=True, eq=False, repr=False)
class BlockReduce(Reduction):
    """In a GEMM, a reduction over trailing axes of M and N whose blocks each lie in one tile."""

    op: ClassVar[str] = "block_reduce"


@dataclass(frozen=True, eq=False, repr=False)
class Pair(Value):
    """`first` where `axis`, which has two points, is 0, and `second` where it is 1."""

    axis: Axis
    first: Value
    second: Value
    op: ClassVar[str] = "pair"

    @property
    def dtype(self) -> DType:
        return self.first.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.first, self.second

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, first=operands[0], second=operands[1])

    @property
    def mentions(self) -> frozenset[str]:
        return frozenset({self.axis.name})


@dataclass(frozen=True, eq=False, repr=False)
class Unpair(Value):
    """`value` at the point where `axis`, which has two points, is `part`."""

    value: Value
    axis: Axis
    part: int
    op: ClassVar[str] = "unpair"

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, value=operands[0])

    @property
    def binds(self) -> Axes:
        return (self.axis,)


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The values that `roots` need, each after its operands."""
    return postorder(roots, lambda value: value.operands)


def rebuild(
    roots: Sequence[_Root], rule: Callable[[Value], Value] = lambda value: value
) -> tuple[_Root, ...]:
    """Copy a body from its leaves up through `rule`, merging the values that come out equal."""
    unique: dict[Hashable, Value] = {}
    merged: dict[Value, Value] = {}
    rebuilt: dict[Value, Value] = {}

    def over(value: Value, table: Mapping[Value, Value]) -> Value:
        operands = tuple(table[operand] for operand in value.operands)
        return value if operands == value.operands else value.with_operands(operands)

    for value in reachable(roots):
        result = rule(over(value, rebuilt))
        for made in postorder([result], lambda v: () if v in merged else v.operands):
            if made not in merged:
                copy = over(made, merged)
                copy = unique.setdefault(copy.key(), copy)
                merged[made] = merged[copy] = copy
        rebuilt[value] = merged[result]
    return tuple(cast(_Root, rebuilt[root]) for root in roots)


def free_symbols(body: Sequence[Value]) -> dict[Value, frozenset[str]]:
    """The symbols on which each value depends. `body` lists operands before their users."""
    free: dict[Value, frozenset[str]] = {}
    for value in body:
        used = value.mentions.union(*(free[operand] for operand in value.operands))
        free[value] = used - names_of(value.binds)
    return free


def buffers_of(ops: Iterable[MemoryOp]) -> KeysView[Buffer]:
    """The buffers that `ops` touch, as a set that keeps their order."""
    return dict.fromkeys(op.buffer for op in ops).keys()
