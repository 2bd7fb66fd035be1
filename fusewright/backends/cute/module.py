"""A kernel as a Python module: its generated body, and a description of it for a skeleton."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from fusewright.backends.body import edge_names, indent, items, size_text
from fusewright.backends.cute.body import type_name
from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.printer import format_schedule
from fusewright.ir.program import Axes, Axis, Kernel, Variant, access_of
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

DEVICE = "fusewright.backends.cute.device"


def group(axes: Axes) -> str:
    return f"Group({', '.join(f'{axis.name}={size_text(axis.extent)}' for axis in axes)})"


class Module:
    """What both skeletons share: the parameters, in the order that `Kernel` lays down."""

    skeleton: str
    imports: Sequence[str]

    def __init__(self, kernel: Kernel, variant: Variant, target: Target) -> None:
        self.kernel, self.variant, self.target = kernel, variant, target
        self.packings = dict(zip(kernel.edges, variant.packings, strict=True))
        self.numbers = itertools.count()
        self.names = edge_names(kernel)

    def by_value(self, edge: Node) -> bool:
        return access_of(edge).buffer.role == "scalar"

    def parameters(self) -> Iterator[list[tuple[str, str]]]:
        for edge, name in self.names.items():
            strides = [(f"{name}_{axis.name}", "Int64") for axis in self.kernel.strided(edge)]
            yield [(name, "Float32" if self.by_value(edge) else "Int64"), *strides]
        if self.kernel.symbols:
            yield [(name, "Int64") for name in self.kernel.symbols]

    def memory(self, edge: Node, known: Mapping[Axis, int] | None = None) -> str:
        name = self.names[edge]
        strides = ", ".join(
            f'"{axis.name}": {(known or {}).get(axis, f"{name}_{axis.name}")}'
            for axis in self.kernel.strided(edge)
        )
        span = self.kernel.skeleton == "gemm" and self.kernel.span(edge)
        return f"Memory({name}, {type_name(edge)}, {{{strides}}}{f', {span}' if span else ''})"

    def size(self, size: Size) -> str:
        """With the axes' coordinates taken from `at`."""
        axes = sizes.symbols(size) & {axis.name for axis in self.kernel.axes}
        return size_text(size, {name: f'at["{name}"]' for name in axes})

    def description(self) -> list[str]:
        raise NotImplementedError

    def text(self) -> str:
        parameters, schedule = list(self.parameters()), self.variant.schedule
        names = [", ".join(name for name, _ in line) for line in parameters]
        typed = [", ".join(f"{name}: {kind}" for name, kind in line) for line in parameters]
        lines = [
            f'"""A {self.kernel.skeleton} kernel, emitted by Fusewright."""',
            "",
            "import cutlass.cute as cute",
            "from cutlass import Boolean, Float32, Int32, Int64",
            "",
            *self.imports,
            f"from {DEVICE}.control import ceil_div",
            f"from {DEVICE}.memory import Group, Memory",
            f"from {DEVICE}.sharing import shared",
            "from fusewright.ir import dtypes",
            f"from {type(schedule).__module__} import {type(schedule).__name__}",
            "",
            f"SCHEDULE = {type(schedule).__name__}({format_schedule(schedule)})",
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
