"""Top-k and running totals, as routers and samplers use them."""

from typing import Any

import torch

from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F32, PINGPONG, WHOLE_X, same
from fusewright.conformance.cases.primitives import I64, ties


def sorted_first(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> Any:
    """`torch.topk` may break ties in any way, and a stable sort breaks them as we do."""
    return tuple(t.narrow(dim, 0, k) for t in x.sort(dim=dim, descending=largest, stable=True))


def best_of(name: str, x: Data, k: int, dim: int = -1, largest: bool = True, **more: Any) -> Case:
    return Case(
        name,
        lambda x: x.topk(k, dim, largest),
        lambda x: sorted_first(x, k, dim, largest),
        [x],
        [x.dtype, I64],
        **more,
    )


def router(x: Value, w: Value) -> Any:
    return (x @ w.T).topk(4)


def router_exactly(x: Value, w: Value) -> Any:
    return sorted_first(x @ w.T, 4)


def shares(x: Value, w: Value) -> Any:
    """The whole row of a softmax is a result too."""
    logits = x @ w.T / 16
    return logits.softmax(-1), *logits.topk(3)


def shares_exactly(x: Value, w: Value) -> Any:
    logits = x @ w.T / 16
    return logits.softmax(-1), *sorted_first(logits, 3)


def _experts(count: int) -> list[Data]:
    return [WHOLE_X, Data((count, WHOLE_X.shape[1]), whole=True)]


CASES = [
    best_of("top-k-of-experts", ties(M, 160), 8),
    best_of("top-k-smallest-of-a-middle-axis", ties(M, 20, 3, dtype=BF16), 3, 1, False),
    best_of("top-k-of-a-vocabulary", ties(M, 50257, dtype=BF16), 5, sizes=(5, 1), kernels=3),
    best_of("top-k-by-counting", ties(M, 6144, dtype=BF16), 40, sizes=(37, 1), kernels=7),
    best_of("top-k-smallest-of-int64", Data((M, 601), I64, 9), 3, -1, False, kernels=6),
    Case(
        "top-k-router",
        router,
        router_exactly,
        _experts(64),
        [F32, I64],
        pinned=PINGPONG,
    ),
    Case("top-k-router-of-160", router, router_exactly, _experts(160), [F32, I64]),
    Case("top-k-router-of-60", shares, shares_exactly, _experts(60), [F32, F32, I64]),
    Case("top-k-router-of-6", shares, shares_exactly, _experts(6), [F32, F32, I64]),
    same("cumsum-short", lambda x: x.cumsum(-1), [Data((M, 50))]),
    same(
        "cumsum-in-blocks", lambda x: (x > 0).cumsum(-1), [Data((M, 1001))], dtypes=[I64], kernels=2
    ),
]
