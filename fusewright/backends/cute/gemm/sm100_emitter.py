"""What the module of a GEMM kernel says differently for SM100."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.backends.cute.body import type_name
from fusewright.backends.cute.gemm.emitter import GemmModule
from fusewright.backends.cute.gemm.sm100_resources import Sm100Resources
from fusewright.ir.dtypes import E5M2, F32, FP8
from fusewright.ir.kernels import (
    Axis,
    GemmKernel,
    MemoryOp,
    Scales,
    Unpair,
    Value,
    Variant,
)
from fusewright.ir.target import Target

_FORMATS = "fp8_formats"
_ACCESSES_IN_FLIGHT = 16, 8
"""These are fewer than Hopper's, with which the addresses would spill."""
_MOST_PACKED = 64
"""Each packed op is a function that calls its operands', and Python's stack is only so deep."""


def fp8_formats(kernel: GemmKernel) -> dict[str, int]:
    """The launch says which FP8 each operand is, so one build serves all four pairs."""
    a, b, _ = kernel.products[0]
    if a.load.dtype not in FP8 or any(scales.codes for scales in kernel.find(Scales)):
        return {}
    return {_FORMATS: int(a.load.dtype == E5M2) | int(b.load.dtype == E5M2) << 1}


class Sm100Module(GemmModule):
    skeleton = "sm100"
    resources_of = Sm100Resources
    resources: Sm100Resources

    def __init__(self, kernel: GemmKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        self.formats = fp8_formats(kernel)
        # Arithmetic on these is repeated for each part of a pair, and only scalars are shared.
        parted = {node.value for node in kernel.find(Unpair)}
        packed = [n for n in kernel.body if self._packs(n) and parted.isdisjoint(n.operands)]
        self.packed = set(packed[:_MOST_PACKED])

    def _packs(self, node: Value) -> bool:
        plain = node.op in ("add", "sub", "mul") and not self.kernel.is_paired(node)
        return plain and node.dtype == F32 and self.level(node) == 1

    def parameters(self) -> Iterator[list[tuple[str, str]]]:
        yield from super().parameters()
        yield from ([(name, "Int64")] for name in self.formats)

    def memory(
        self, op: MemoryOp, known: Mapping[Axis, int] | None = None, holding: Value | None = None
    ) -> str:
        text = super().memory(op, known, holding)
        either = self.formats and op in self.kernel.operand_axes
        return text.replace(type_name(op), "dtypes.E4M3") if either else text

    def mainloop(self) -> list[str]:
        return [
            *super().mainloop(),
            f"mma_ctas={self.schedule.cluster[0]}",
            f"accumulators={self.resources.accumulators(self.schedule)}",
            f"accesses_in_flight={_ACCESSES_IN_FLIGHT}",
            "saves_registers=True",
            *(f"formats={name}" for name in self.formats),
        ]
