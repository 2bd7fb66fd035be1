"""From an attention with its epilogue, over the axes of a GEMM, to its own kind of kernel."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.kernels import (
    AttentionKernel,
    Axis,
    BlockReduce,
    GemmKernel,
    Scores,
    Statistic,
    Value,
    rebuild,
)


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

    stores = rebuild(rebuild(gemm.stores, queries_first), rule)
    kernel = AttentionKernel(stores, gemm.m, gemm.n, gemm.batch, unpadded=gemm.unpadded)
    cache = [kernel.values.body, *(scores.product.b.body for scores in kernel.find(Scores))]
    own = tuple(axis for axis in gemm.batch if any(kernel.varies_along(x, (axis,)) for x in cache))
    return replace(kernel, batch=own, m=(*gemm.m, *(a for a in gemm.batch if a not in own)))
