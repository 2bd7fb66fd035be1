"""A Program as one SVG picture: buffers, and between them each kernel's values in its colour."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from html import escape
from typing import TypeAlias

import networkx as nx

from fusewright.ir.kernels import Buffer, Const, Load, MemoryOp, Reduction, Store, Value
from fusewright.ir.program import Program

_Vertex: TypeAlias = tuple[int, Value] | tuple[str, Buffer]
_WIDTH, _HEIGHT, _ACROSS, _DOWN, _MOST_LETTERS = 132, 24, 148, 42, 17


@dataclass(frozen=True)
class _Box:
    label: str
    details: str
    fill: str
    rounded: bool


def colour(kernel: int) -> str:
    """Steps of the golden angle keep neighbours apart, however many there are."""
    return f"hsl({(210 + 137.5 * kernel) % 360:.0f} 70% 84%)"


def _dag(program: Program) -> tuple[nx.DiGraph[_Vertex], dict[_Vertex, _Box]]:
    """An argument that is written appears twice, so that the picture has no cycle."""
    dag: nx.DiGraph[_Vertex] = nx.DiGraph()
    boxes: dict[_Vertex, _Box] = {}

    def of_buffer(buffer: Buffer, written: bool) -> _Vertex:
        vertex = "given" if buffer.role == "argument" and not written else "made", buffer
        facts = f"{buffer.role} {buffer.name}: {buffer.dtype}{list(buffer.shape)}"
        details = "\n".join(filter(None, [facts, program.reasons.get(buffer.name)]))
        boxes[vertex] = _Box(buffer.name, details, "white", rounded=False)
        return vertex

    for number, kernel in enumerate(program.kernels):
        vertices: dict[Value, _Vertex] = {}
        for node in kernel.body:
            if isinstance(node, MemoryOp):
                vertex = of_buffer(node.buffer, written=isinstance(node, Store))
            gathers = isinstance(node, Load) and node.indirect
            if gathers or not isinstance(node, MemoryOp | Const):
                table = [vertex] if gathers else []
                vertex, kind = (number, node), node.kind if isinstance(node, Reduction) else ""
                label = f"to {node.dtype}" if node.op == "cast" else f"{node.op} {kind}".strip()
                details = f"kernel {number}: {node}" + (f"\n{node.origin}" if node.origin else "")
                boxes[vertex] = _Box(label, details, colour(number), rounded=True)
                dag.add_edges_from((source, vertex) for source in table)
            if not isinstance(node, Const):
                vertices[node] = vertex
                dag.add_node(vertex)
                dag.add_edges_from((vertices[x], vertex) for x in node.operands if x in vertices)
    return dag, boxes


def _places(dag: nx.DiGraph[_Vertex]) -> dict[_Vertex, tuple[float, int]]:
    """Each vertex is as late as its users allow, and as nearly above them as there is room for."""
    layers = list(nx.topological_generations(dag.reverse(copy=False)))
    columns: dict[_Vertex, float] = {}
    for layer in layers:
        wishes = {v: statistics.fmean([columns[u] for u in dag.succ[v]] or [0]) for v in layer}
        ordered, taken = sorted(layer, key=wishes.__getitem__), -float("inf")
        for vertex in ordered:
            columns[vertex] = taken = max(wishes[vertex], taken + 1)
        drift = statistics.fmean(columns[vertex] - wishes[vertex] for vertex in layer)
        columns.update({vertex: columns[vertex] - drift for vertex in layer})
    left = min(columns.values(), default=0)
    return {
        vertex: ((columns[vertex] - left) * _ACROSS + _ACROSS / 2, depth * _DOWN + 2)
        for depth, layer in enumerate(reversed(layers))
        for vertex in layer
    }


def draw(program: Program) -> str:
    dag, boxes = _dag(program)
    places, parts = _places(dag), []
    for source, target in dag.edges:
        (x0, y0), (x1, y1) = places[source], places[target]
        y0 += _HEIGHT
        # An edge that skips layers bows out, or it would hide behind the boxes in between.
        bow, pull = (_ACROSS if y1 - y0 > _DOWN and abs(x1 - x0) < _WIDTH else 0), (y1 - y0) // 3
        bends = f"{x0 + bow:.0f} {y0 + pull} {x1 + bow:.0f} {y1 - pull}"
        parts.append(f'<path d="M{x0:.0f} {y0}C{bends} {x1:.0f} {y1}"/>')
    for vertex, (x, y) in places.items():
        box = boxes[vertex]
        label = (
            box.label if len(box.label) <= _MOST_LETTERS else f"{box.label[: _MOST_LETTERS - 1]}…"
        )
        parts.append(
            f'<g transform="translate({x:.0f} {y})"><title>{escape(box.details)}</title>'
            f'<rect x="{-_WIDTH // 2}" width="{_WIDTH}" height="{_HEIGHT}" '
            f'rx="{_HEIGHT // 2 * box.rounded}" fill="{box.fill}"/>'
            f'<text y="16">{escape(label)}</text></g>'
        )
    width = max((x for x, _ in places.values()), default=0) + _ACROSS
    height = max((y for _, y in places.values()), default=0) + _DOWN
    return f'<svg role="img" width="{width:.0f}" height="{height}">{"".join(parts)}</svg>'
