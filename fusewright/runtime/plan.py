"""A scheduled Program without its bodies: all that launching needs, and what a bundle records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.ir import sizes
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import (
    ALIGNMENT,
    Access,
    Axes,
    Buffer,
    Count,
    Kernel,
    Layout,
    MemoryOp,
    Signature,
    Variant,
    buffers_of,
)
from fusewright.ir.program import Program
from fusewright.ir.regions import Extents, Region
from fusewright.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Argument:
    """How a launch finds the address and the strides of one load or store."""

    access: Access
    axes: Axes
    groups: tuple[Axes, ...] = ()
    """The groups of its `Layout`, if it has one."""
    copy: str | None = None
    """The library that repacks a load. Without one, strides that do not fit rule the choice out."""
    alignment: int = ALIGNMENT
    copied: Shape = ()
    """How far along each of `axes` the copy goes."""


@dataclass(frozen=True)
class Choice:
    """One built variant."""

    library: str
    arguments: tuple[Argument, ...]
    regions: tuple[Region, ...]
    n_multiple: int
    counts: tuple[Count, ...]
    """The symbols that this choice defines."""
    gpu: str | None


@dataclass(frozen=True)
class Launch:
    extents: Extents
    groups: Size
    """The number of groups that share the rows. A choice's range of M is for each group."""
    work: Size
    """Nothing is launched when this is 0."""
    indexed_in_32_bits: tuple[Size, ...]
    """Extents that the kernel counts in 32 bits."""
    symbols: tuple[str, ...]
    choices: tuple[Choice, ...]

    def signature(self, choice: Choice) -> Signature:
        return Signature(tuple(argument.axes for argument in choice.arguments), self.symbols)


@dataclass(frozen=True, eq=False)
class Plan:
    interface: Interface
    target: str
    results: tuple[Buffer, ...]
    slots: Mapping[Buffer, int]
    launches: tuple[Launch, ...]


class _Planner:
    def __init__(
        self,
        program: Program,
        build: Callable[[Kernel, Variant], str],
        constants: Callable[[Kernel], Mapping[str, int]],
    ) -> None:
        self.build, self.constants = build, constants
        self.slots = {buffer: program.slots[buffer.name] for buffer in program.temporaries}
        self.first_free_slot = len(set(self.slots.values()))

    def argument(self, kernel: Kernel, op: MemoryOp, layout: Layout | None) -> Argument:
        argument = Argument(op.access, kernel.strided(op))
        if layout:
            argument = replace(argument, groups=layout.groups, alignment=layout.alignment)
        if layout and layout.copy:
            copy = self.build(layout.copy, layout.copy.variants[0])
            argument = replace(argument, copy=copy, copied=kernel.copied_extents(op))
        return argument

    def choice(self, kernel: Kernel, variant: Variant) -> Choice:
        fixed = (Count(name, value, 1) for name, value in self.constants(kernel).items())
        counts = (*kernel.counts(variant), *fixed)
        if steps := kernel.steps(variant):
            # This choice only switches on the launches of its steps, and is itself never run.
            library, arguments = self.build(steps[0], steps[0].variants[0]), []
        else:
            layouts = zip(kernel.accesses, variant.layouts, strict=True)
            arguments = [self.argument(kernel, op, layout) for op, layout in layouts]
            library = self.build(kernel, variant)
        return Choice(
            library, tuple(arguments), variant.regions, variant.n_multiple, counts, variant.gpu
        )

    def launch(self, kernel: Kernel) -> Launch:
        return Launch(
            kernel.extents,
            kernel.group_count,
            1 if any(map(kernel.once_per_launch, kernel.stores)) else kernel.points,
            kernel.indexed_in_32_bits,
            (*kernel.signature.symbols, *self.constants(kernel)),
            tuple(self.choice(kernel, variant) for variant in kernel.variants),
        )

    def switched(self, steps: Sequence[Kernel], switch: str) -> Iterator[Launch]:
        """The launches of a split, which have work and partials only if `switch` is 1, not 0."""
        on, buffers = sizes.symbol(switch), {}
        for slot, old in enumerate(buffers_of(steps[0].stores), start=self.first_free_slot):
            shape = on * old.shape[0], *old.shape[1:]
            buffers[old] = replace(old, name=f"{switch}.{old.name}", shape=shape)
            self.slots[buffers[old]] = slot

        def moved(argument: Argument) -> Argument:
            buffer = buffers.get(argument.access.buffer, argument.access.buffer)
            return replace(argument, access=replace(argument.access, buffer=buffer))

        for launch in map(self.launch, steps):
            choices = (replace(c, arguments=tuple(map(moved, c.arguments))) for c in launch.choices)
            yield replace(launch, work=on * launch.work, choices=tuple(choices))

    def launches(self, number: int, kernel: Kernel) -> Iterator[Launch]:
        """The kernel's own launch, whose choice decides which of the later ones take its place."""
        launch = self.launch(kernel)
        switches = {i: f"split{number}_{i}" for i, v in enumerate(kernel.variants) if v.split}
        choices = []
        for chosen, choice in enumerate(launch.choices):
            settings = (Count(name, int(i == chosen), 1) for i, name in switches.items())
            choices.append(replace(choice, counts=(*choice.counts, *settings)))
        unsplit = 1 - sizes.total(map(sizes.symbol, switches.values()))
        yield replace(launch, work=unsplit * launch.work, choices=tuple(choices))
        for i, name in switches.items():
            yield from self.switched(kernel.steps(kernel.variants[i]), name)


def make_plan(
    interface: Interface,
    program: Program,
    target: str,
    build: Callable[[Kernel, Variant], str],
    constants: Callable[[Kernel], Mapping[str, int]] = lambda kernel: {},
) -> Plan:
    """`build` makes a variant launchable and returns a name for it."""
    planner = _Planner(program, build, constants)
    launches = [x for each in enumerate(program.kernels) for x in planner.launches(*each)]
    return Plan(interface, target, program.results, planner.slots, tuple(launches))
