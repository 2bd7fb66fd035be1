"""The gradients of a matmul, which are matmuls of 16-bit operands. So the cotangent is rounded."""

from __future__ import annotations

from fusewright.frontend import build
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Node


def _transposed(x: Node) -> Node:
    return build.builder().transpose(x)


def _is_transposed(operand: Node) -> bool:
    while operand.op in ("cast", "reshape") and operand.shape == operand.operand.shape:
        operand = operand.operand
    return operand.op == "permute" and operand.attrs["order"][-1] != len(operand.shape) - 1


def _product(solver: Solver, a: Node, b: Node) -> Node:
    batch = build.broadcast_shape(solver, [a.shape[:-2], b.shape[:-2]])
    return build.node("matmul", [a, b], F32, (*batch, a.shape[-2], b.shape[-1]))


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
        if not offsets:
            return _product(solver, _transposed(left), right)
        shape = b.shape[0], left.shape[1], right.shape[1]
        if not solver.at_most(1, left.shape[0]):
            return build.zeros(F32, shape)
        return build.node("matmul", [_transposed(left), right, *offsets], F32, shape, ragged="k")

    left, right = (a, g) if number else (_transposed(g), _transposed(b))
    return _transposed(crossed(right, left)) if turns else crossed(left, right)
