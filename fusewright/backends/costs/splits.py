"""What a split costs besides its two kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import LAUNCH
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div
from fusewright.ir.target import Target

_NEVER = 1e15
_SMALL_TILE, _MANY_ROWS_PER_SM = 64, 16
_FEW_QUERIES = 16


def of_gemm(at: Extents, parts: int, target: Target) -> Any:
    """A second launch. The model cannot be trusted with a split that has no idle SMs to use."""
    ctas = ceil_div(at.m, _SMALL_TILE) * ceil_div(at.n * parts, _SMALL_TILE)
    return np.where(ctas < target.sm_count, LAUNCH, _NEVER)


def of_attention(at: Extents, target: Target) -> Any:
    """With tiles for every SM twice over, a split only fills the last wave.

    That is worth its workspace only in decoding, whose partials are small beside its cache.
    """
    fills = at.batch * ceil_div(at.m, _SMALL_TILE) >= 2 * target.sm_count
    return np.where(np.logical_and(fills, at.m > _FEW_QUERIES), _NEVER, 0)


def of_dense_rows(at: Extents, target: Target) -> Any:
    """Many rows fill the GPU by themselves, and a split would only add a workspace."""
    return np.where(at.m < _MANY_ROWS_PER_SM * target.sm_count, 0, _NEVER)
