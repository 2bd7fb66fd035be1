"""What earlier versions of the compiler made of a function, which is how its old records are found.

A tuning record is filed under a hash of its kernel's body. Canonical forms and a corrected
quantiser have changed bodies since, but not what a kernel reads and writes. So we lower the
function again without those changes, and pair the kernels by their accesses.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fusewright.ir.graph import Graph
from fusewright.ir.kernels import Kernel
from fusewright.ir.program import Program
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context

_LEFT_OUT = "canonicalize", "schedule", "plan_buffers"
"""The first is newer than the records, and the others change no body."""


class Counterpart(NamedTuple):
    kernel: Kernel
    order: list[int]
    """For each access of today's kernel, the index of the same access in `kernel`."""


def _accesses(kernel: Kernel) -> list[Hashable]:
    return [(type(op), op.access) for op in kernel.accesses]


def _footprint(kernel: Kernel) -> Hashable:
    return type(kernel), frozenset(Counter(_accesses(kernel)).items())


class EarlierKernels:
    def __init__(self, graphs: Iterable[Graph], context: Context) -> None:
        """`graphs` are the function as each earlier version traced it."""
        self._by_footprint: dict[Hashable, list[Kernel]] = defaultdict(list)
        names = [name for name in PASSES if name not in _LEFT_OUT]
        for graph in graphs:
            *_, (_, program) = run_passes(graph, context, names)
            assert isinstance(program, Program)
            for kernel in program.kernels:
                self._by_footprint[_footprint(kernel)].append(kernel)

    def counterparts(self, kernel: Kernel) -> list[Counterpart]:
        """The earlier kernels that have exactly the accesses of `kernel`."""
        return [
            Counterpart(earlier, list(map(_accesses(earlier).index, _accesses(kernel))))
            for earlier in self._by_footprint[_footprint(kernel)]
        ]
