"""Give each temporary a slot of the workspace. Those that are never alive together share one."""

from __future__ import annotations

import itertools
from dataclasses import replace

from fusewright.ir.kernels import Buffer, buffers_of
from fusewright.ir.program import Program
from fusewright.passes.context import Context


def plan_buffers(program: Program, context: Context) -> Program:
    lives: dict[Buffer, tuple[int, int]] = {}
    temporaries = set(program.temporaries)
    for number, kernel in enumerate(program.kernels):
        for buffer in buffers_of(kernel.accesses):
            if buffer in temporaries:
                lives[buffer] = lives.get(buffer, (number,))[0], number

    busy_until: dict[int, int] = {}
    slots = {}
    for buffer, (first, last) in lives.items():
        slot = next(slot for slot in itertools.count() if busy_until.get(slot, -1) < first)
        slots[buffer.name], busy_until[slot] = slot, last
    return replace(program, slots=slots)
