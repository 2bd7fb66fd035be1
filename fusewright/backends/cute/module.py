"""A kernel as a Python module: its generated body, and a description of it for a skeleton."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from fusewright.backends.body import access_names, indent, items, parameters, size_text
from fusewright.backends.cute.body import type_name
from fusewright.backends.cute.conventions import POSITION
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Kernel,
    MemoryOp,
    Value,
    Variant,
)
from fusewright.ir.printer import format_schedule
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

DEVICE = "fusewright.backends.cute.device"

_Kernel = TypeVar("_Kernel", bound=Kernel)


def group(axes: Axes) -> str:
    return f"Group({', '.join(f'{axis.name}={size_text(axis.extent)}' for axis in axes)})"


class Module(Generic[_Kernel]):
    """What the modules of all skeletons share: their parameters, and the frame of their text."""

    skeleton: str
    """The device module whose `launch` starts the kernel."""
    imports: Sequence[str]
    resident_ctas: int | None = 1
    """The CTAs that ptxas is to fit on an SM. With None, it chooses."""

    def __init__(self, kernel: _Kernel, variant: Variant, target: Target) -> None:
        self.kernel, self.variant, self.target = kernel, variant, target
        self.layouts = dict(zip(kernel.accesses, variant.layouts, strict=True))
        self.numbers = itertools.count()
        self.names = access_names(kernel)
        self.roles = {op.indirect.axis: POSITION for op in kernel.accesses if op.indirect}
        """The axes that device code knows by a fixed name."""

    def parameters(self) -> Iterator[list[tuple[str, str]]]:
        def address_type(op: MemoryOp) -> str:
            return "Float32" if op.buffer.role == "scalar" else "Int64"

        yield from parameters(self.kernel, address_type, "Int64")

    def spelled(self, axis: Axis) -> str:
        return self.roles.get(axis, axis.name)

    def memory(
        self, op: MemoryOp, known: Mapping[Axis, int] | None = None, holding: Value | None = None
    ) -> str:
        """`known` has the strides that are compiled in. Its bits are read as those of `holding`."""
        name = self.names[op]
        strides = ", ".join(
            f'"{self.spelled(axis)}": {(known or {}).get(axis, f"{name}_{axis.name}")}'
            for axis in self.kernel.strided(op)
        )
        columns = f", {op.access.columns}" if op.access.columns else ""
        return f"Memory({name}, {type_name(holding or op)}, {{{strides}}}{columns})"

    def size(self, size: Size) -> str:
        """`size`, with the coordinates of axes taken from `at`."""
        axes = (axis for axis in self.kernel.axes if axis.name in sizes.symbols(size))
        return size_text(size, {axis.name: f'at["{self.spelled(axis)}"]' for axis in axes})

    def description(self) -> list[str]:
        raise NotImplementedError

    def text(self) -> str:
        grouped, schedule = list(self.parameters()), self.variant.schedule
        names = [", ".join(name for name, _ in line) for line in grouped]
        typed = [", ".join(f"{name}: {kind}" for name, kind in line) for line in grouped]
        lines = [
            f'"""Fusewright emitted this {self.kernel.skeleton} kernel."""',
            "",
            "import cutlass.cute as cute",
            "from cutlass import Boolean, Float32, Int32, Int64",
            "",
            *self.imports,
            f"from {DEVICE} import ops",
            f"from {DEVICE}.control import ceil_div",
            f"from {DEVICE}.memory import Group, Memory",
            f"from {DEVICE}.sharing import shared",
            "from fusewright.ir import dtypes",
            f"from {type(schedule).__module__} import {type(schedule).__name__}",
            "",
            f"SCHEDULE = {type(schedule).__name__}({format_schedule(schedule)})",
            f"RESIDENT_CTAS = {self.resident_ctas}",
            *["", ""],
            *items("def describe(", names, "):"),
            *indent(self.description()),
            *["", ""],
            "@cute.jit(preprocess=False)",
            *items("def launch(", [*typed, "sm_count: Int64", "stream"], "):"),
            *indent(items("arguments = (", names, ")")),
            f"    {self.skeleton}.launch(describe, arguments, sm_count, stream)",
        ]
        return "\n".join(lines) + "\n"
