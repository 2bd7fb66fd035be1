"""What makes a Graph well formed, beyond the type rule of each op."""

from __future__ import annotations

import re

from fusewright.ir import sizes
from fusewright.ir.definitions import check_node
from fusewright.ir.graph import Graph, elements_of, merges_axes
from fusewright.ir.invalid import require
from fusewright.ir.ops import VIEWS
from fusewright.ir.sizes import Poly


def verify_graph(graph: Graph) -> None:
    known = sizes.symbols(*(size for node in graph.inputs for size in node.shape))
    for name in known:
        require(bool(re.fullmatch(r"[A-Z]\d*", name)), f"`{name}`: name symbols like M or S0")
    names = {node.attrs["name"] for node in graph.inputs}
    require(len(names) == len(graph.inputs), "inputs must have distinct names")
    require(sizes.symbols(*graph.guards) <= known, "guards may only use the inputs' symbols")
    roots = set(graph.roots)
    for node in graph.nodes:
        check_node(node)
        for operand in (*node.operands[2 * (node.op == "matmul") :], *[node] * (node in roots)):
            require(elements_of(operand) is operand, "in f32 is only for a matmul", operand)
        require(all(x.op != "as_strided" for x in node.operands), "cannot read as_strided", node)
        declared = node.op not in ("input", "scalar") or node in graph.inputs
        require(declared, "is not among the graph's inputs", node)
        mentioned = (
            *node.shape,
            *node.attrs.get("starts", ()),
            *node.attrs.get("strides", ()),
            node.attrs.get("value", 0),
            node.attrs.get("offset", 0),
        )
        used = sizes.symbols(*(size for size in mentioned if isinstance(size, Poly)))
        require(used <= known, "uses a symbol that no input has", node)
        require(not any(sizes.at_most(size, -1) for size in node.shape), "is negative", node)
    for value in (*graph.results, *(value for _, value in graph.writes)):
        require(value.op != "as_strided", "cannot be read", value)
    for place, value in graph.writes:
        require(place.type == value.type, f"cannot write {value.type} to {place.type}", value)
        if place.op == "as_strided" and value.op == "scatter":
            continue
        while place.op != "input":
            plain = place.op in VIEWS and place.op != "broadcast" and not merges_axes(place)
            require(plain, "only slices, permutes and splits of an input can be written", place)
            place = place.operand
