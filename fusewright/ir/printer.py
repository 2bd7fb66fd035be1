"""Both IRs as text. A Graph's is a stored format (see `parser.py`), a Program's is not."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from fusewright.ir.definitions import first_version
from fusewright.ir.graph import Graph, Node
from fusewright.ir.kernels import (
    EACH_STEP,
    Attention,
    Const,
    Dot,
    Fill,
    Index,
    Kernel,
    Load,
    MemoryOp,
    Operand,
    Pair,
    ReducingLoad,
    Reduction,
    Schedule,
    Scores,
    Statistic,
    Store,
    Unpair,
    Value,
    Variant,
)
from fusewright.ir.program import Program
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


def format_variant(variant: Variant) -> str:
    text = format_schedule(variant.schedule)
    if variant.split:
        count = "" if variant.split.ranges == EACH_STEP else f"{variant.split.ranges} "
        text += f", split into {count}ranges that a second kernel adds"
    return text


def format_domain(kernel: Kernel) -> str:
    return ", ".join(f"{name}={list(axes)}" for name, axes in kernel.domain.items() if axes)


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


def _format_operand(operand: Operand, names: Mapping[Value, str]) -> str:
    if (scales := operand.scales) is None:
        return names[operand.body]
    fields = [names[operand.body], names[scales], f"block={scales.block}"]
    if scales.mn is not None:
        fields.append(f"mn={scales.mn}")
    if scales.codes:
        fields.append(f"codes={scales.codes}")
    if scales.swizzled:
        fields.append("swizzled=True")
    return f"scaled({', '.join(fields)})"


def _format_value(value: Value, names: Mapping[Value, str]) -> str:
    arguments = [names[operand] for operand in value.operands]
    match value:
        case Index():
            arguments.append(str(value.value))
        case Reduction():
            arguments += [f"kind={value.kind!r}", f"over={list(value.over)}"]
        case Pair():
            arguments.append(f"axis={value.axis.name}")
        case Unpair():
            arguments.append(f"{value.axis.name}={value.part}")
        case Scores():
            arguments = [" * ".join(arguments), f"over={list(value.binds)}"]
        case Statistic():
            arguments.append(f"kind={value.kind!r}")
        case Attention():
            arguments[2:] = [f"keys={':'.join(arguments[2:])}"]
        case Dot():
            pairs = ([_format_operand(x, names) for x in (a, b)] for a, b, _ in value.products)
            arguments = [" + ".join(f"{a} * {b}" for a, b in pairs)]
            if value.factor:
                arguments.append(f"factor={names[value.factor]}")
            if value.offsets:
                arguments.append(f"offsets={names[value.offsets]}")
            if value.k_range:
                arguments.append(f"k={':'.join(names[bound] for bound in value.k_range)}")
    return f"{value.op}({', '.join(arguments)})"


def _format_access(op: MemoryOp, names: Mapping[Value, str]) -> str:
    text = str(op.access)
    if op.indirect:
        text += f" with {op.indirect.axis.name} = {names[op.indirect.position]}"
    return f"{op.kind}({text}, over={list(op.over)})" if isinstance(op, ReducingLoad) else text


def _kernel_lines(kernel: Kernel) -> Iterator[str]:
    names: dict[Value, str] = {}
    numbers = itertools.count()
    for value in kernel.body:
        if isinstance(value, Store):
            over = f" over {list(value.over)}" if isinstance(value, Fill) else ""
            yield f"{_format_access(value, names)} = {names[value.value]}{over}"
        elif isinstance(value, Load):
            names[value] = _format_access(value, names)
        elif isinstance(value, Const):
            names[value] = repr(value.value)
        else:
            names[value] = f"v{next(numbers)}"
            yield f"{names[value]}: {value.dtype} = {_format_value(value, names)}"
    for variant in kernel.variants:
        yield f"{format_guard(variant)}: {format_variant(variant)}"
        for op, layout in zip(kernel.accesses, variant.layouts, strict=True):
            if layout:
                along = ", ".join(axis.name for axis in layout.groups[0])
                yield f"  {op.access} contiguous along {along or 'nothing'}"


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
