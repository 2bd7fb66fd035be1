"""A scheduled Program without its bodies: all that launching needs, and what a bundle records."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fusewright.ir.interface import Interface
from fusewright.ir.program import (
    ALIGNMENT,
    Access,
    Axes,
    Buffer,
    Kernel,
    Program,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.regions import Extents, Region
from fusewright.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Edge:
    access: Access
    axes: Axes
    groups: tuple[Axes, ...] = ()
    """Those of its `Packing`, if it has one."""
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
        for node, packing in zip(kernel.edges, variant.packings, strict=True):
            edge = Edge(access_of(node), kernel.strided(node))
            if packing:
                edge = replace(edge, groups=packing.groups, alignment=packing.alignment)
            if packing and packing.copy:
                copy = build(packing.copy, packing.copy.variants[0])
                edge = replace(edge, copy=copy, copied=kernel.copied_extents(node))
            edges.append(edge)
        counts = tuple(
            (str(a.extent), n, grain) for a, n, grain in kernel.tile_counts(variant.schedule)
        )
        return Choice(
            build(kernel, variant),
            tuple(edges),
            variant.regions,
            variant.cols_multiple,
            (*counts, *((name, value, 1) for name, value in constants(kernel).items())),
            variant.gpu,
        )

    def launch(kernel: Kernel) -> Launch:
        rows, gemm = kernel.height, kernel.skeleton == "gemm"
        groups = (kernel.batch, kernel.rows, kernel.cols, kernel.depth) if gemm else ()
        work = extent_of((*kernel.batch, *kernel.rows, *kernel.cols)) if gemm else rows
        if any(map(kernel.for_whole_launch, kernel.stores)):
            work = 1
        choices = tuple(choice(kernel, variant) for variant in kernel.variants)
        return Launch(
            kernel.extents,
            kernel.group_count,
            work,
            tuple(map(extent_of, groups)),
            (*kernel.symbols, *constants(kernel)),
            choices,
        )

    slots = {buffer: program.slots[buffer.name] for buffer in program.temporaries}
    return Plan(interface, target, program.results, slots, tuple(map(launch, program.kernels)))
