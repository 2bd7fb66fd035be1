"""Independent work that shares a GEMM's launch: other products of its A, and single values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fusewright.ir.kernels import Buffer, Dot, Fill, GemmKernel, Kernel, Reduce, buffers_of, rebuild
from fusewright.passes.fusion.gemm.kernels import Declines, as_segments
from fusewright.passes.fusion.gemm.rule import GemmGroup
from fusewright.passes.fusion.stages import Stage, operand_kinds


def with_siblings_joined(
    groups: Sequence[tuple[Stage, GemmGroup]], declines: Declines
) -> list[GemmKernel]:
    """The groups' kernels. Products of one A that do not wait for each other become segments."""
    clusters: list[list[tuple[Stage, GemmGroup]]] = []
    latest: dict[Hashable, list[tuple[Stage, GemmGroup]]] = {}
    for stage, group in groups:
        kind = operand_kinds(stage.products[0])
        if kind not in latest or stage.waits_for(group.members) >= latest[kind][0][0].number:
            latest[kind] = []
            clusters.append(latest[kind])
        latest[kind].append((stage, group))

    kernels: list[GemmKernel] = []
    for cluster in clusters:
        components = [component for _, group in cluster for component in group.components]
        whole = as_segments(components, declines) if cluster[1:] and components[1:] else None
        kernels += [whole] if whole else [k for _, group in cluster for k in group.kernels]
    return kernels


def _only_passes_values_on(kernel: Kernel) -> bool:
    gathers = any(load.indirect for load in kernel.loads)
    updates = buffers_of(kernel.loads) & buffers_of(kernel.stores)
    reduces = any(isinstance(value, Reduce | Dot) for value in kernel.body)
    return not (kernel.axes or reduces or gathers or updates)


def with_single_values_joined(ordered: Sequence[Kernel], declines: Declines) -> list[Kernel]:
    """A kernel that only passes on a value, such as a static scale, rides on the GEMM before it."""
    done: list[Kernel] = []
    last_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    host = -1
    for kernel in ordered:
        number = len(done)
        blocked = max(
            *(last_write.get(buffer, -1) for buffer in buffers_of(kernel.accesses)),
            *(last_use.get(buffer, -1) for buffer in buffers_of(kernel.stores)),
        )
        if blocked < host and _only_passes_values_on(kernel):
            fills = (Fill(s.access, s.value, (), indirect=s.indirect) for s in kernel.stores)
            joined = replace(done[host], stores=rebuild([*done[host].stores, *fills]))
            if not declines(joined):
                done[host], number = joined, host
        if number == len(done):
            done.append(kernel)
            host = number if isinstance(kernel, GemmKernel) else host
        for table, ops in ((last_use, kernel.accesses), (last_write, kernel.stores)):
            table.update({b: max(number, table.get(b, -1)) for b in buffers_of(ops)})
    return done
