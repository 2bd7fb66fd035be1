"""The least that a backend can be. Its kernels are the reference's, so it runs on the CPU.

Start from here, and replace `emit` and `load` one skeleton at a time.
"""

from dataclasses import dataclass

from fusewright.backends import tiles
from fusewright.backends.reference import ReferenceKernel
from fusewright.ir.backend import Template
from fusewright.ir.kernels import GemmKernel, RowKernel, Variant

EMITTED = {}


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    reduced_rows: int
    rows_per_cta: int = 64
    most_ctas: int = 4


class TinyTemplate(Template):
    def candidates(self):
        schedule = Schedule(tile=(256, 256 * self.kernel.parts), reduced_rows=256)
        return [Variant(schedule, layouts=(None,) * len(self.kernel.accesses))]

    def emit(self, variant):
        source = f"{self.kernel.skeleton} {id(self.kernel)}: {variant.schedule}\n"
        EMITTED[source] = ReferenceKernel(self.kernel, variant)
        return source


class TinyGemm(TinyTemplate):
    def declines(self):
        return tiles.declines_epilogue(self.kernel)


class TinyBackend:
    name = "tiny"
    source_suffix = ".txt"
    optional_ops = ("sin", "cos", "log1p", "expm1", "floor", "ceil", "roundeven", "pow")

    def serves(self, target):
        return True

    def templates(self, target):
        return {RowKernel: TinyTemplate, GemmKernel: TinyGemm}

    def device(self):
        return "cpu"

    def load(self, source, target):
        return EMITTED[source]
