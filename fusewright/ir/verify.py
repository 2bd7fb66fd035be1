"""What makes a Program well formed. Each kind of kernel adds its own rules, as `violations`."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import sizes
from fusewright.ir.definitions import check_node
from fusewright.ir.graph import Graph, Node
from fusewright.ir.invalid import InvalidIR, require
from fusewright.ir.kernels import Kernel, Pointwise, buffers_of, free_symbols, names_of
from fusewright.ir.program import Program
from fusewright.ir.regions import EVERYWHERE
from fusewright.ir.verify_graph import verify_graph


def _check_types(value: Pointwise) -> None:
    """A body's pointwise ops have the type rules of the Graph's."""
    operands = tuple(Node("scalar", (), operand.dtype) for operand in value.operands)
    check_node(Node(value.op, operands, value.dtype))


def _violations(kernel: Kernel, known: set[str]) -> Iterator[str]:
    yield from kernel.violations()
    names = names_of(kernel.axes)
    if len(names) != len(kernel.axes):
        yield "a kernel's axes must have distinct names"
    for value, used in free_symbols(kernel.body).items():
        if unknown := used - known - names:
            yield f"{value.op}: uses the unknown symbols {sorted(unknown)}"
    for op in kernel.accesses:
        if len(op.access.index) != len(op.buffer.shape):
            yield f"{op.op}: needs an index for each dimension of {op.buffer.name}"
        if op.dtype != op.buffer.dtype:
            yield f"{op.op}: must have the type of {op.buffer.name}"
    for store in kernel.stores:
        placed = names_of((*kernel.strided(store), *kernel.implicit_axes))
        if not kernel.varies[store] <= placed.union(
            *map(kernel.varies.__getitem__, store.positions)
        ):
            yield f"store: writes several values to one element of {store.buffer.name}"
    for variant in kernel.variants:
        if len(variant.layouts) != len(kernel.accesses):
            yield "a variant needs a layout for each access"
        for step in kernel.steps(variant):
            yield from _violations(step, known)
    for last in kernel.variants[-1:]:
        if last.regions != EVERYWHERE or not last.general:
            yield "the last variant must take any call"


def verify_program(program: Program) -> None:
    known = sizes.symbols(*(size for buffer in program.arguments for size in buffer.shape))
    ready = set(program.arguments)
    for kernel in program.kernels:
        known |= sizes.symbols(*(axis.extent for axis in kernel.partial_axes))
        for rule in _violations(kernel, known):
            raise InvalidIR(rule)
        for value in kernel.find(Pointwise):
            _check_types(value)
        for buffer in buffers_of(kernel.loads):
            require(buffer in ready or 0 in buffer.shape, f"load: nothing wrote {buffer.name}")
        ready |= buffers_of(kernel.stores)
    for buffer in program.results:
        require(buffer in ready or 0 in buffer.shape, f"nothing writes {buffer.name}")


def verify(ir: Graph | Program) -> None:
    if isinstance(ir, Graph):
        verify_graph(ir)
    else:
        verify_program(ir)
