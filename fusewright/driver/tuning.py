"""Tuning: time the cost model's best guesses on the card, and remember which was fastest.

A candidate is timed within the whole function, so it meets the caches and the neighbours that it
will meet in use.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from tqdm import tqdm

from fusewright.ir import sizes
from fusewright.ir.printer import format_schedule
from fusewright.ir.program import Kernel, Program, Variant
from fusewright.passes.context import Context
from fusewright.passes.schedule import form, ranked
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


def _key(kernel: Kernel, context: Context) -> str:
    facts = context.backend.name, context.target.name, context.batch_invariant, form(kernel)
    return digest(repr(facts).encode())[:32]


def _described(variant: Variant) -> tuple[dict[str, Any], list[bool]]:
    return json.loads(json.dumps(asdict(variant.schedule))), list(map(bool, variant.packings))


def _recorded(kernel: Kernel, context: Context, key: str) -> list[Variant]:
    """A record whose schedule the backend does not offer has no effect."""
    found = []
    for record in records.read(key):
        for variant in ranked(kernel, context, record.min_rows):
            schedule, packed = _described(variant)
            if record.schedule.items() <= schedule.items() and record.packed == packed:
                first, last = record.min_rows, record.max_rows
                found.append(replace(variant, gpu=record.gpu, min_rows=first, max_rows=last))
                break
    return found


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
    rows: int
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
            groups = sizes.evaluate(kernel.group_count, symbols)
            rows = sizes.ceil_div(sizes.evaluate(kernel.height, symbols), groups)
            if rows and (key := _key(kernel, context)) not in self.contests:
                usual = replace(kernel.untuned(rows), max_rows=None)
                others = (
                    v for v in ranked(kernel, context, rows) if _described(v) != _described(usual)
                )
                self.contests[key] = _Contest(number, key, rows, [usual, *others][:CANDIDATES])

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
        """It stands for the row counts up to the next power of two."""
        most = 1 << (contest.rows - 1).bit_length()
        first, last = (0, None) if self.context.batch_invariant else (most // 2 + 1, most)
        (schedule, packed), (tuned, untuned) = _described(variant), (round(t, 2) for t in times)
        return TuningRecord(gpu, first, last, schedule, packed, self.program.name, tuned, untuned)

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
                + format_schedule(self.winners[contest.key].schedule)
            )
        return "\n".join(lines)
