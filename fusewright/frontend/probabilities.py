"""The softmax in the gradient of a log-sum-exp, in a form that needs no fp32 logits."""

from __future__ import annotations

import functools
import math

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS

_BLOCK = 128


def _is_product(x: Node) -> bool:
    """Whether `x` follows from a matmul's sums, element by element and with no rounding."""

    def operands(node: Node) -> tuple[Node, ...]:
        follows = node.dtype == F32 and (node.op in POINTWISE or node.op in VIEWS)
        return node.operands if follows else ()

    return any(node.op == "matmul" for node in postorder([x], operands))


def scaled_exponentials(solver: Solver, x: Node, shift: Node, factor: Node) -> Node:
    """`exp(x - shift) * factor`, where the last two have one value for each row of `x`.

    A GEMM's epilogue does not know a row's shift. It can store 16-bit exponentials around the
    maximum of each block, though, in which the largest are the most exact.
    """
    make, last = functools.partial(compute, solver), len(x.shape) - 1
    lengths = enumerate(map(solver.resolve, x.shape))
    long = [i for i, n in lengths if shift.shape[i] == 1 and isinstance(n, int) and n > 2 * _BLOCK]
    if not (long and _is_product(x)):
        return make("mul", make("exp", make("sub", x, shift)), factor)
    along_last = (build.moved(each, long[-1:], last) for each in (x, shift, factor))
    return build.moved(_by_blocks(solver, *along_last), [last], long[-1])


def _by_blocks(solver: Solver, x: Node, shift: Node, factor: Node) -> Node:
    make = functools.partial(compute, solver)
    *rows, width = map(solver.resolve, x.shape)
    count = sizes.blocks(width, _BLOCK)
    padded = build.node("pad", [x], F32, (*rows, count * _BLOCK))
    if count * _BLOCK != width:
        inside = make("lt", build.builder().iota(count * _BLOCK), build.builder().size(width))
        padded = make("select", inside, padded, -math.inf)
    largest = build.reduce(
        "max", build.reshape(solver, padded, (*rows, count, _BLOCK)), [len(x.shape)]
    )

    def for_each_column(of_blocks: Node) -> Node:
        spaced = build.reshape(solver, of_blocks, (*rows, count, 1))
        spread = build.stretch(solver, spaced, (*rows, count, _BLOCK))
        return build.narrow(build.reshape(solver, spread, padded.shape), len(rows), 0, width)

    anchor = make("select", make("lt", make("abs", largest), math.inf), largest, 0.0)
    rest = make("mul", make("exp", make("sub", largest, shift)), factor)
    return make("mul", make("exp", make("sub", x, for_each_column(anchor))), for_each_column(rest))
