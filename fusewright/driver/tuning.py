"""Tuning: time the cost model's best candidates on the GPU, and record the fastest.

A candidate is timed within the whole function, so it meets the caches and the neighbouring kernels
that it will meet in use.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusewright.driver import progress
from fusewright.driver.recorded import describe, record_key, with_first_variants
from fusewright.ir import sizes
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.printer import format_variant
from fusewright.ir.program import Program
from fusewright.ir.regions import EVERYWHERE, Extents, Range, Region
from fusewright.passes.context import Context
from fusewright.passes.schedule import ranked
from fusewright.runtime import records
from fusewright.runtime.records import TuningRecord

Op: TypeAlias = Callable[..., Any]
Timer: TypeAlias = Callable[[Sequence[Op], int], list[float]]
"""Times some ops in turn, a number of times each, and returns the microseconds of each."""

CANDIDATES = 16
_FIRST_ROUND_REPEATS, _SECOND_ROUND_REPEATS = 5, 15
_SECOND_ROUND_CANDIDATES = 3
"""The fastest of many is partly just lucky, so a second tuning round times the best few again."""
_LEAST_GAIN = 0.005
"""The share of the time that a candidate must save to replace the cost model's choice."""


def _octave(size: int) -> Range:
    """The sizes above one power of two and up to the next, among which `size` is."""
    last = 1 << (size - 1).bit_length()
    return last // 2 + 1, last


@dataclass(frozen=True)
class _Task:
    """The tuning of all of a program's kernels that have one key."""

    number: int
    """The position of the first such kernel."""
    key: str
    region: Region
    """The sizes for which the result is recorded."""
    candidates: list[Variant]
    """The cost model's choice comes first."""


class Tuner:
    def __init__(
        self,
        program: Program,
        context: Context,
        symbols: Mapping[str, int],
        build: Callable[[Program], Op],
        prebuild: Callable[[Sequence[Program]], object] = lambda programs: None,
    ) -> None:
        """`prebuild` fills the cache for many programs at once, so that `build` need not wait."""
        self.program, self.context, self.build, self.prebuild = program, context, build, prebuild
        self.tasks: dict[str, _Task] = {}
        self.winners: dict[str, Variant] = {}
        for number, kernel in enumerate(program.kernels):
            extents = kernel.extents_at(symbols)
            if extents.m and (key := record_key(kernel, context)) not in self.tasks:
                region, offered = self._region(kernel, extents), self._candidates(kernel, extents)
                self.tasks[key] = _Task(number, key, region, offered)

    def _candidates(self, kernel: Kernel, extents: Extents) -> list[Variant]:
        untuned = replace(kernel.untuned(extents), regions=EVERYWHERE)
        ranking = ranked(kernel, self.context, extents)
        others = (variant for variant in ranking if describe(variant) != describe(untuned))
        return [untuned, *itertools.islice(others, CANDIDATES - 1)]

    def _region(self, kernel: Kernel, extents: Extents) -> Region:
        """The octave of M and of each dynamic size. A batch-invariant kernel has one schedule."""
        if self.context.batch_invariant:
            return Region()
        pairs = zip(Extents._fields, kernel.extents, extents, strict=True)
        return Region(
            **{name: _octave(n) for name, size, n in pairs if name == "m" or sizes.symbols(size)}
        )

    def _program_with(self, choices: Mapping[str, Variant]) -> Program:
        def chosen(kernel: Kernel, key: str) -> list[Variant]:
            return [choices[key]] if key in choices else []

        return with_first_variants(self.program, self.context, chosen)

    def op(self, choices: Mapping[str, Variant]) -> Op:
        """The whole function, with these variants for the kernels that have these keys."""
        return self.build(self._program_with(choices))

    def build_all(self) -> int:
        """Build every candidate, and return their number."""
        choices = [{key: each} for key, task in self.tasks.items() for each in task.candidates]
        self.prebuild([self._program_with(choice) for choice in choices])
        return len(choices)

    def _tune(self, task: _Task, gpu: str, timer: Timer) -> TuningRecord:
        ops = [self.op({**self.winners, task.key: variant}) for variant in task.candidates]
        first = timer(ops, _FIRST_ROUND_REPEATS)
        rivals = sorted(range(1, len(ops)), key=first.__getitem__)[:_SECOND_ROUND_CANDIDATES]
        untuned, *second = timer([ops[i] for i in (0, *rivals)], _SECOND_ROUND_REPEATS)
        tuned, best = min(zip(second, rivals, strict=True), default=(untuned, 0))
        if tuned * (1 + _LEAST_GAIN) >= untuned:
            tuned, best = untuned, 0
        self.winners[task.key] = task.candidates[best]
        schedule, packed = describe(task.candidates[best])
        return TuningRecord(
            gpu=gpu,
            limits=task.region.limits,
            schedule=schedule,
            packed=packed,
            function=self.program.name,
            microseconds=round(tuned, 2),
            untuned_microseconds=round(untuned, 2),
        )

    def measure(self, gpu: str, timer: Timer) -> Iterator[tuple[_Task, TuningRecord]]:
        """Tune one kernel after another, each beside the winners so far. This writes nothing."""
        self.build_all()
        with progress.Progress(f"timing {self.program.name}", len(self.tasks), patience=0) as bar:
            for task in self.tasks.values():
                yield task, self._tune(task, gpu, timer)
                bar.update()

    def run(self, gpu: str, timer: Timer) -> str:
        """Write each record as soon as it is known, and return a report."""
        lines = [f"{self.program.name} on {gpu}"]
        for task, record in self.measure(gpu, timer):
            records.write(task.key, record)
            lines.append(
                f"kernel {task.number}: {record.untuned_microseconds:.1f} us a call untuned, "
                f"{record.microseconds:.1f} us with the best of {len(task.candidates)}: "
                + format_variant(self.winners[task.key])
            )
        return "\n".join(lines)
