"""Tuning: time the cost model's best guesses on the card, and remember which was fastest.

A candidate is timed within the whole function, so it meets the caches and the neighbours that it
will meet in use.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tqdm import tqdm

from fusewright.backends.released import differences, form, stored_fields
from fusewright.ir import sizes
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.printer import format_variant
from fusewright.ir.program import Program
from fusewright.ir.regions import EVERYWHERE, Extents, Range, Region
from fusewright.passes.context import Context
from fusewright.passes.schedule import candidates, ranked
from fusewright.runtime import records
from fusewright.runtime.cache import digest
from fusewright.runtime.records import TuningRecord

Op: TypeAlias = Callable[..., Any]
Timer: TypeAlias = Callable[[Sequence[Op], int], list[float]]
"""The microseconds of each op, raced for so many rounds."""

CANDIDATES = 16
_FINALISTS = 3
_HEATS, _FINAL = 5, 15
"""Rounds. The fastest of many is partly just lucky, so the best few race again."""
_LEAST_GAIN = 0.005
_SIZED_TO_FIT = "stages", "subtile", "buffers"
"""Fields of a schedule that follow from the others, and that a later release may size anew."""


def _key(kernel: Kernel, context: Context) -> str:
    facts = context.backend.name, context.target.name, context.batch_invariant, form(kernel)
    return digest(repr(facts).encode())[:32]


def _described(variant: Variant) -> tuple[dict[str, Any], list[bool]]:
    return json.loads(json.dumps(stored_fields(variant))), list(map(bool, variant.layouts))


def _distance(record: records.Record, variant: Variant) -> float:
    """The fields in which they differ, or infinity if the variant is not the one recorded."""
    schedule, packed = _described(variant)
    different = differences(record.schedule, schedule)
    return len(different) if packed == record.packed and different <= {*_SIZED_TO_FIT} else math.inf


def _recorded(kernel: Kernel, context: Context, key: str) -> list[Variant]:
    """A record whose schedule the backend does not offer has no effect."""
    found = []
    for record in records.read(key):
        nearest = next(candidates(kernel, context, functools.partial(_distance, record)))
        if _distance(record, nearest) < math.inf:
            found.append(replace(nearest, gpu=record.gpu, regions=(record.region,)))
    return found


def _octave(size: int) -> Range:
    """The sizes above one power of two and up to the next."""
    last = 1 << (size - 1).bit_length()
    return last // 2 + 1, last


def _preferring(
    program: Program, context: Context, variants: Callable[[Kernel, str], Sequence[Variant]]
) -> Program:
    """With some variants ahead of the cost model's, and in place of any tuned ones."""
    known: dict[str, Sequence[Variant]] = {}

    def changed(kernel: Kernel) -> Kernel:
        if (key := _key(kernel, context)) not in known:
            known[key] = variants(kernel, key)
        return replace(kernel, variants=(*known[key], *(v for v in kernel.variants if not v.gpu)))

    return replace(program, kernels=tuple(map(changed, program.kernels)))


def with_records(program: Program, context: Context) -> Program:
    """For every card that has records. A launch picks among them, so a bundle can carry all."""
    if not os.path.isdir(records.folder()):
        return program
    return _preferring(program, context, lambda kernel, key: _recorded(kernel, context, key))


@dataclass(frozen=True)
class _Contest:
    """For all of a program's kernels that have one form."""

    number: int
    key: str
    region: Region
    """The sizes for which the winner will stand."""
    candidates: list[Variant]
    """The untuned choice is the first."""


class Tuner:
    def __init__(
        self,
        program: Program,
        context: Context,
        symbols: Mapping[str, int],
        build: Callable[[Program], Op],
        prebuild: Callable[[Sequence[Program]], object] = lambda programs: None,
    ) -> None:
        self.program, self.context, self.build, self.prebuild = program, context, build, prebuild
        self.contests: dict[str, _Contest] = {}
        self.winners: dict[str, Variant] = {}
        for number, kernel in enumerate(program.kernels):
            extents = kernel.extents_at(symbols)
            if extents.m and (key := _key(kernel, context)) not in self.contests:
                usual = replace(kernel.untuned(extents), regions=EVERYWHERE)
                others = (
                    v
                    for v in ranked(kernel, context, extents)
                    if _described(v) != _described(usual)
                )
                entered = [usual, *itertools.islice(others, CANDIDATES - 1)]
                self.contests[key] = _Contest(number, key, self._region(kernel, extents), entered)

    def _region(self, kernel: Kernel, extents: Extents) -> Region:
        """The octave of M, and of each size that varies. Batch invariance allows one schedule."""
        if self.context.batch_invariant:
            return Region()
        pairs = zip(Extents._fields, kernel.extents, extents, strict=True)
        return Region(
            **{name: _octave(n) for name, size, n in pairs if name == "m" or sizes.symbols(size)}
        )

    def _with(self, choices: Mapping[str, Variant]) -> Program:
        def chosen(kernel: Kernel, key: str) -> list[Variant]:
            return [choices[key]] if key in choices else []

        return _preferring(self.program, self.context, chosen)

    def op(self, choices: Mapping[str, Variant]) -> Op:
        return self.build(self._with(choices))

    def build_all(self) -> int:
        trials = [{key: v} for key, contest in self.contests.items() for v in contest.candidates]
        self.prebuild([self._with(trial) for trial in trials])
        return len(trials)

    def _record(self, contest: _Contest, gpu: str, variant: Variant, *times: float) -> TuningRecord:
        (schedule, packed), (tuned, untuned) = _described(variant), (round(t, 2) for t in times)
        return TuningRecord(
            gpu=gpu,
            limits=contest.region.limits,
            schedule=schedule,
            packed=packed,
            function=self.program.name,
            microseconds=tuned,
            untuned_microseconds=untuned,
        )

    def race(self, gpu: str, timer: Timer) -> Iterator[tuple[_Contest, TuningRecord]]:
        """One kernel after another, each among the winners so far."""
        self.build_all()
        for key, contest in tqdm(
            self.contests.items(), f"timing {self.program.name}", unit="kernel"
        ):
            ops = [self.op({**self.winners, key: variant}) for variant in contest.candidates]
            heats = timer(ops, _HEATS)
            finalists = [0, *sorted(range(1, len(ops)), key=heats.__getitem__)[:_FINALISTS]]
            times = dict(zip(finalists, timer([ops[i] for i in finalists], _FINAL), strict=True))
            best = min(finalists, key=lambda i: times[i] * (1 + _LEAST_GAIN * bool(i)))
            self.winners[key] = contest.candidates[best]
            yield contest, self._record(contest, gpu, self.winners[key], times[best], times[0])

    def run(self, gpu: str, timer: Timer) -> str:
        """Each record is written as soon as it is known. Returns a report."""
        lines = [f"{self.program.name} on {gpu}"]
        for contest, record in self.race(gpu, timer):
            records.write(contest.key, record)
            lines.append(
                f"kernel {contest.number}: {record.untuned_microseconds:.1f} us a call untuned, "
                f"{record.microseconds:.1f} us with the best of {len(contest.candidates)}: "
                + format_variant(self.winners[contest.key])
            )
        return "\n".join(lines)
