"""The operators that `torch.export` records. They hold Graph text, so any process can run them.

Their schemas are a stored format: a change needs an operator with a new name.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.driver.traced import GraphFunction, Options
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node
from fusewright.ir.interface import Slot
from fusewright.ir.joint import unused_name
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph
from fusewright.runtime.call import Call
from fusewright.runtime.op_registry import OpMetadata

_REST = "float[] scalars, str graph, bool batch_invariant, bool reassociate, str? backend"
torch.library.define("fusewright::graph", f"(Tensor[] read, {_REST}) -> Tensor[]")
torch.library.define("fusewright::graph_", f"(Tensor(a!)[] written, Tensor[] read, {_REST}) -> ()")


def _kind(graph: Graph, node: Node) -> int:
    """Which list an input is in: the written tensors, the others, or the scalars."""
    return 0 if node in graph.written else 1 if node.op == "input" else 2


@functools.cache
def _function(text: str, batch_invariant: bool, reassociate: bool, backend: str | None) -> Any:
    graph = parse_graph(text)
    results = [Slot("result", number) for number in range(len(graph.results))]
    options = Options(batch_invariant, backend=backend, reassociate=reassociate)
    return GraphFunction(graph, results, options)


def _bound(lists: Sequence[Sequence[Any]], *description: Any) -> tuple[GraphFunction, list[Any]]:
    function, remaining = _function(*description), list(map(iter, lists))
    graph = function.traced.graph
    return function, [next(remaining[_kind(graph, node)]) for node in graph.inputs]


def _run(read: Any, scalars: Any, *description: Any, written: Any = ()) -> Any:
    function, arguments = _bound((written, read, scalars), *description)
    with torch.no_grad():
        return function(*arguments)


def _run_in_place(written: Any, *rest: Any) -> None:
    _run(*rest, written=written)


def _fake(read: Any, scalars: Any, *description: Any) -> list[torch.Tensor]:
    function, arguments = _bound(((), read, scalars), *description)
    metadata = function.traced.op_metadata()
    return metadata.empty_results(Call("graph", metadata.interface.signature, arguments, {}))


torch.library.impl("fusewright::graph", ("cpu", "cuda"), _run)
torch.library.impl("fusewright::graph_", ("cpu", "cuda"), _run_in_place)
torch.library.register_fake("fusewright::graph", _fake)
torch.library.register_fake("fusewright::graph_", lambda *_: None)


def _writing_results(graph: Graph) -> Graph:
    """With an input for each result. An operator that writes cannot return a list."""
    taken, build = {node.attrs["name"] for node in graph.inputs}, Builder(None)
    outs = [
        build.node("input", (), x.dtype, x.shape, name=unused_name(f"out{number}", taken))
        for number, x in enumerate(graph.results)
    ]
    writes = *graph.writes, *zip(outs, graph.results, strict=True)
    return replace(graph, inputs=(*graph.inputs, *outs), results=(), writes=writes)


def record(graph: Graph, options: Options, metadata: OpMetadata, call: Call) -> list[torch.Tensor]:
    """Call one of the operators on the tensors that are being traced, and return the results."""
    values, results = [call.values[node.attrs["name"]] for node in graph.inputs], []
    if graph.writes:
        graph, results = _writing_results(graph), metadata.empty_results(call)
    lists: tuple[list[Any], ...] = [], [], []
    for node, value in zip(graph.inputs, (*values, *results), strict=True):
        lists[_kind(graph, node)].append(value)
    rest = format_graph(graph), options.batch_invariant, options.reassociate, options.backend
    if not graph.writes:
        return list(torch.ops.fusewright.graph(*lists[1:], *rest))
    torch.ops.fusewright.graph_(*lists, *rest)
    return results
