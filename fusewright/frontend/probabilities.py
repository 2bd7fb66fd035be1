"""What a log-sum-exp's gradient needs of a GEMM's rows, in forms that store no fp32 logits.

An epilogue does not know a row's maximum, but it does know that of each block of columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS

FP32_MAX = torch.finfo(torch.float32).max
_BLOCK = 128


def _is_product(x: Node) -> bool:
    """Whether `x` follows from a matmul's sums, element by element and with no rounding."""

    def operands(node: Node) -> tuple[Node, ...]:
        follows = node.dtype == F32 and (node.op in POINTWISE or node.op in VIEWS)
        return node.operands if follows else ()

    return any(node.op == "matmul" for node in postorder([x], operands))


def axis_of_logits(solver: Solver, x: Node, statistic: Node) -> int | None:
    """If `x` is a product: the last long axis along which `statistic` has one value."""
    lengths = enumerate(map(solver.resolve, x.shape))
    long = [
        i for i, n in lengths if statistic.shape[i] == 1 and isinstance(n, int) and n > 2 * _BLOCK
    ]
    return long[-1] if long and _is_product(x) else None


class _Blocks:
    """The blocks along the last axis of `x`, and the maximum of each."""

    def __init__(self, solver: Solver, x: Node) -> None:
        self.solver, make = solver, functools.partial(compute, solver)
        *self.rows, self.width = map(solver.resolve, x.shape)
        self.count = count = sizes.blocks(self.width, _BLOCK)
        padded = build.node("pad", [x], F32, (*self.rows, count * _BLOCK))
        if count * _BLOCK != self.width:
            inside = make(
                "lt", build.builder().iota(count * _BLOCK), build.builder().size(self.width)
            )
            padded = make("select", inside, padded, -math.inf)
        blocks = build.reshape(solver, padded, (*self.rows, count, _BLOCK))
        self.largest = build.reduce("max", blocks, [len(x.shape)])

    def for_each_column(self, of_blocks: Node) -> Node:
        solver, rows, count = self.solver, self.rows, self.count
        spaced = build.reshape(solver, of_blocks, (*rows, count, 1))
        spread = build.stretch(solver, spaced, (*rows, count, _BLOCK))
        flat = build.reshape(solver, spread, (*rows, count * _BLOCK))
        return build.narrow(flat, len(rows), 0, self.width)


def _along(axis: int, function: Callable[..., Node], *values: Node) -> Node:
    """`function` of the values, which it sees with `axis` as their last."""
    last = len(values[0].shape) - 1
    return build.moved(function(*(build.moved(x, [axis], last) for x in values)), [last], axis)


def scaled_exponentials(solver: Solver, x: Node, shift: Node, factor: Node) -> Node:
    """`exp(x - shift) * factor`, where the last two have one value for each row of `x`.

    An epilogue can store 16-bit exponentials around the maximum of each block, in which the
    largest are the most exact.
    """
    make = functools.partial(compute, solver)

    def whole(x: Node, shift: Node, factor: Node) -> Node:
        return make("mul", make("exp", make("sub", x, shift)), factor)

    def by_blocks(x: Node, shift: Node, factor: Node) -> Node:
        blocks = _Blocks(solver, x)
        largest, spread = blocks.largest, blocks.for_each_column
        anchor = make("select", make("lt", make("abs", largest), math.inf), largest, 0.0)
        # Under another shift than the maximum it may overflow, which must not turn 0 into NaN.
        rest = make("mul", make("min", make("exp", make("sub", largest, shift)), FP32_MAX), factor)
        return whole(x, spread(anchor), spread(rest))

    axis = axis_of_logits(solver, x, shift)
    return whole(x, shift, factor) if axis is None else _along(axis, by_blocks, x, shift, factor)


def equals_maximum(solver: Solver, x: Node, top: Node) -> Node:
    """`x == top`, where `top` is the maximum of each row of `x`."""
    make = functools.partial(compute, solver)

    def by_blocks(x: Node, top: Node) -> Node:
        blocks = _Blocks(solver, x)
        in_block = make("eq", x, blocks.for_each_column(blocks.largest))
        return make("bitand", in_block, blocks.for_each_column(make("eq", blocks.largest, top)))

    axis = axis_of_logits(solver, x, top)
    return make("eq", x, top) if axis is None else _along(axis, by_blocks, x, top)
