"""From an attention with its epilogue, over the axes of a GEMM, to its own kind of kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from fusewright.ir.dtypes import F32
from fusewright.ir.kernels import (
    AttentionKernel,
    Axis,
    BlockReduce,
    Const,
    GemmKernel,
    Pointwise,
    Scores,
    Statistic,
    Store,
    Value,
    rebuild,
)

_DIVISORS = 2.0**-100, 2.0**100


def _with_reciprocals(gemm: GemmKernel) -> tuple[Store, ...]:
    """Scores and sums are multiplied by the reciprocal of a divisor that a whole query shares."""
    scored: set[Value] = set()
    for node in gemm.body:
        if isinstance(node, Scores) or (isinstance(node, Pointwise) and scored & {*node.operands}):
            scored.add(node)

    def is_shared(divisor: Value) -> bool:
        if isinstance(divisor, Const):
            return _DIVISORS[0] < abs(divisor.value) < _DIVISORS[1]
        return not gemm.varies_along(divisor, (*gemm.k, *gemm.n))

    made: dict[Value, Value] = {}
    for node in gemm.body:
        operands = [made[operand] for operand in node.operands]
        made[node] = node.with_operands(operands)
        eligible = node.op == "div" and (
            node.operands[0] in scored or node.operands[0] in gemm.dots
        )
        if eligible and is_shared(node.operands[1]):
            made[node] = Pointwise("mul", (operands[0], _reciprocal(operands[1])), F32)
    return tuple(cast(Store, made[store]) for store in gemm.stores)


def _reciprocal(divisor: Value) -> Value:
    if isinstance(divisor, Const):
        return Const(1 / divisor.value, F32)
    return Pointwise("div", (Const(1.0, F32), divisor), F32)


def attention_kernel(gemm: GemmKernel) -> AttentionKernel:
    """Heads that share their keys and values become rows of one tile, which loads those once."""
    pooled = dict.fromkeys(axis for scores in gemm.find(Scores) for axis in scores.binds)
    heads = {old: Axis(f"h{number}", old.extent) for number, old in enumerate(pooled)}
    symbols = {old.name: new.symbol for old, new in heads.items()}

    def queries_first(value: Value) -> Value:
        is_swapped = isinstance(value, Scores) and gemm.varies_along(value.operands[0], gemm.k)
        return value.with_operands(value.operands[::-1]) if is_swapped else value

    def rule(value: Value) -> Value:
        if isinstance(value, Scores):
            return Scores(value.product._replace(k=tuple(heads[axis] for axis in value.binds)))
        if isinstance(value, Statistic):
            return replace(value, over=gemm.n)
        if isinstance(value, BlockReduce) and isinstance(value.term, Statistic):
            return value.term if value.kind != "sum" and set(value.over) <= set(gemm.n) else value
        return value.substituted(symbols)

    ordered = replace(gemm, stores=rebuild(gemm.stores, queries_first))
    stores = rebuild(_with_reciprocals(ordered), rule)
    kernel = AttentionKernel(stores, gemm.m, gemm.n, gemm.batch, unpadded=gemm.unpadded)
    cache = [kernel.values.body, *(scores.product.b.body for scores in kernel.find(Scores))]
    own = tuple(axis for axis in gemm.batch if any(kernel.varies_along(x, (axis,)) for x in cache))
    return replace(kernel, batch=own, m=(*gemm.m, *(a for a in gemm.batch if a not in own)))
