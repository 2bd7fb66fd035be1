"""Every row, and a way to name one of its workloads to another process."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks import (
    any_rows,
    attention,
    block,
    decoder,
    drawn,
    experts,
    fp8,
    gemm,
    known_cases,
    models,
    moe,
    programs,
    rows,
    sampling,
    training,
    weights,
)
from benchmarks.workload import Peer, Workload
from fusewright.driver.fused import Fused
from fusewright.driver.lowered import Lowered
from fusewright.ir.kernels import Kernel
from fusewright.runtime.call import Call
from fusewright.runtime.compiled import Compiled

TRITON = "our Triton backend"
_LISTED = [*gemm.WORKLOADS, *fp8.WORKLOADS, *experts.WORKLOADS, *block.WORKLOADS, *rows.WORKLOADS]
LISTED_ROWS = list(dict.fromkeys(workload.row for workload in _LISTED))
_DRAWN: dict[str, Callable[[int], list[Workload]]] = {
    **{row: functools.partial(drawn.workloads, row) for row in drawn.MAKERS},
    programs.ROW: lambda seed: [
        *map(any_rows.workload, programs.draw(seed)),
        *known_cases.WORKLOADS,
    ],
    sampling.ROW: lambda seed: [sampling.workload(*case) for case in sampling.draw(seed)],
    weights.ROW: weights.drawn,
    moe.ROW: moe.drawn,
    moe.MXFP4_ROW: moe.drawn_in_mxfp4,
    **training.ROWS,
    **attention.ROWS,
    decoder.ROW: lambda seed: decoder.WORKLOADS,
    models.ROW: models.drawn,
    models.TRAINING_ROW: models.drawn_for_training,
}
DRAWN_ROWS = list(_DRAWN)
ROWS = [*DRAWN_ROWS, *LISTED_ROWS]


@functools.cache
def workloads(row: str, seed: int) -> list[Workload]:
    if row in _DRAWN:
        return _DRAWN[row](seed)
    return [workload for workload in _LISTED if workload.row == row]


def with_only_launched_gemms(lowered: Lowered) -> Lowered:
    """Drop the GEMM variants that the call which was lowered would not launch."""

    def pruned(kernel: Kernel) -> Kernel:
        if not kernel.repacks_loads:
            return kernel
        chosen = kernel.untuned(kernel.extents_at(lowered._symbols))
        return replace(kernel, variants=(chosen,))

    program = lowered._program
    lowered._program = replace(program, kernels=tuple(map(pruned, program.kernels)))
    return lowered


def _untraced(workload: Workload, backend: str | None = None) -> Fused:
    """A new function, so that no trace of an earlier workload is used again."""
    options = workload.ours._options
    return Fused(workload.ours._fn, replace(options, backend=backend or options.backend))


def lower_for_one_call(
    workload: Workload, target: str | None, backend: str | None = None
) -> Lowered:
    function = _untraced(workload, backend)
    return with_only_launched_gemms(function.lower(*workload.inputs("meta"), target=target))


class Job(NamedTuple):
    """A workload's functions cannot be pickled, and this can."""

    row: str
    seed: int
    number: int
    target: str | None

    @property
    def workload(self) -> Workload:
        return workloads(self.row, self.seed)[self.number]

    def peers(self) -> dict[str, Peer]:
        workload = self.workload

        def on_triton() -> Compiled:
            importlib.import_module("triton")
            return lower_for_one_call(workload, self.target, "triton").compile()

        if workload.case:
            return dict(workload.peers)
        return {**workload.peers, TRITON: Peer(on_triton)}


@functools.cache
def lowered(job: Job) -> Lowered:
    return lower_for_one_call(job.workload, job.target)


def with_passes_built(job: Job) -> Fused:
    """Our function, with the kernels that both passes of the workload's call launch."""
    function, (_, *given) = _untraced(job.workload), job.workload.inputs("meta")
    args = [x.requires_grad_(x.is_floating_point()) for x in given]
    call, target = Call(function._name, function._signature, args, {}), job.target or "sm90"
    trace, symbols = function._trace(call, call.needing_gradients())
    training = trace.training
    assert training is not None
    backward, _ = training.backward(tuple(training.parts.cotangents), True)
    for traced in training.forward.traced, backward.traced:
        traced.compiled[target] = with_only_launched_gemms(traced.lower(symbols, target)).compile()
    return function


def estimated_seconds(job: Job) -> float | None:
    """The time that `explain` prints, if there is a model of the target."""
    times = lowered(job)._forecast().times if job.workload.lowers_ahead else None
    return times.seconds if times else None
