"""What a Graph means, one node at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fusewright.backends.reference.ops import (
    decoded,
    held_as,
    pointwise,
    raw,
    reduced,
    segments,
    summable,
    summed,
    swizzled,
)
from fusewright.ir import sizes
from fusewright.ir.decoding import TILE_COLS, TILE_ROWS
from fusewright.ir.graph import Graph, Node
from fusewright.torch_types import TO_TORCH


def _gather(table: torch.Tensor, index: torch.Tensor, batch: int = 0) -> torch.Tensor:
    shared = (
        torch.arange(size, device="cpu").view(size, *[1] * (index.ndim - 1 - axis))
        for axis, size in enumerate(index.shape[:batch])
    )
    return raw(table)[(*shared, index.long())]


def _scatter(table: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    for index, rows in zip(operands[::2], operands[1::2], strict=True):
        raw(table)[index[index >= 0].long()] = raw(rows)[index >= 0]
    return table


def _scaled(x: torch.Tensor, scales: torch.Tensor, *, block: tuple[int, int]) -> torch.Tensor:
    for axis in (-2, -1):
        if scales.shape[axis] != 1:
            scales = scales.repeat_interleave(block[axis], axis).narrow(axis, 0, x.shape[axis])
    return x.float() * scales


def _coded(node: Node, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Packed FP4 gives twice the K of the node's shape: the even elements, then the odd ones."""
    (element, scale), (rows, cols) = node.attrs["codes"], node.attrs["block"]
    if rows not in (1, TILE_ROWS):
        upright = replace(node, attrs={**node.attrs, "block": (cols, rows)})
        return _coded(upright, x.mT, scales.mT).mT
    if "swizzled" in node.attrs:
        line, index = torch.arange(len(x))[:, None], torch.arange(sizes.ceil_div(x.shape[1], cols))
        scales = raw(scales)[line // rows, swizzled(line, index)]
    (scales,) = decoded(scales, scale)
    return torch.cat([_scaled(half, scales, block=(1, cols)) for half in decoded(x, element)], -1)


def _dequantize(node: Node, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """By table look-up, so that it checks the arithmetic that the composite is inlined to."""
    (element, scale), block = node.attrs["codes"], node.attrs["block"]
    values = torch.stack(decoded(data, element), -1).flatten(-2)
    if node.attrs.get("swizzled"):
        count, leading = sizes.ceil_div(values.shape[-1], block), values.shape[:-1]
        row = torch.arange(leading.numel(), device="cpu").view(*leading, 1)
        start = row // TILE_ROWS * TILE_ROWS * sizes.round_up(count, TILE_COLS)
        scales = raw(scales)[start + swizzled(row, torch.arange(count, device="cpu"))]
    (scales,) = decoded(scales, scale)
    return _scaled(values, scales, block=(1, block)).to(held_as(node.dtype))


def _matmul(
    node: Node, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor | None = None
) -> torch.Tensor:
    a, b = summable(a, node.dtype), summable(b, node.dtype)
    if offsets is None:
        return summed(a @ b, node.dtype)
    if "ragged" in node.attrs:
        ranges = (list(k) for _, k in segments(offsets.tolist(), len(b))[1:-1])
        return summed(torch.stack([a[:, k] @ b[k] for k in ranges]), node.dtype)
    product = a.new_zeros(len(a), b.shape[-1])
    for group, rows in segments(offsets.tolist(), len(a))[1:-1]:
        product[rows.start : rows.stop] = a[rows.start : rows.stop] @ b[group]
    return summed(product, node.dtype)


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
            return reduced(node.attrs["kind"], node.dtype, operands[0], node.attrs["axes"]).reshape(
                shape
            )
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
        case "strided":
            return operands[0]
        case "as_strided":
            steps = (node.attrs["offset"], *node.attrs["strides"])
            offset, *strides = (sizes.evaluate(step, symbols) for step in steps)
            if not operands[0].numel() or min(shape) <= 0:
                return operands[0].new_empty([max(size, 0) for size in shape])
            return operands[0].as_strided(shape, strides, operands[0].storage_offset() + offset)
        case "pad":
            padded = operands[0].new_zeros(shape)
            padded[tuple(map(slice, operands[0].shape))] = operands[0]
            return padded
        case "gather":
            return _gather(operands[0], operands[1], **node.attrs).view(held_as(node.dtype))
        case "scatter":
            return _scatter(torch.zeros(shape, dtype=held_as(node.dtype), device="cpu"), operands)
        case "scaled" if "codes" in node.attrs:
            return _coded(node, *operands)
        case "scaled":
            return _scaled(*operands, block=node.attrs["block"]).to(held_as(node.dtype))
        case "dequantize":
            return _dequantize(node, *operands)
        case "matmul":
            return _matmul(node, *operands)
        case "group_of_row":
            return (operands[0][1:-1] <= torch.arange(shape[0], device="cpu")[:, None]).sum(-1)
    return pointwise(node, operands)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def run_graph(
    graph: Graph, arguments: Mapping[str, torch.Tensor | float], symbols: Mapping[str, int]
) -> list[torch.Tensor]:
    """Return the results, and apply the writes to `arguments`."""
    nodes = graph.nodes
    written = [value for _, value in graph.writes]
    scattered = [x for value in written if value.op == "scatter" for x in value.operands]
    uses = Counter([*graph.roots, *scattered, *(x for node in nodes for x in node.operands)])
    values: dict[Node, torch.Tensor] = {}
    for node in nodes:
        if node.op == "scatter" and uses[node] == 1 and node in written:
            continue  # Its rows go straight to their place.
        if node.op not in ("input", "scalar"):
            values[node] = _evaluate(node, [values[x] for x in node.operands], symbols)
        elif isinstance(given := arguments[node.attrs["name"]], torch.Tensor):
            values[node] = given.detach().view(held_as(node.dtype))
        else:
            values[node] = torch.tensor(given, dtype=torch.float32, device="cpu")
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]

    def copy(node: Node) -> torch.Tensor:
        value = values[node]
        if node.op != "strided":
            return value.clone(memory_format=torch.contiguous_format)
        strides = [sizes.evaluate(stride, symbols) for stride in node.attrs["strides"]]
        return value.new_empty_strided(value.shape, strides).copy_(value)

    results = [copy(node).view(TO_TORCH[node.dtype]) for node in graph.results]
    sources = [list(map(copy, v.operands if v.op == "scatter" else [v])) for _, v in graph.writes]
    for (place, value), source in zip(graph.writes, sources, strict=True):
        if value.op == "scatter":
            _scatter(values[place], source)
        else:
            values[place].copy_(source[0])
    return results
