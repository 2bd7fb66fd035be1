"""Finding the tuning records of a program's kernels, and turning them into variants."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import msgspec

from fusewright.backends.released import GemmSchedule, form
from fusewright.driver.earlier_kernels import EarlierKernels
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.program import Program
from fusewright.ir.regions import Region
from fusewright.passes.context import Context
from fusewright.passes.schedule import candidates
from fusewright.runtime import records
from fusewright.runtime.cache import digest

_STORED_NAMES = {
    "raster_group": "band",
    "swap_ab": "swapped",
    "split_k": "split",
    "rows_per_cta": "rows_per_block",
    "ctas_per_row": "blocks_per_row",
    "warp_n": "subtile",
}
"""The fields of schedules that have other names in a record."""
_DERIVED_FIELDS = frozenset(["stages", "subtile", "buffers", "extra_load_buffers", "band"])
"""Fields of a record's schedule that follow from the others, and that a release may derive anew."""
_LATER_FIELDS = {"ctas_per_sm": 1, "row_chunk": 1, "peel": False, "strip_rows": 16}
"""Fields that version 1 lacked, with the value that its kernels had."""


def record_key(kernel: Kernel, context: Context) -> str:
    """The name of the folder that holds the kernel's records."""
    facts = context.backend.name, context.target.name, context.batch_invariant, form(kernel)
    return digest(repr(facts).encode())[:32]


def stored_fields(variant: Variant) -> dict[str, Any]:
    """The fields of a variant's schedule, under the names that tuning records give them."""
    named = asdict(variant.schedule).items()
    fields = {_STORED_NAMES.get(name, name): value for name, value in named}
    return {**fields, "split": variant.split.ranges} if variant.split else fields


class Description(NamedTuple):
    """A variant as a record holds it."""

    schedule: dict[str, Any]
    packed: list[bool]


def describe(variant: Variant) -> Description:
    schedule = json.loads(json.dumps(stored_fields(variant)))
    return Description(schedule, [layout is not None for layout in variant.layouts])


def _differences(recorded: Mapping[str, Any], fields: Mapping[str, Any]) -> set[str]:
    """The recorded fields that have other values in `fields`.

    Old records have every field of `GemmSchedule`, even those that their backend never read.
    """
    fields = {"split": 1, **fields}
    unread = GemmSchedule.__dataclass_fields__.keys() - fields.keys()
    return {name for name, value in recorded.items() if fields.get(name) != value} - unread


def _distance(record: records.Record, variant: Variant) -> float:
    """How many derived fields differ, or infinity if `variant` is not the one that was recorded.

    A later release may also give a layout to an access that had none.
    """
    schedule, packed = describe(variant)
    different = _differences(_LATER_FIELDS | record.schedule, _LATER_FIELDS | schedule)
    if len(packed) != len(record.packed) or not different <= _DERIVED_FIELDS:
        return math.inf
    gained = [now - before for now, before in zip(packed, record.packed, strict=True)]
    return math.inf if -1 in gained else len(different) + sum(gained)


def _records_of(kernel: Kernel, context: Context, earlier: EarlierKernels) -> list[records.Record]:
    """The newest record for each GPU and region, those that limit the most sizes first."""
    found = records.read(key := record_key(kernel, context))
    orders = {record_key(other, context): order for other, order in earlier.counterparts(kernel)}
    orders.pop(key, None)
    for earlier_key, order in orders.items():
        found += (
            msgspec.structs.replace(record, packed=[record.packed[i] for i in order])
            for record in records.read(earlier_key)
            if len(record.packed) == len(order)
        )
    newest: dict[tuple[str, Region], records.Record] = {}
    for record in found:
        newest.setdefault((record.gpu, record.region), record)
    return sorted(newest.values(), key=lambda record: -len(record.region.limits))


def with_first_variants(
    program: Program, context: Context, variants: Callable[[Kernel, str], Sequence[Variant]]
) -> Program:
    """Put `variants(kernel, key)` ahead of the cost model's, in place of any tuned ones."""
    known: dict[str, Sequence[Variant]] = {}

    def changed(kernel: Kernel) -> Kernel:
        if (key := record_key(kernel, context)) not in known:
            known[key] = variants(kernel, key)
        return replace(kernel, variants=(*known[key], *(v for v in kernel.variants if not v.gpu)))

    return replace(program, kernels=tuple(map(changed, program.kernels)))


def with_records(program: Program, context: Context, earlier: EarlierKernels) -> Program:
    """Add the tuned variants of every GPU. A launch picks among them, so a bundle can carry all.

    A record whose schedule the backend does not offer has no effect.
    """

    def recorded(kernel: Kernel, key: str) -> list[Variant]:
        found = []
        for record in _records_of(kernel, context, earlier):
            nearest = next(candidates(kernel, context, functools.partial(_distance, record)))
            if _distance(record, nearest) < math.inf:
                found.append(replace(nearest, gpu=record.gpu, regions=(record.region,)))
        return found

    return with_first_variants(program, context, recorded)
