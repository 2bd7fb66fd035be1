"""Let the backend's cost model say which of a kernel's axes are rows, and which are columns.

Fusion keeps the columns long, so that many statements line up. Threads take them in vectors only
if the inner axes allow it: a head of 96 is no power of two of lanes, and no vector fits in 197.
Such a kernel is faster with more and shorter rows.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.kernels import Kernel, Reduce
from fusewright.ir.program import Program
from fusewright.ir.regions import Extents
from fusewright.passes.context import Context

_LEAST_GAIN = 0.2
"""The model is less sure between two kernels than between two variants of one."""
_TYPICAL = 1 << 24
"""Kernels are compared with their symbols set to give about so many elements."""


def _typical_symbol(kernel: Kernel) -> int:
    elements = sizes.product(kernel.extents)
    values = (1 << power for power in range(_TYPICAL.bit_length()))
    return next((n for n in values if sizes.estimate(elements, n) >= _TYPICAL), _TYPICAL)


def _cycles(kernel: Kernel, context: Context, symbol: int) -> float:
    at = Extents(*(max(1, sizes.estimate(extent, symbol)) for extent in kernel.extents))
    template = context.template(kernel)
    model = template.cost_model()
    return min((float(model.cycles(v, at)) for v in template.candidates()), default=math.inf)


def _best(kernel: Kernel, others: list[Kernel], context: Context) -> int | None:
    """The number of the one among `others` that is to replace `kernel`."""
    symbol = _typical_symbol(kernel)
    cycles = {
        number: _cycles(other, context, symbol)
        for number, other in enumerate(others)
        if not any(other.violations()) and not context.declines(other)
    }
    limit = (1 - _LEAST_GAIN) * _cycles(kernel, context, symbol)
    return min((n for n in cycles if cycles[n] < limit), key=cycles.__getitem__, default=None)


def map_axes(program: Program, context: Context) -> Program:
    known: dict[Hashable, int | None] = {}

    def mapped(kernel: Kernel) -> Kernel:
        # The order of a batch-invariant sum must not follow the number of rows.
        if context.pinned or (context.batch_invariant and kernel.find(Reduce)):
            return kernel
        if not (others := list(kernel.remappings())):
            return kernel
        if (key := kernel.structure()) not in known:
            known[key] = _best(kernel, others, context)
        return kernel if (number := known[key]) is None else others[number]

    return replace(program, kernels=tuple(map(mapped, program.kernels)))
