"""The gradients of pointwise ops and of reductions. At a kink, each agrees with PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusewright.frontend import build
from fusewright.frontend import library as fw
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.probabilities import (
    FP32_MAX,
    axis_of_logits,
    equals_maximum,
    scaled_exponentials,
)
from fusewright.frontend.solver import Solver
from fusewright.frontend.tensor import Tensor
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node


def _finite(x: Tensor) -> Tensor:
    """An exponential that overflowed in a branch that is not taken must not turn 0 into NaN."""
    return fw.minimum(x, FP32_MAX)


def _of_winner(g: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return g * fw.where(loses, 0.0, fw.where(ties, 0.5, 1.0))


def _zero(g: Tensor, *_: Tensor) -> Tensor:
    return Tensor(g.solver, build.zeros(F32, g.node.shape))


_BY_OPERAND: dict[str, list[Any]] = {
    "exp": [lambda g, y, x: g * _finite(y)],
    "exp2": [lambda g, y, x: g * math.log(2) * _finite(y)],
    "expm1": [lambda g, y, x: g * _finite(fw.exp(x))],
    "log": [lambda g, y, x: g / x],
    "log1p": [lambda g, y, x: g / (1 + x)],
    "sqrt": [lambda g, y, x: g / (2 * y)],
    "rsqrt": [lambda g, y, x: -0.5 * g * y * y * y],
    "rcp": [lambda g, y, x: -g * y * y],
    "tanh": [lambda g, y, x: g * (1 - y * y)],
    "erf": [lambda g, y, x: g * (2 / math.sqrt(math.pi) * fw.exp(-x * x))],
    "sin": [lambda g, y, x: g * x.cos()],
    "cos": [lambda g, y, x: -g * x.sin()],
    "neg": [lambda g, y, x: -g],
    "abs": [lambda g, y, x: g * fw.where(x > 0, 1.0, fw.where(x < 0, -1.0, 0.0))],
    "floor": [_zero],
    "ceil": [_zero],
    "roundeven": [_zero],
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "div": [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)],
    "max": [
        lambda g, y, a, b: _of_winner(g, a < b, a == b),
        lambda g, y, a, b: _of_winner(g, b < a, a == b),
    ],
    "min": [
        lambda g, y, a, b: _of_winner(g, b < a, a == b),
        lambda g, y, a, b: _of_winner(g, a < b, a == b),
    ],
    "pow": [
        lambda g, y, a, b: g * fw.where(b == 0, 0.0, b * fw.pow(a, b - 1)),
        lambda g, y, a, b: g * fw.where((a == 0) & (b >= 0), 0.0, y * fw.log(a)),
    ],
    "select": [
        None,
        lambda g, y, condition, a, b: fw.where(condition, g, 0.0),
        lambda g, y, condition, a, b: fw.where(condition, 0.0, g),
    ],
}
"""For each operand, its share as a function of the cotangent, the result and the operands."""


def _elementwise(solver: Solver, node: Node, number: int, g: Node) -> Node:
    values = (Tensor(solver, x) for x in (g, node, *node.operands))
    share: Tensor = _BY_OPERAND[node.op][number](*values)
    return share.node


def _exponential(solver: Solver, node: Node, number: int, g: Node) -> Node:
    """In a log-sum-exp that is written out, all terms of a row have the same cotangent."""
    if node.operand.op == "sub" and g.op == "broadcast":
        x, shift = node.operand.operands
        shapes = [[*map(solver.resolve, each.shape)] for each in (x, shift, g, g.operand)]
        if shapes[:2] == shapes[2:] and axis_of_logits(solver, x, shift) is not None:
            return scaled_exponentials(solver, x, shift, g.operand)
    return _elementwise(solver, node, number, g)


def unchanged(solver: Solver, node: Node, number: int, g: Node) -> Node:
    return g


def _bitcast(solver: Solver, node: Node, number: int, g: Node) -> Node:
    return g if node.dtype == node.operand.dtype else build.zeros(F32, g.shape)


def _reduce(solver: Solver, node: Node, number: int, g: Node) -> Node:
    """Elements that tie for a maximum share its gradient evenly."""
    x, axes = node.operand, node.attrs["axes"]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    g, y = (build.reshape(solver, each, kept) for each in (g, node))
    if node.attrs["kind"] == "sum":
        return build.stretch(solver, g, x.shape)
    is_maximum = node.attrs["kind"] == "max"
    wins = Tensor(
        solver, equals_maximum(solver, x, y) if is_maximum else compute(solver, "eq", x, y)
    )
    count = build.reduce_keeping(solver, "sum", wins.float().node, axes)
    return fw.where(wins, Tensor(solver, g) / Tensor(solver, count), 0.0).node


RULES: dict[str, Callable[[Solver, Node, int, Node], Node]] = {
    **dict.fromkeys(_BY_OPERAND, _elementwise),
    "exp": _exponential,
    "cast": unchanged,
    "bitcast": _bitcast,
    "reduce": _reduce,
}
