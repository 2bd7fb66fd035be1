"""`explain` as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from html import escape

from fusewright.driver.explain import heading, kernel_reports, unfused
from fusewright.driver.forecast import Forecast
from fusewright.driver.lowered import Lowered
from fusewright.ir.drawing import colour, draw
from fusewright.ir.printer import format_guard, format_ir
from fusewright.passes import run_passes

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem; color: #1c2128; background: white }
main { display: flex; flex-wrap: wrap; gap: 0 2rem; align-items: flex-start }
main > section { flex: 1 1 30rem; min-width: 0; overflow-x: auto }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
h3 { font-size: 1rem; margin: 1.2rem 0 .4rem; padding: .3rem .6rem; border-radius: 4px }
pre { font-size: 12.5px; margin: .4rem 0; padding: .6rem; overflow-x: auto; background: #f6f8fa }
summary { cursor: pointer }
ins, del { text-decoration: none }
ins { background: #d3f5dc }
del { background: #ffe0de }
svg path { fill: none; stroke: #8b949e }
svg rect { stroke: #57606a }
svg text { font: 12px monospace; text-anchor: middle }
</style>"""


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{escape(summary)}</summary><pre>{content}</pre></details>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _kernels(lowered: Lowered, forecast: Forecast) -> Iterator[str]:
    reports = kernel_reports(forecast)
    for number, (kernel, (title, lines)) in enumerate(
        zip(lowered._program.kernels, reports, strict=True)
    ):
        yield f'<h3 style="background: {colour(number)}">{escape(title)}</h3>'
        yield _list(lines)
        for variant in kernel.variants:
            source = escape(lowered._source(kernel, variant))
            yield _folded(f"source for {format_guard(variant)}", source)


def _passes(lowered: Lowered) -> Iterator[str]:
    before = format_ir(lowered._graph)
    yield _folded("trace", escape(format_ir(lowered._graph, origins=True)))
    for name, ir in run_passes(lowered._graph, lowered._context):
        after = format_ir(ir)
        diff = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
        changes = list(diff)[2:]
        tags = {"+": "ins", "-": "del"}
        marked = ("<{0}>{1}</{0}>".format(tags.get(x[0], "span"), escape(x)) for x in changes)
        yield _folded(name, "\n".join(marked)) if changes else f"<div>{name}: no change</div>"
        before = after


def page(lowered: Lowered) -> str:
    program, forecast = lowered._program, lowered._forecast()
    title, *totals = map(escape, heading(program, lowered._context, forecast))
    reasons = unfused(program)
    parts = [
        _HEAD,
        f"<title>{title}</title><h1>{title}</h1>",
        *(f"<p>{line}</p>" for line in totals),
        "<main><section><h2>Values</h2>",
        "<p>Square boxes are in memory. Point at a box for its type and your line.</p>",
        draw(program),
        "</section><section><h2>Kernels</h2>",
        *_kernels(lowered, forecast),
        *(["<h2>Not fused</h2>", _list(reasons)] if reasons else []),
        "<h2>Passes</h2>",
        *_passes(lowered),
        "</section></main></html>",
    ]
    return "\n".join(parts) + "\n"
