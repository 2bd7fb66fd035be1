"""How long a variant should take. Only the ranking of one kernel's variants matters."""

from __future__ import annotations

from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target
from fusewright.passes.cost.gemm import gemm_cycles
from fusewright.passes.cost.rows import row_cycles


def cycles(kernel: Kernel, variant: Variant, rows: int, target: Target) -> float:
    """With groups, `rows` is for each."""
    return (gemm_cycles if kernel.skeleton == "gemm" else row_cycles)(kernel, variant, rows, target)
