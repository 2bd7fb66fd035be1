"""A scheduled Program without its bodies: all that launching needs, and what a bundle records."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fusewright.ir.interface import Interface
from fusewright.ir.kernels import ALIGNMENT, Access, Axes, Buffer, Count, Kernel, Signature, Variant
from fusewright.ir.program import Program
from fusewright.ir.regions import Extents, Region
from fusewright.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Edge:
    access: Access
    axes: Axes
    groups: tuple[Axes, ...] = ()
    """Those of its `Layout`, if it has one."""
    copy: str | None = None
    """The library that repacks a load. Without one, strides that do not fit rule the choice out."""
    alignment: int = ALIGNMENT
    copied: Shape = ()
    """How far along each of `axes` the copy goes."""


@dataclass(frozen=True)
class Choice:
    """One built variant."""

    library: str
    edges: tuple[Edge, ...]
    regions: tuple[Region, ...]
    cols_multiple: int
    tile_counts: tuple[tuple[str, Size, int], ...]
    """Symbols that this choice defines, each as an extent over a grain, rounded up."""
    gpu: str | None


@dataclass(frozen=True)
class Launch:
    extents: Extents
    groups: Size
    """That share the rows. A choice's range of M is for each."""
    work: Size
    """Nothing is launched when this is 0."""
    narrow: tuple[Size, ...]
    """Extents that the kernel counts in 32 bits."""
    symbols: tuple[str, ...]
    choices: tuple[Choice, ...]

    def signature(self, choice: Choice) -> Signature:
        return Signature(tuple(edge.axes for edge in choice.edges), self.symbols)


@dataclass(frozen=True, eq=False)
class Plan:
    interface: Interface
    target: str
    results: tuple[Buffer, ...]
    slots: Mapping[Buffer, int]
    launches: tuple[Launch, ...]


def make_plan(
    interface: Interface,
    program: Program,
    target: str,
    build: Callable[[Kernel, Variant], str],
    constants: Callable[[Kernel], Mapping[str, int]] = lambda kernel: {},
) -> Plan:
    """`build` makes a variant launchable and returns a name for it."""

    def choice(kernel: Kernel, variant: Variant) -> Choice:
        edges = []
        for op, layout in zip(kernel.accesses, variant.layouts, strict=True):
            edge = Edge(op.access, kernel.strided(op))
            if layout:
                edge = replace(edge, groups=layout.groups, alignment=layout.alignment)
            if layout and layout.copy:
                copy = build(layout.copy, layout.copy.variants[0])
                edge = replace(edge, copy=copy, copied=kernel.copied_extents(op))
            edges.append(edge)
        fixed = (Count(name, value, 1) for name, value in constants(kernel).items())
        counts = (*kernel.counts(variant.schedule), *fixed)
        library = build(kernel, variant)
        return Choice(
            library, tuple(edges), variant.regions, variant.n_multiple, counts, variant.gpu
        )

    def launch(kernel: Kernel) -> Launch:
        return Launch(
            kernel.extents,
            kernel.group_count,
            1 if any(map(kernel.once_per_launch, kernel.stores)) else kernel.points,
            kernel.indexed_in_32_bits,
            (*kernel.signature.symbols, *constants(kernel)),
            tuple(choice(kernel, variant) for variant in kernel.variants),
        )

    slots = {buffer: program.slots[buffer.name] for buffer in program.temporaries}
    return Plan(interface, target, program.results, slots, tuple(map(launch, program.kernels)))
