"""A scheduled Program in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusewright.ir import sizes
from fusewright.ir.kernels import Buffer, Kernel, MemoryOp, Variant
from fusewright.ir.printer import format_domain, format_guard, format_variant
from fusewright.ir.program import Program
from fusewright.passes.context import Context


def _amount(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}"


def _traffic(
    kernel: Kernel, ops: Sequence[MemoryOp], symbols: Mapping[str, int]
) -> dict[Buffer, int]:
    """The bytes of each buffer, counting each element once."""
    moved: dict[Buffer, int] = {}
    for op in ops:
        if (buffer := op.buffer).role != "scalar":
            count = moved.get(buffer, 0) + sizes.evaluate(kernel.elements_touched(op), symbols)
            moved[buffer] = min(count, sizes.evaluate(sizes.product(buffer.shape), symbols))
    return {buffer: count * buffer.dtype.size for buffer, count in moved.items()}


def _kernel_lines(kernel: Kernel, chosen: Variant, symbols: Mapping[str, int]) -> Iterator[str]:
    if kernel.flops:
        work = _amount(sizes.evaluate(kernel.flops, symbols), "FLOP")
        yield f"does    {work}" + (f", {kernel.parts} parts to a tile" if kernel.parts > 1 else "")
    for verb, ops in (("reads ", kernel.loads), ("writes", kernel.stores)):
        if moved := _traffic(kernel, ops, symbols):
            each = ", ".join(
                f"{buffer.name} {_amount(count, 'B')}" for buffer, count in moved.items()
            )
            yield f"{verb}  {_amount(sum(moved.values()), 'B')}: {each}"
    if kernel.group_count != 1 and kernel.variants[1:]:
        yield "M below is the mean number of rows in a group"
    for variant in kernel.variants:
        mark = " (this call)" if variant is chosen and kernel.variants[1:] else ""
        yield f"for {format_guard(variant)}{mark}: {format_variant(variant)}"
    for op, layout in zip(kernel.accesses, chosen.layouts, strict=True):
        if layout and layout.copy and not layout.expected(op.access):
            yield (
                f"copies {op.access} first, unless its rows turn out dense and a multiple of "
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
        symbols |= {count.symbol: count.at(symbols) for count in kernel.counts(chosen)}
        title = f"kernel {number}: {kernel.skeleton}({format_domain(kernel)})"
        yield title, list(_kernel_lines(kernel, chosen, symbols))


def unfused(program: Program) -> list[str]:
    read = {load.buffer.name for kernel in program.kernels for load in kernel.loads}
    return [f"{name}, the {reason}" for name, reason in program.reasons.items() if name in read]


def explain(program: Program, context: Context, example: Mapping[str, int]) -> str:
    sections = list(kernel_reports(program, example))
    if reasons := unfused(program):
        sections.append(("not fused:", reasons))
    lines = heading(program, context, example)
    for title, items in sections:
        lines += ["", title, *(f"  {item}" for item in items)]
    return "\n".join(lines)
