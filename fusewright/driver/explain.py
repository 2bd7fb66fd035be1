"""A scheduled Program in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.driver.forecast import Forecast, KernelForecast, Times
from fusewright.ir import sizes
from fusewright.ir.printer import format_domain, format_guard, format_variant
from fusewright.ir.program import Program
from fusewright.passes.backward import Parted
from fusewright.passes.context import Context


def _amount(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}"


def _times(times: Times) -> str:
    estimate, floor = (f"{seconds * 1e6:,.1f} us" for seconds in (times.seconds, times.floor))
    ratio = f", {times.seconds / times.floor:.1f} times its floor of {floor}" if times.floor else ""
    return f"about {estimate}{ratio}"


def _kernel_lines(forecast: KernelForecast, symbols: Mapping[str, int]) -> Iterator[str]:
    kernel, chosen, times = forecast
    if kernel.flops:
        work = _amount(kernel.flops_needed(symbols), "FLOP")
        yield f"does    {work}" + (f", {kernel.parts} parts to a tile" if kernel.parts > 1 else "")
    for verb, ops in (("reads ", kernel.loads), ("writes", kernel.stores)):
        if moved := kernel.traffic(ops, symbols):
            each = ", ".join(
                f"{buffer.name} {_amount(count, 'B')}" for buffer, count in moved.items()
            )
            yield f"{verb}  {_amount(sum(moved.values()), 'B')}: {each}"
    if times:
        yield f"takes   {_times(times)}"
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


def _totals(forecast: Forecast) -> Iterator[str]:
    kernels, symbols = [each.kernel for each in forecast.kernels], forecast.symbols
    moved = sum(kernel.bytes_moved(symbols) for kernel in kernels)
    flops = sum(kernel.flops_needed(symbols) for kernel in kernels)
    work = f"{_amount(flops, 'FLOP')}, " if flops else ""
    workspace = _amount(forecast.workspace, "B") + " of" if forecast.workspace else "no"
    yield f"total: {work}{_amount(moved, 'B')} moved, {workspace} workspace"
    if times := forecast.times:
        yield f"time:  {_times(times)}"
        yield f"Times are a model's estimates for the {times.card}, not measurements."


def heading(program: Program, context: Context, forecast: Forecast) -> list[str]:
    count = len(program.kernels)
    title = (
        f"{program.name}: {count} kernel{'s' * (count != 1)} for {context.target.name}, "
        f"by the {context.backend.name} backend"
    )
    given = ", ".join(f"{name} = {value}" for name, value in forecast.given.items())
    return [title, *([f"sizes: {given}"] if given else []), *_totals(forecast)]


def kernel_reports(forecast: Forecast) -> Iterator[tuple[str, list[str]]]:
    for number, each in enumerate(forecast.kernels):
        title = f"kernel {number}: {each.kernel.skeleton}({format_domain(each.kernel)})"
        yield title, list(_kernel_lines(each, forecast.symbols))


def unfused(program: Program) -> list[str]:
    read = {load.buffer.name for kernel in program.kernels for load in kernel.loads}
    return [f"{name}, the {reason}" for name, reason in program.reasons.items() if name in read]


def saved_values(parts: Parted, result_count: int, symbols: Mapping[str, int]) -> str:
    """What a forward pass keeps for the backward pass, beyond its arguments and its own results."""
    total, lines = 0, []
    for node, slot in list(parts.saved.items())[1:]:
        count = node.dtype.size * sizes.evaluate(sizes.product(node.shape), symbols)
        if slot.kind == "argument":
            lines.append(f"{slot.key}, an argument")
        elif slot.key < result_count:
            lines.append(f"out.{slot.key}, a result")
        else:
            where = f" from {node.origin}" if node.origin else ""
            lines.append(
                f"out.{slot.key} as {node.attrs['name']}, {_amount(count, 'B')}: {node.type}{where}"
            )
            total += count
    title = f"saved for the backward pass: {_amount(total, 'B')} more"
    return "\n".join([title, *(f"  {line}" for line in lines)])


def explain(program: Program, context: Context, forecast: Forecast) -> str:
    sections = list(kernel_reports(forecast))
    if reasons := unfused(program):
        sections.append(("not fused:", reasons))
    lines = heading(program, context, forecast)
    for title, items in sections:
        lines += ["", title, *(f"  {item}" for item in items)]
    return "\n".join(lines)
