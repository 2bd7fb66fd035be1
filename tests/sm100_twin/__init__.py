"""The SM100 kernels built for Hopper, with software in the place of `tcgen05` and nothing else."""

import functools
from dataclasses import replace
from pathlib import Path
from unittest import mock

from fusewright.backends.cute import CuteBackend
from fusewright.ir.target import TARGETS
from fusewright.runtime.cache import digest

SM100 = replace(TARGETS["sm100"], converts_fp4=False)


class Twin(CuteBackend):
    """It lowers for sm100 and builds for sm90."""

    builds_in_pool = True

    def templates(self, target):
        made = super().templates(SM100).items()
        return {kind: lambda kernel, _, make=make: make(kernel, SM100) for kind, make in made}

    def fingerprint(self, target):
        cores = Path(__file__).with_name("cores.py").read_bytes()
        return f"{super().fingerprint(TARGETS['sm90'])} {digest(cores)}"

    def build(self, source, library, target):
        from fusewright.backends.cute.device import ops
        from fusewright.backends.cute.gemm.device import kernel, sm100
        from sm100_twin import cores

        class Kernel(sm100.Kernel):
            def _registers(self):
                """Multiplying in software takes more than issuing an MMA does."""
                return [104, 56] if self.producer.threaded else [88]

        launch = kernel.launcher(functools.partial(Kernel, cores=cores.SoftwareCores))
        with (
            mock.patch.object(sm100, "launch", launch),
            mock.patch.object(ops, "packed", cores.packed),
        ):
            super().build(source, library, TARGETS["sm90"])


def on_hopper(lowered):
    """Compile what was lowered for sm100 into a function that takes tensors on an H100."""
    lowered._context = replace(lowered._context, backend=Twin(), templates=Twin().templates(SM100))
    compiled = lowered.compile()
    compiled._plan = replace(compiled._plan, target="sm90")
    return compiled
