"""Launch conformance cases for compute-sanitizer's racecheck: see docs/debugging.md."""

import argparse
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.suite import with_only_launched_gemms
from fusewright.backends.cute import CuteBackend
from fusewright.conformance.case import _each, _views
from fusewright.conformance.cases import CASES
from fusewright.conformance.suite import select
from fusewright.ir.kernels import GemmKernel

FEW_SMS, MOST_ROWS = 4, 400
"""With these a CTA takes several tiles, and so reuses its stages."""


class EveryLaneArrives(CuteBackend):
    """Each lane also arrives on a stage's empty barrier, which is an order that racecheck sees."""

    builds_in_pool = True

    def fingerprint(self, target):
        return f"{super().fingerprint(target)} every lane arrives"

    def build(self, source, library, target):
        import cutlass.cute as cute

        from fusewright.backends.cute.device.barriers import Pipeline

        for_the_warp = Pipeline.release

        def initialise(pipeline, loading_warps, reading_warps):
            pipeline.full.initialise(pipeline.stages, loading_warps)
            pipeline.empty.initialise(pipeline.stages, reading_warps * (pipeline.ctas + 32))

        def release(pipeline, stage):
            cute.arch.mbarrier_arrive(pipeline.empty[stage])
            for_the_warp(pipeline, stage)

        with mock.patch.multiple(Pipeline, initialise=initialise, release=release):
            super().build(source, library, target)


def launch(case, every_lane):
    lowered, rows = case.lower("sm90"), case.sizes[0]
    if any(isinstance(kernel, GemmKernel) for kernel in lowered._program.kernels):
        # A trace may depend on whether the rows are a multiple of a small step.
        rows = min(rows, MOST_ROWS + rows % 16)
        lowered = replace(case, sizes=(rows,)).lower("sm90")
        lowered = with_only_launched_gemms(lowered)
    if every_lane:
        from tests.racecheck import EveryLaneArrives as Importable

        lowered._context = replace(lowered._context, backend=Importable())
    op = lowered.compile()
    bases = _each(case.bases(case.args, rows), torch.Tensor.cuda)
    card = SimpleNamespace(multi_processor_count=FEW_SMS, name="", major=9, minor=0)
    print(case.name, flush=True)
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
        op(*_views(case.args, bases))
    torch.cuda.synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="patterns; default: all")
    parser.add_argument("--every-lane", action="store_true", help=EveryLaneArrives.__doc__)
    options = parser.parse_args()
    # The sanitizer gives up on a process that builds for long before it starts CUDA.
    torch.zeros(1, device="cuda")
    for name in select(options.cases):
        launch(CASES[name], options.every_lane)
