"""What the mainloops that compute an operand share: the direction in which threads walk it."""

from __future__ import annotations

import math

from fusewright.backends.vectors import position_varies
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, GemmKernel, Load, Operand


def largest_load(kernel: GemmKernel, operand: Operand) -> Load | None:
    """The load that moves most of a prologue's bytes. A look-up in a small table moves few."""

    def moved(load: Load) -> int:
        counts = kernel.elements_touched(load), sizes.product(load.buffer.shape)
        return min(map(sizes.estimate, counts)) * load.dtype.size

    return max(operand.loads, key=moved, default=None)


def runs_along_k(kernel: GemmKernel, operand: Operand) -> bool:
    """Whether neighbours along K are closer in memory than those along M or N.

    The tensor cores transpose only 16-bit elements, and a group's rows may start anywhere.
    """
    load, (mn, k) = largest_load(kernel, operand), kernel.operand_axes[operand.body]
    ragged = kernel.offsets and mn == kernel.m
    if load is None or not (mn and k) or ragged or operand.dtype.size != 2:
        return True

    def step(group: Axes) -> float:
        if position_varies(kernel, load, group[-1:]):
            return math.inf
        return sizes.estimate(sizes.coefficient(load.access.offset, group[-1].name))

    return step(k) <= step(mn)
