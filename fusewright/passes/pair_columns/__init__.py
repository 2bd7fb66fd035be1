"""Move interleaved columns together.

Gating from interleaved weights reads columns 2n and 2n + 1. Where those are adjacent in memory,
neither can be moved in bulk alone, but the two are one dense access over N and an axis of two.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fusewright.ir.kernels import GemmKernel, Kernel, RowKernel
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.passes.pair_columns import gemm, row

_RULES: dict[type[Kernel], Callable[[Any], Kernel | None]] = {
    GemmKernel: gemm.paired,
    RowKernel: row.paired,
}
"""A skeleton without a rule keeps its accesses as they are."""


def pair_columns(program: Program, context: Context) -> Program:
    def best(kernel: Kernel) -> Kernel:
        rule = _RULES.get(type(kernel))
        paired = rule(kernel) if rule else None
        refused = paired is None or any(paired.violations()) or context.declines(paired)
        return paired if paired and not refused else kernel

    return replace(program, kernels=tuple(map(best, program.kernels)))
