"""Cost models for the schedules in `ir/program.py`, which serve a backend that has none."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.backends.costs.gemm import GemmModel
from fusewright.backends.costs.rows import RowModel
from fusewright.ir.backend import Backend, CostModel, HasCostModel
from fusewright.ir.program import Kernel
from fusewright.ir.target import Target


def _default(kernel: Kernel, target: Target) -> CostModel:
    return (GemmModel if kernel.skeleton == "gemm" else RowModel)(kernel, target)


def cost_models(backend: Backend) -> Callable[[Kernel, Target], CostModel]:
    return backend.cost_model if isinstance(backend, HasCostModel) else _default
