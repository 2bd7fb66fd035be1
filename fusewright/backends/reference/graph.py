"""What a Graph means, one node at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from fusewright.backends.reference.ops import fold, pointwise
from fusewright.ir import sizes
from fusewright.ir.graph import Graph, Node


def _evaluate(
    node: Node, operands: Sequence[torch.Tensor], symbols: Mapping[str, int]
) -> torch.Tensor:
    shape = [sizes.evaluate(size, symbols) for size in node.shape]
    match node.op:
        case "iota":
            return torch.arange(shape[0], device="cpu")
        case "size":
            return torch.tensor(sizes.evaluate(node.attrs["value"], symbols), device="cpu")
        case "reduce":
            return fold(node, operands[0], node.attrs["axes"]).reshape(shape)
        case "reshape":
            return operands[0].reshape(shape)
        case "permute":
            return operands[0].permute(node.attrs["order"])
        case "broadcast":
            return operands[0].expand(shape)
        case "slice":
            starts = (sizes.evaluate(start, symbols) for start in node.attrs["starts"])
            spec = zip(starts, node.attrs["steps"], shape, strict=True)
            return operands[0][
                tuple(slice(at, at + step * count, step) for at, step, count in spec)
            ]
        case "concat":
            return torch.cat(list(operands), node.attrs["axis"])
        case "matmul":
            return operands[0].float() @ operands[1].float()
    return pointwise(node, operands)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def run_graph(
    graph: Graph, arguments: Mapping[str, torch.Tensor | float], symbols: Mapping[str, int]
) -> list[torch.Tensor]:
    """Return the results, and apply the writes to `arguments`."""
    nodes = graph.nodes
    uses = Counter([*graph.roots, *(operand for node in nodes for operand in node.operands)])
    values: dict[Node, torch.Tensor] = {}
    for node in nodes:
        if node.op in ("input", "scalar"):
            given = arguments[node.attrs["name"]]
            scalar = isinstance(given, float)
            values[node] = (
                torch.tensor(given, dtype=torch.float32, device="cpu") if scalar else given
            )
        else:
            values[node] = _evaluate(node, [values[x] for x in node.operands], symbols)
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]

    def detached(node: Node) -> torch.Tensor:
        return values[node].clone(memory_format=torch.contiguous_format)

    results = [detached(node) for node in graph.results]
    for place, value in [(values[place], detached(value)) for place, value in graph.writes]:
        place.copy_(value)
    return results
