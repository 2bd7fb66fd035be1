"""The gradients of a matmul, which are matmuls of 16-bit operands. So the cotangent is rounded."""

from __future__ import annotations

import functools

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, F16, F32, I64
from fusewright.ir.graph import Node

_BLOCKS = 64, 256, 1024, 4096
"""The rows that one matrix of a grouped weight's partial gradients may cover."""


def _transposed(x: Node) -> Node:
    return build.builder().transpose(x)


def _is_transposed(operand: Node) -> bool:
    while operand.op in ("cast", "reshape") and operand.shape == operand.operand.shape:
        operand = operand.operand
    return operand.op == "permute" and operand.attrs["order"][-1] != len(operand.shape) - 1


def _product(solver: Solver, a: Node, b: Node) -> Node:
    batch = build.broadcast_shape(solver, [a.shape[:-2], b.shape[:-2]])
    return build.node("matmul", [a, b], F32, (*batch, a.shape[-2], b.shape[-1]))


def _of_groups(solver: Solver, a: Node, b: Node, offsets: Node) -> Node:
    """For each group, `a[rows].T @ b[rows]`.

    A mainloop's K cannot be ragged. So each group's rows are gathered into blocks of one length,
    with zeros after the last. A second matmul adds up the rounded products of each group's blocks.
    """
    make, shaped = functools.partial(compute, solver), functools.partial(build.reshape, solver)
    rows, groups, iota = a.shape[0], offsets.shape[0] - 1, build.builder().iota
    if not solver.at_most(1, rows):
        return build.zeros(F32, (groups, a.shape[1], b.shape[1]))
    block = next((n for n in _BLOCKS[:-1] if solver.at_most(rows, 2 * n * groups)), _BLOCKS[-1])
    count, end = sizes.blocks(solver.resolve(rows), block) + groups, build.size_node(rows)
    marks = make("min", make("max", build.cast(offsets, I64), 0), end)

    # Group g has the blocks from `offsets[g] // block + g` on, so no running total is needed.
    firsts = make("add", make("floordiv", marks, block), iota(groups + 1))
    begun = make("le", build.narrow(firsts, 0, 1, groups - 1), shaped(iota(count), (count, 1)))
    group = build.reduce("sum", begun, [1])
    skipped = make("mul", make("sub", iota(count), build.gather(firsts, group)), block)
    start, stop = (build.gather(marks, at) for at in (group, make("add", group, 1)))
    row = make("add", shaped(make("add", start, skipped), (count, 1)), iota(block))
    start, stop = (shaped(x, (count, 1)) for x in (start, stop))
    inside = shaped(make("bitand", make("le", start, row), make("lt", row, stop)), (*row.shape, 1))
    nearest = make("min", make("max", row, 0), make("sub", end, 1))

    def in_blocks(x: Node) -> Node:
        return build.cast(make("select", inside, build.gather(x, nearest), 0), x.dtype)

    partials = _product(solver, _transposed(in_blocks(a)), in_blocks(b))
    flat = shaped(build.cast(partials, a.dtype), (count, a.shape[1] * b.shape[1]))
    owns = build.cast(make("eq", shaped(iota(groups), (groups, 1)), group), a.dtype)
    return shaped(_product(solver, owns, flat), (groups, *partials.shape[1:]))


def backward(solver: Solver, node: Node, number: int, g: Node) -> Node:
    """An operand that is a transposed view gets a transposed view, so its gradient is dense."""
    dtype = F16 if node.operands[0].dtype == F16 else BF16
    a, b, g = (build.cast(x, dtype) for x in (*node.operands[:2], g))
    turns, offsets = _is_transposed(node.operands[number]), node.operands[2:]
    if number == 0 and offsets:
        return build.node("matmul", [g, _transposed(b), *offsets], F32, a.shape)
    if number == 1 and len(b.shape) == 2:
        # One B serves the whole batch, so the batch is just more of K.
        a, g = (
            build.reshape(solver, x, (sizes.product(x.shape[:-1]), x.shape[-1])) for x in (a, g)
        )

    def crossed(left: Node, right: Node) -> Node:
        if offsets:
            return _of_groups(solver, left, right, *offsets)
        return _product(solver, _transposed(left), right)

    left, right = (a, g) if number else (_transposed(g), _transposed(b))
    return _transposed(crossed(right, left)) if turns else crossed(left, right)
