"""What one call of a scheduled Program would launch and allocate, and how long it should take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.runtime.launcher import dry_run
from fusewright.runtime.plan import make_plan


class Times(NamedTuple):
    """A model's estimate, beside the seconds that the bytes and the arithmetic alone take."""

    seconds: float
    floor: float
    card: str


class KernelForecast(NamedTuple):
    kernel: Kernel
    variant: Variant
    times: Times | None
    """None if the backend has no model of this kernel on the target."""


class Forecast(NamedTuple):
    given: Mapping[str, int]
    """The symbols of the call's arguments."""
    symbols: Mapping[str, int]
    """Those, and the ones that the call's variants define."""
    kernels: list[KernelForecast]
    workspace: int

    @property
    def times(self) -> Times | None:
        """The sum over all kernels, if each has a model."""
        known = [each.times for each in self.kernels if each.times]
        if not known or len(known) < len(self.kernels):
            return None
        return Times(sum(t.seconds for t in known), sum(t.floor for t in known), known[0].card)


def _times(
    kernel: Kernel,
    launches: Sequence[tuple[Kernel, Variant]],
    context: Context,
    symbols: Mapping[str, int],
) -> Times | None:
    """`launches` are the kernel itself, or the steps of its split."""
    if (whole := context.template(kernel).estimator()) is None:
        return None
    if not sizes.evaluate(kernel.points, symbols):
        return Times(0.0, 0.0, whole.card)
    seconds = 0.0
    for step, variant in launches:
        if (estimator := context.template(step).estimator()) is None:
            return None
        seconds += estimator.seconds(variant, symbols)
    floor = whole.floor(symbols)
    return Times(max(seconds, floor), floor, whole.card)


def forecast(
    interface: Interface, program: Program, context: Context, given: Mapping[str, int]
) -> Forecast:
    """The launcher itself picks the variants and lays out the workspace, with nothing built."""
    run = dry_run(make_plan(interface, program, context.target.name, lambda *_: "unbuilt"), given)
    choices, kernels = iter(run.choices), []
    for kernel in program.kernels:
        chosen = kernel.variants[next(choices)]
        launches = [(kernel, chosen)]
        # In a plan, a kernel's own launch is followed by the steps of each variant that is split.
        for variant in kernel.variants:
            steps = [(step, step.variants[next(choices)]) for step in kernel.steps(variant)]
            if steps and variant is chosen:
                launches = steps
        times = _times(kernel, launches, context, run.symbols)
        kernels.append(KernelForecast(kernel, chosen, times))
    return Forecast(given, run.symbols, kernels, run.workspace)
