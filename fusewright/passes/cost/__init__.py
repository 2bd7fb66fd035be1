"""How long a variant should take. Only the ranking of one kernel's variants matters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target
from fusewright.passes.cost.gemm import GemmModel
from fusewright.passes.cost.rows import RowModel
from fusewright.passes.cost.sm100 import Sm100Model

Cycles: TypeAlias = Callable[[int], float]
"""Of one variant, for a number of rows. With groups, that is the number in each."""


def cost_model(kernel: Kernel, target: Target) -> Callable[[Variant], Cycles]:
    gemm = Sm100Model if target.name in ("sm100", "sm103") else GemmModel
    return (gemm if kernel.skeleton == "gemm" else RowModel)(kernel, target)
