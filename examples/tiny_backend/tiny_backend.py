"""The least that a backend can be. Its kernels are the reference's, so it runs on the CPU.

Start from here, and replace `emit` and `load` one skeleton at a time.
"""

from fusewright.backends.reference import ReferenceKernel
from fusewright.ir.program import GemmSchedule, RowSchedule, Variant


class TinyBackend:
    name = "tiny"
    source_suffix = ".txt"

    def __init__(self):
        self.emitted = {}

    def serves(self, target):
        return True

    def declines(self, kernel):
        if kernel.find("block_reduce"):
            return "this backend keeps blocks out of its GEMMs"
        return None

    def candidates(self, kernel, target):
        schedule = RowSchedule(threads_per_row=32, rows_per_block=4)
        if kernel.skeleton == "gemm":
            schedule = GemmSchedule(
                tile=(256, 256 * kernel.parts),
                cluster=(1, 1),
                pingpong=False,
                stages=1,
                band=1,
                subtile=256,
                buffers=0,
                reduced_rows=256,
            )
        return [Variant(schedule, packings=(None,) * len(kernel.edges))]

    def emit(self, kernel, variant, target):
        source = f"{kernel.skeleton} {id(kernel)}: {variant.schedule}\n"
        self.emitted[source] = ReferenceKernel(kernel, variant)
        return source

    def device(self):
        return "cpu"

    def load(self, source, target):
        return self.emitted[source]
