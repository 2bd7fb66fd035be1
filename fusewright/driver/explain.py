"""A scheduled Program in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.printer import format_domain, format_guard, format_schedule
from fusewright.ir.program import AT, Buffer, Kernel, Program, Variant, access_of, extent_of
from fusewright.ir.sizes import Size
from fusewright.passes.context import Context


def _amount(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}"


def _touched(kernel: Kernel, edge: Node) -> Size:
    """Elements. Scales are all read, and a gather or a scatter has one for each position."""
    access = access_of(edge)
    if edge in kernel.mainloop_loads and edge not in kernel.operands:
        return sizes.product(access.buffer.shape)
    moving = (axis for axis in kernel.axes if axis.name in kernel.varies[edge])
    return extent_of(moving if access.among([AT]) else access.among(kernel.axes))


def _traffic(kernel: Kernel, edges: list[Node], symbols: Mapping[str, int]) -> dict[Buffer, int]:
    """Bytes for each buffer, counting each element once."""
    moved: dict[Buffer, int] = {}
    for edge in edges:
        buffer = access_of(edge).buffer
        if buffer.role != "scalar":
            count = moved.get(buffer, 0) + sizes.evaluate(_touched(kernel, edge), symbols)
            moved[buffer] = min(count, sizes.evaluate(sizes.product(buffer.shape), symbols))
    return {buffer: count * buffer.dtype.size for buffer, count in moved.items()}


def _kernel_lines(kernel: Kernel, chosen: Variant, symbols: Mapping[str, int]) -> Iterator[str]:
    if kernel.skeleton == "gemm":
        points = extent_of((*(() if kernel.offsets else kernel.batch), *kernel.depth))
        packed = any("e2m1x2" in x.attrs.get("codes", ()) for x in kernel.mainloop_loads)
        points = points * kernel.height * kernel.width * (1 + packed)
        work = _amount(2 * kernel.parts * sizes.evaluate(points, symbols), "FLOP")
        yield f"does    {work}" + (f", {kernel.parts} parts to a tile" if kernel.parts > 1 else "")
    for verb, edges in (("reads ", kernel.find("load")), ("writes", list(kernel.stores))):
        moved = _traffic(kernel, edges, symbols)
        if moved:
            each = ", ".join(
                f"{buffer.name} {_amount(count, 'B')}" for buffer, count in moved.items()
            )
            yield f"{verb}  {_amount(sum(moved.values()), 'B')}: {each}"
    if kernel.offsets and kernel.variants[1:]:
        yield "M below is the mean number of rows in a group"
    for variant in kernel.variants:
        mark = " (this call)" if variant is chosen and kernel.variants[1:] else ""
        yield f"for {format_guard(variant)}{mark}: {format_schedule(variant.schedule)}"
    for edge, packing in zip(kernel.edges, chosen.packings, strict=True):
        if packing and packing.copy and not packing.expected(access_of(edge)):
            yield (
                f"copies {access_of(edge)} first, unless its rows turn out dense and a multiple of "
                "16 bytes apart"
            )


def heading(program: Program, context: Context, example: Mapping[str, int]) -> list[str]:
    count = len(program.kernels)
    title = (
        f"{program.name}: {count} kernel{'s' * (count != 1)} for {context.target.name}, "
        f"by the {context.backend.name} backend"
    )
    given = ", ".join(f"{name} = {value}" for name, value in example.items())
    return [title, f"sizes: {given}"] if example else [title]


def kernel_reports(program: Program, example: Mapping[str, int]) -> Iterator[tuple[str, list[str]]]:
    """`example` gives the symbols the values that bytes are counted for."""
    symbols = dict(example)
    for number, kernel in enumerate(program.kernels):
        chosen = kernel.untuned(kernel.extents_at(symbols))
        for axis, extent, grain in kernel.tile_counts(chosen.schedule):
            symbols[str(axis.extent)] = sizes.ceil_div(sizes.evaluate(extent, symbols), grain)
        title = f"kernel {number}: {kernel.skeleton}({format_domain(kernel)})"
        yield title, list(_kernel_lines(kernel, chosen, symbols))


def unfused(program: Program) -> list[str]:
    read = {access_of(node).buffer.name for k in program.kernels for node in k.find("load")}
    return [f"{name}, the {reason}" for name, reason in program.reasons.items() if name in read]


def explain(program: Program, context: Context, example: Mapping[str, int]) -> str:
    sections = list(kernel_reports(program, example))
    if reasons := unfused(program):
        sections.append(("not fused:", reasons))
    lines = heading(program, context, example)
    for title, items in sections:
        lines += ["", title, *(f"  {item}" for item in items)]
    return "\n".join(lines)
