"""What makes a Graph well formed, beyond the type rule of each op."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fusewright.ir import sizes
from fusewright.ir.definitions import check_node
from fusewright.ir.graph import Graph, Node, elements_of, merges_axes
from fusewright.ir.invalid import require
from fusewright.ir.ops import VIEWS
from fusewright.ir.sizes import Poly, Size


def _sizes_in(node: Node) -> Iterator[Size]:
    yield from node.shape
    for value in node.attrs.values():
        items = value if isinstance(value, tuple) else (value,)
        yield from (item for item in items if isinstance(item, Poly))


def _verify_readable(node: Node) -> None:
    """Only a matmul can take an f32 `scaled`, and only a write can name an `as_strided`."""
    require(elements_of(node) is node, "in f32 is only for a matmul", node)
    require(node.op != "as_strided", "cannot be read", node)


def _verify_write(place: Node, value: Node) -> None:
    require(place.type == value.type, f"cannot write {value.type} to {place.type}", value)
    if place.op == "as_strided" and value.op == "scatter":
        return
    while place.op != "input":
        plain = place.op in VIEWS and place.op != "broadcast" and not merges_axes(place)
        require(plain, "only slices, permutes and splits of an input can be written", place)
        place = place.operand


def verify_graph(graph: Graph) -> None:
    known = sizes.symbols(*(size for node in graph.inputs for size in node.shape))
    for name in known:
        require(bool(re.fullmatch(r"[A-Z]\d*", name)), f"`{name}`: name symbols like M or S0")
    names = {node.attrs["name"] for node in graph.inputs}
    require(len(names) == len(graph.inputs), "inputs must have distinct names")
    require(sizes.symbols(*graph.guards) <= known, "guards may only use the inputs' symbols")
    inputs = set(graph.inputs)
    for node in graph.nodes:
        check_node(node)
        for position, operand in enumerate(node.operands):
            multiplied = node.op == "matmul" and position < 2
            _verify_readable(elements_of(operand) if multiplied else operand)
        declared = node.op not in ("input", "scalar") or node in inputs
        require(declared, "is not among the graph's inputs", node)
        require(sizes.symbols(*_sizes_in(node)) <= known, "uses a symbol that no input has", node)
        require(not any(sizes.at_most(size, -1) for size in node.shape), "is negative", node)
    for value in (*graph.results, *(value for _, value in graph.writes)):
        _verify_readable(value)
    for place, value in graph.writes:
        _verify_write(place, value)
