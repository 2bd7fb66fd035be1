"""All the ways to run a kernel: its template's own variants, and splits of its longest reduction.

A split gives work to more CTAs where the output has too few tiles or rows. It needs nothing of a
backend but ordinary kernels, so any skeleton whose kernel has `split` gets it by asking.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir import sizes
from fusewright.ir.backend import Cell, CostModel
from fusewright.ir.kernels import Kernel, Split, Variant
from fusewright.ir.regions import Extents
from fusewright.passes.context import Context

SPLIT_PIN = "split_ranges"
"""The pin that holds the number of ranges fixed, for each kernel that can be split so."""
_LEAST_GAIN = 0.03
"""What a split must save, since it needs a workspace."""
_LARGE = 1 << 20
"""A value for symbols at which the rounding of a range's length does not show."""


class _Step(NamedTuple):
    """One of the two kernels of a split."""

    kernel: Kernel
    variants: Sequence[Variant]
    model: CostModel


class Candidates:
    """The variants of one kernel, and a `CostModel` for all of them."""

    def __init__(self, kernel: Kernel, context: Context, *, may_split: bool = True) -> None:
        self.kernel, self.context = kernel, context
        self.template = context.template(kernel)
        self.variants = list(self.template.candidates())
        self.model = self.template.cost_model()
        self.least_gain = self.model.least_gain
        self.steps: dict[int, tuple[_Step, _Step]] = {}
        self._finished: dict[int, tuple[Extents, Any]] = {}
        # A batch-invariant kernel has one variant for all M, where a split seldom pays.
        for ranges in self.template.splits() if may_split and not context.batch_invariant else ():
            self._add_split(ranges)

    def _add_split(self, ranges: int) -> None:
        kernels = self.kernel.split(ranges)
        if kernels is None or any(any(k.violations()) or self.context.declines(k) for k in kernels):
            return
        partials, finish = (
            _Step(template.kernel, template.candidates(), template.cost_model())
            for template in map(self.context.template, kernels)
        )
        self.steps[ranges] = partials, finish
        layouts = (None,) * len(self.kernel.accesses)
        for variant in partials.variants:
            split = Split(ranges, (variant,), finish=())
            self.variants.append(Variant(variant.schedule, layouts, split=split))

    def pinned(self, variants: Sequence[Variant]) -> list[Variant]:
        """Those of `variants` that agree with the context's pins."""
        pins = self.context.pinned

        def agrees(variant: Variant) -> bool:
            ranges = variant.split.ranges if variant.split else 1
            if pins.get(SPLIT_PIN) in self.steps and ranges != pins[SPLIT_PIN]:
                return False
            return all(getattr(variant.schedule, key, pin) == pin for key, pin in pins.items())

        return list(filter(agrees, variants))

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        return self.model.cells(dynamic)

    def order_of_sums(self, variant: Variant) -> Hashable:
        return self.model.order_of_sums(variant)

    def _extents_of(self, step: Kernel, at: Extents) -> Extents:
        """The symbols of each of the kernel's extents are taken to be equal.

        A symbol may be in several, as in self-attention. The extent of the same name then gives it.
        """
        pairs = list(zip(self.kernel.extents, at, strict=True))

        def scaled(number: int, own: sizes.Size) -> Any:
            extent: Any = float(sizes.estimate(own, _LARGE))
            unknown = sizes.symbols(own)
            for whole, given in pairs[number], *pairs:
                if shared := sizes.symbols(whole) & unknown:
                    scale = given / float(max(sizes.estimate(whole, _LARGE), 1))
                    extent = extent * scale ** (len(shared) / len(sizes.symbols(whole)))
                    unknown -= shared
            return np.ceil(extent)

        return Extents(*itertools.starmap(scaled, enumerate(step.extents)))

    def _finishing(self, ranges: int, at: Extents) -> Any:
        """The cycles of a split besides its first kernel. All of its variants ask in a row."""
        if ranges not in self._finished or self._finished[ranges][0] is not at:
            finish = self.steps[ranges][1]
            extents = self._extents_of(finish.kernel, at)
            each = (finish.model.cycles(variant, extents) for variant in finish.variants)
            cycles = functools.reduce(np.minimum, each) + self.template.split_overhead(at)
            self._finished[ranges] = at, cycles
        return self._finished[ranges][1]

    def cycles(self, variant: Variant, at: Extents) -> Any:
        if (split := variant.split) is None:
            return self.model.cycles(variant, at)
        partials = self.steps[split.ranges][0]
        first = partials.model.cycles(split.partials[0], self._extents_of(partials.kernel, at))
        return (first + self._finishing(split.ranges, at)) * (1 + _LEAST_GAIN)
