"""Both IRs as text. A Graph's is a stored format (see `parser.py`), a Program's is not."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from fusewright.ir.definitions import first_version
from fusewright.ir.graph import Graph, Node
from fusewright.ir.program import Kernel, Program, Schedule, Variant, access_of
from fusewright.ir.regions import Region

GRAPH_VERSION = 3
_SHOWN_REGIONS = 3


def _call(node: Node, names: Mapping[Node, str]) -> str:
    operands = [names[operand] for operand in node.operands]
    attrs = [f"{key}={value!r}" for key, value in node.attrs.items() if key != "name"]
    return f"{node.op}({', '.join(operands + attrs)})"


def format_graph(graph: Graph, *, origins: bool = False) -> str:
    """In the oldest version that holds the graph, so that older releases can read it too."""
    names = {node: node.attrs["name"] for node in graph.inputs}
    taken = set(names.values())
    fresh = (name for number in itertools.count() if (name := f"v{number}") not in taken)
    nodes = graph.nodes
    lines = [f"graph({graph.name!r}, version={max(map(first_version, nodes), default=1)})"]
    for node in nodes:
        if node not in names:
            names[node] = next(fresh)
        where = f"  # {ascii(str(node.origin))[1:-1]}" if origins and node.origin else ""
        lines.append(f"{names[node]}: {node.type} = {_call(node, names)}{where}")
    lines += [f"assert {guard} >= 0" for guard in graph.guards]
    lines += [f"write({names[place]}, {names[value]})" for place, value in graph.writes]
    lines += [f"result({names[node]})" for node in graph.results]
    return "\n".join(lines) + "\n"


def format_schedule(schedule: Schedule) -> str:
    fields = ((field, getattr(schedule, field.name)) for field in dataclasses.fields(schedule))
    return ", ".join(f"{field.name}={value!r}" for field, value in fields if value != field.default)


def format_domain(kernel: Kernel) -> str:
    groups = {name: getattr(kernel, name) for name in ("batch", "rows", "cols", "depth", "tiles")}
    return ", ".join(f"{name}={list(axes)}" for name, axes in groups.items() if axes)


def _format_range(first: int, last: int | None) -> str:
    if last is None:
        return f"from {first}"
    return f"{first} to {last}" if first else f"up to {last}"


def format_region(region: Region) -> str:
    names = {"m": "M", "n": "N", "k": "K", "batch": "a batch"}
    ranges = (f"{names[name]} {_format_range(*span)}" for name, span in region.limits.items())
    return " with ".join(ranges) or "any size"


def format_guard(variant: Variant) -> str:
    shown, rest = variant.regions[:_SHOWN_REGIONS], variant.regions[_SHOWN_REGIONS:]
    text = ", ".join(map(format_region, shown))
    if rest:
        text += f" and {len(rest)} more"
    if variant.gpu:
        text += f" as tuned on {variant.gpu}"
    return text if variant.general else f"{text}, if aligned"


def _kernel_lines(kernel: Kernel) -> Iterator[str]:
    names: dict[Node, str] = {}
    numbers = itertools.count()

    def place(edge: Node, position: tuple[Node, ...]) -> str:
        return str(access_of(edge)) + "".join(f" at {names[node]}" for node in position)

    for node in kernel.body:
        if node.op == "store":
            over = f" over {list(node.attrs['over'])}" if "over" in node.attrs else ""
            yield f"{place(node, node.operands[1:])} = {names[node.operands[0]]}{over}"
        elif node.op == "load":
            names[node] = place(node, node.operands)
        elif node.op == "const":
            names[node] = repr(node.attrs["value"])
        else:
            names[node] = f"v{next(numbers)}"
            yield f"{names[node]}: {node.dtype} = {_call(node, names)}"
    for variant in kernel.variants:
        yield f"{format_guard(variant)}: {format_schedule(variant.schedule)}"
        for edge, packing in zip(kernel.edges, variant.packings, strict=True):
            if packing:
                along = ", ".join(axis.name for axis in packing.groups[0])
                yield f"  {access_of(edge)} packed along {along or 'nothing'}"


def format_program(program: Program) -> str:
    lines = [f"program {program.name}"]
    for buffer in (*program.arguments, *program.results, *program.temporaries):
        slot = f" in slot {program.slots[buffer.name]}" if buffer.name in program.slots else ""
        shape = list(buffer.shape) if buffer.shape else ""
        lines.append(f"{buffer.role} {buffer.name}: {buffer.dtype}{shape}{slot}")
    for kernel in program.kernels:
        lines.append(f"{kernel.skeleton}({format_domain(kernel)}):")
        lines += [f"  {line}" for line in _kernel_lines(kernel)]
    return "\n".join(lines) + "\n"


def format_ir(ir: Graph | Program, *, origins: bool = False) -> str:
    return format_graph(ir, origins=origins) if isinstance(ir, Graph) else format_program(ir)
