"""The JSON of a bundle's manifest. It is a stored format, so a change needs a new version.

The names of fields are those in the file. Each size is text, as `sizes.parse` reads it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, field

from fusewright.ir.regions import Range, Region

FORMAT = "fusewright-bundle"
VERSION = 3

Limits: TypeAlias = dict[Annotated[str, Meta(pattern="^(m|n|k|batch)$")], Range]
"""A `Region`, without the ranges that hold every size."""
Axes: TypeAlias = list[tuple[str, str]]
"""The name and the extent of each axis."""
_Positive: TypeAlias = Annotated[int, Meta(gt=0)]


class Header(Struct):
    """The part that no version changes, and so the part to read first."""

    format: str
    version: int


class Manifest(Header, omit_defaults=True):
    sha256: str
    """The checksum of `plan` and `libraries`."""
    plan: dict[str, Any]
    """A `Plan`, once it is migrated."""
    libraries: dict[str, str]
    """The file of each library that the plan names."""
    checks: str | None = None
    """The file of the kernels' self-tests."""


class Parameter(Struct):
    name: str
    kind: Literal[
        "positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword"
    ]
    default: Any = UNSET


class Buffer(Struct):
    name: str
    dtype: str
    shape: list[str]
    role: Literal["argument", "scalar", "result", "temporary"]
    major: int
    pitches: list[str] | None
    slot: int | None


class Edge(Struct):
    """One access of a kernel."""

    buffer: str
    index: list[str]
    axes: Axes
    groups: list[Axes]
    copy: str | None
    alignment: _Positive
    copied: list[str]


class Choice(Struct, omit_defaults=True):
    """One variant of a kernel."""

    library: str
    edges: list[Edge]
    regions: list[Limits]
    gpu: str | None
    cols_multiple: _Positive
    tile_counts: list[tuple[str, str, _Positive]]
    count_limits: dict[str, _Positive] = field(default_factory=dict)
    """The most that each of `tile_counts` may be, for those that have a limit."""


class Extents(Struct):
    m: str
    n: str
    k: str
    batch: str


class Launch(Struct):
    extents: Extents
    groups: str
    work: str
    narrow: list[str]
    symbols: list[str]
    choices: Annotated[list[Choice], Meta(min_length=1)]


class Plan(Struct):
    """Its `Any` values, and a parameter's default, are in the encoding of `stored_values`."""

    name: str
    target: str
    parameters: list[Parameter]
    constants: dict[str, Any]
    buffers: list[Buffer]
    guards: list[str]
    written: list[str]
    returns: Any
    launches: list[Launch]


def migrated(plan: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """The plan of an older manifest, as this release would have written it."""
    plan = copy.deepcopy(plan)
    for launch in plan["launches"]:
        if version < 2:
            for choice in launch["choices"]:
                choice.update(min_rows=0, gpu=None)
        if version < 3:
            batch, *_, k = launch["narrow"] or ("1", "1")
            m, n = launch.pop("rows"), launch.pop("cols")
            launch["extents"] = {"m": m, "n": n, "k": k, "batch": batch}
            for choice in launch["choices"]:
                region = Region(m=(choice.pop("min_rows"), choice.pop("max_rows")))
                choice["regions"] = [region.limits]
    return plan
