"""The time of one launch of the GEMM skeleton on an H100, by the model that picks its variants."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.backends.costs import h100
from fusewright.ir.backend import CostModel
from fusewright.ir.kernels import GemmKernel, Variant
from fusewright.ir.regions import Extents, evaluate_extents


class GemmEstimator:
    card = h100.CARD

    def __init__(self, kernel: GemmKernel, model: CostModel) -> None:
        self.kernel, self.model = kernel, model

    def seconds(self, variant: Variant, symbols: Mapping[str, int]) -> float:
        """The rows of a grouped GEMM are taken to spread evenly over as many groups as they can."""
        groups = self.kernel.groups_reached(symbols)
        at = evaluate_extents(self.kernel.extents, groups, symbols)
        at = at._replace(k=round(at.k * self.kernel.share_of_k(symbols)))
        if self.kernel.offsets:
            at = at._replace(batch=groups)
        return float(self.model.cycles(variant, Extents(*(max(n, 1) for n in at)))) / h100.HERTZ

    def floor(self, symbols: Mapping[str, int]) -> float:
        flops = self.kernel.flops_needed(symbols)
        return h100.floor(self.kernel.bytes_moved(symbols), flops, self.kernel.operand_dtype.size)
