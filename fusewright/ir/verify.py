"""What makes a Program well formed."""

from __future__ import annotations

from fusewright.ir import sizes
from fusewright.ir.chunks import chunk_sizes
from fusewright.ir.definitions import check_pointwise
from fusewright.ir.graph import Graph
from fusewright.ir.invalid import require
from fusewright.ir.ops import POINTWISE
from fusewright.ir.program import GROUP, PAIR, Kernel, Program, access_of, buffers_of, free_symbols
from fusewright.ir.regions import EVERYWHERE
from fusewright.ir.verify_graph import verify_graph


def _verify_gemm(kernel: Kernel) -> None:
    dots = kernel.find("dot")
    require(len({dot.operands[0] for dot in dots}) == 1, "a GEMM has exactly one A operand")
    depth = {axis.name for axis in kernel.depth}
    for node in kernel.body:
        if node.op == "dot":
            a, b = node.operands[:2]
            in_memory = all(operand.op == "load" for operand in node.operands)
            require(in_memory, "reads its operands from memory", node)
            require(not access_of(a).among(kernel.cols), "A must not vary by column", node)
            require(not access_of(b).among(kernel.rows), "B must not vary by row", node)
        else:
            leaks = any(kernel.varies[operand] & depth for operand in node.operands)
            require(not leaks, "only a dot may use values that vary with depth", node)
        if any(operand.op == "reduce" for operand in node.operands):
            require(node.op == "store", "a GEMM cannot use its own reduction", node)
    require(not (kernel.seams and kernel.find("reduce")), "ranges of columns cannot be reduced")

    for node in kernel.find("block_reduce"):
        for group in (kernel.rows, kernel.cols):
            folded = tuple(axis for axis in group if axis in node.attrs["over"])
            require(group[len(group) - len(folded) :] == folded, "must fold trailing axes", node)
    for node in kernel.find("reduce"):
        for group in (kernel.rows, kernel.cols):
            whole = len({axis in node.attrs["over"] for axis in group}) <= 1
            require(whole, "must cover all rows or none, and all columns or none", node)


def _verify_row(kernel: Kernel) -> None:
    require(not (kernel.find("dot") or kernel.batch or kernel.depth), "a row kernel has no GEMM")
    require(bool(chunk_sizes(kernel)), "a row kernel's blocks must fit a warp")
    for node in kernel.find("reduce"):
        over = node.attrs["over"]
        start = kernel.cols.index(over[0]) if over[0] in kernel.cols else None
        if start is not None:
            require(kernel.cols[start : start + len(over)] == over, "must fold adjacent axes", node)
        outside = {axis.name for axis in (*kernel.rows, *kernel.cols[: start or 0])}
        require(kernel.varies[node] <= outside, "must give one value a row or a block", node)


def _verify_kernel(kernel: Kernel, known: set[str]) -> None:
    names = [axis.name for axis in kernel.axes]
    require(len(set(names)) == len(names), "a kernel's axes must have distinct names")
    for node, used in free_symbols(kernel.body).items():
        require(used <= known | set(names), f"uses unknown symbols among {sorted(used)}", node)
        if node.op in POINTWISE:
            check_pointwise(node)
    for edge in kernel.edges:
        access = access_of(edge)
        require(len(access.index) == len(access.buffer.shape), "needs an index an axis", edge)
        require(edge.dtype == access.buffer.dtype, "must have its buffer's type", edge)
    for edge in kernel.stores:
        placed = {axis.name for axis in kernel.strided(edge)}
        placed.update(*(kernel.varies[position] for position in edge.operands[1:]))
        placed.update([GROUP] if kernel.offsets else [])
        require(kernel.varies[edge] <= placed, "writes several values to one element", edge)
        paired = PAIR.name not in placed or edge.operands[0].op == "pair"
        require(paired, "needs a pair of values", edge)
    (_verify_gemm if kernel.skeleton == "gemm" else _verify_row)(kernel)
    if kernel.variants:
        require(
            kernel.variants[-1].regions == EVERYWHERE and kernel.variants[-1].general,
            "the last variant must take any call",
        )
    for variant in kernel.variants:
        require(len(variant.packings) == len(kernel.edges), "a variant has a packing an edge")


def verify_program(program: Program) -> None:
    known = sizes.symbols(*(size for buffer in program.arguments for size in buffer.shape))
    ready = set(program.arguments)
    for kernel in program.kernels:
        known |= sizes.symbols(*(axis.extent for axis in kernel.tiles))
        _verify_kernel(kernel, known)
        for node in kernel.find("load"):
            buffer = access_of(node).buffer
            require(buffer in ready or 0 in buffer.shape, f"nothing wrote {buffer.name}", node)
        ready |= buffers_of(kernel.stores)
    for buffer in program.results:
        require(buffer in ready or 0 in buffer.shape, f"nothing writes {buffer.name}")


def verify(ir: Graph | Program) -> None:
    if isinstance(ir, Graph):
        verify_graph(ir)
    else:
        verify_program(ir)
