"""An attention's operands and generated bodies, as an emitted module describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.backends.cute.attention.schedule import Schedule
from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.device.memory import Group, Memory
from fusewright.backends.cute.gemm.device.epilogue import FusedResult
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.prologue import Function, Source
from fusewright.ir.dtypes import DType


@dataclass(frozen=True)
class Operand:
    """Queries, keys or values. Each of them is a line of features."""

    features: Group
    dtype: DType
    guard: Function | None = field(default=None, kw_only=True)
    """A line is zeros unless this holds for it."""


@dataclass(frozen=True)
class Stored(Operand):
    """Its lines are copied as they are."""

    memory: Memory
    position: Function | None = None
    """For lines that are gathered, gives the position of one in `memory`."""
    by_tma: bool = False


@dataclass(frozen=True)
class Computed(Operand):
    """The producer's threads compute its elements, in runs of neighbouring features."""

    value: Function
    run: int
    vectors: Sequence[Source] = ()
    """The loads that bring all that a run needs in one access."""
    only_widens: bool = False
    """If so, what is not loaded is zero by itself."""


class ScoreBody(NamedTuple):
    value: Function
    scale: float
    """A positive factor of every score, which `value` leaves out."""
    per_query: Sequence[Function]
    """The parts of `value` that are the same for every key."""


class Shortcut(NamedTuple):
    """A cheaper body with the same scale, for the queries whose `condition` equals `holds`."""

    scores: ScoreBody
    condition: Function
    holds: bool


class Statistic:
    """An input of the epilogue that the softmax fills, with a value for each of a thread's rows."""

    rows: Sequence[Value]

    def get(self, subtile: Subtile) -> Values:
        return [[value] * len(subtile.columns) for value in self.rows]


@dataclass(kw_only=True)
class Attention(FusedResult):
    schedule: Schedule
    k: Group
    queries: Sequence[Operand]
    keys: Sequence[Operand]
    """As many as `queries`: one for each product that the scores use."""
    values: Operand
    scores: ScoreBody
    shortcut: Shortcut | None = None
    end: Function
    """Gives the end of the keys that a query sees."""
    first: Function | None = None
    statistics: Mapping[str, Statistic]
    registers: tuple[int, int] | None = None
    """Those of a producer thread and of a consumer thread, if they differ."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.k = self.k.narrowed()

    @property
    def bodies(self) -> list[ScoreBody]:
        return [self.shortcut.scores, self.scores] if self.shortcut else [self.scores]
