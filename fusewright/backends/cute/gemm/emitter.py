"""The module of a GEMM kernel: its operands, beside what any epilogue has."""

from __future__ import annotations

from fusewright.backends.body import indent, items
from fusewright.backends.cute.body import Scope
from fusewright.backends.cute.conventions import K_BLOCK, POSITION
from fusewright.backends.cute.gemm.accesses import scale_grain
from fusewright.backends.cute.gemm.epilogue_emitter import GEMM_DEVICE, EpilogueModule
from fusewright.backends.cute.gemm.prologue_emitter import DecoderFunctions, Functions
from fusewright.backends.cute.gemm.prologues import gathered_load
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.cute.module import group
from fusewright.ir.kernels import (
    ALIGNMENT,
    GemmKernel,
    Load,
    Operand,
    Scales,
    Variant,
)
from fusewright.ir.target import Target


class GemmModule(EpilogueModule[GemmKernel]):
    skeleton = "sm90"
    resources_of: type[Resources] = Resources
    schedule: Schedule

    def __init__(self, kernel: GemmKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        self.resources = self.resources_of(kernel)
        self.imports += (
            f"from {GEMM_DEVICE} import {self.skeleton}",
            f"from {GEMM_DEVICE}.epilogue import FusedGemm",
            f"from {GEMM_DEVICE}.problem import Operand, Scales",
        )
        for scales in kernel.find(Scales):
            self.roles |= {scales.mn_block: POSITION, scales.k_block: K_BLOCK}
        self.prologues: list[str] = []
        """The lines of their functions."""
        if kernel.prologues:
            self.imports += (
                f"from {GEMM_DEVICE}.nibbles import Nibbles",
                f"from {GEMM_DEVICE}.prologue import Prologue, Source, for_each_group",
            )

    def operand(self, operand: Operand, load: Load, *more: str) -> str:
        """`load` is the one that goes through the pipeline."""
        layout, (mn, k) = self.layouts[load], self.kernel.operand_axes[operand.body]
        memory = self.memory(load, holding=operand.body if gathered_load(operand) else None)
        fields = [memory, '"mn"' if layout and layout.groups[0] == mn != k else '"k"']
        if layout and layout.alignment != ALIGNMENT:
            fields.append(f"alignment={layout.alignment}")
        if scales := operand.scales:
            grain = scale_grain(self.kernel, scales.side, self.schedule)
            given = [self.memory(scales), str(scales.block), f"grain={grain}"]
            if scales.mn is not None:
                given.append(f"position=lambda at: {self.size(scales.mn)}")
            if scales.codes:
                given.append(f"codes={scales.codes}")
            if scales.swizzled:
                given.append("swizzled=True")
            fields.append(f"scales=Scales({', '.join(given)})")
        return f"Operand({', '.join([*fields, *more])})"

    def activations(self, a: Operand) -> str:
        if (load := gathered_load(a)) is None:
            return self.operand(a, a.load)
        functions = Functions(self)
        position = functions.write(*load.positions)
        self.prologues += functions.lines
        return self.operand(a, load, f"position={position}")

    def stored_weights(self, b: Operand, *later_segments: Operand) -> str:
        memories = ", ".join(self.memory(each.load) for each in later_segments)
        return self.operand(b, b.load, *([f"later_segments=[{memories}]"] if memories else []))

    def weights(self, product: int) -> list[str]:
        """That product's B, for each part."""
        parts = [[dot.products[product].b for dot in part] for part in self.parts]
        if (decoder := self.resources.decoders.get(product)) is None:
            return [self.stored_weights(*segments) for segments in parts]
        functions, name = (
            DecoderFunctions(self, decoder, self.schedule.panels),
            f"prologue{product}",
        )
        prologue = functions.prologue()
        self.prologues += [*functions.lines, f"{name} = {prologue}", ""]
        loads = zip(parts, decoder.largest_loads, strict=True)
        return [self.operand(b, load, f"prologue={name}") for (b,), load in loads]

    def later_products(self) -> list[str]:
        """The fields of a sum of products."""
        (_, *later), factor, fields = self.kernel.products, self.kernel.dots[0].factor, []
        if later:
            each = (
                f"({group(k)}, {self.activations(a)}, [{', '.join(self.weights(number))}])"
                for number, (a, _, k) in enumerate(later, start=1)
            )
            fields += items("later_products=[", each, "],")
        if factor:
            fields.append(f"factor={Scope(self.leaf, self.target, self.numbers).value(factor)},")
        return fields

    def mainloop(self) -> list[str]:
        return ["promotes=True"] if self.resources.promotes else []

    def description(self) -> list[str]:
        kernel, (epilogue, accesses) = self.kernel, self.epilogue()
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={self.resources.shared_bytes(self.variant)},",
            *self.groups(),
            f"a={self.activations(kernel.products[0].a)},",
            *items("b=[", self.weights(0), "],"),
            *self.later_products(),
            *accesses,
        ]
        if kernel.offsets:
            fields.append(f"offsets={self.memory(kernel.offsets)},")
        if kernel.k_range:
            fields += items("k_range=[", map(self.memory, kernel.k_range), "],")
        fields += [f"{field}," for field in self.mainloop()]
        return [*self.prologues, *epilogue, "return FusedGemm(", *indent(fields), ")"]
