"""Interleaved columns in a row kernel."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.kernels import RowKernel
from fusewright.passes.pair_columns.halves import PAIR, with_pairs_joined


def paired(kernel: RowKernel) -> RowKernel | None:
    stores = with_pairs_joined(kernel.stores, kernel.loads, kernel.stores, kernel.cols, {})
    return replace(kernel, stores=stores, cols=(*kernel.cols, PAIR)) if stores else None
