"""The time of one launch of the row skeleton on an H100."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.backends.costs import h100
from fusewright.backends.cute.row.timing import RowTiming
from fusewright.ir.kernels import RowKernel, Variant


class RowEstimator:
    card = h100.CARD

    def __init__(self, kernel: RowKernel) -> None:
        self.kernel = kernel

    def seconds(self, variant: Variant, symbols: Mapping[str, int]) -> float:
        timing = RowTiming(self.kernel, h100.TARGET, symbols)
        return h100.LAUNCH_SECONDS + float(timing.cycles(variant, timing.extents)) / h100.HERTZ

    def floor(self, symbols: Mapping[str, int]) -> float:
        return h100.floor(self.kernel.bytes_moved(symbols))
