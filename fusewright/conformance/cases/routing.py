"""Sorting a router's ids by group, alone and inside a whole layer of experts."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16
from fusewright.conformance.cases.scatter_add import skewed, some_out_of_range

_EXPERTS, _CHOSEN = 32, 4


def sorted_exactly(ids: Value, groups: int) -> tuple[Value, Value, Value]:
    keys = torch.where((ids < 0) | (ids >= groups), groups, ids).flatten()
    order = keys.argsort(stable=True)
    offsets = torch.searchsorted(keys[order], torch.arange(groups + 1))
    return order, order.argsort().view(ids.shape), offsets


def sorting(name: str, ids: Data, groups: int, **options: Any) -> Case:
    return Case(
        f"sort-by-group-{name}",
        lambda ids: fw.sort_by_group(ids, groups),
        lambda ids: sorted_exactly(ids, groups),
        [ids],
        [torch.int64, torch.int64, torch.int32],
        **options,
    )


def layer(x: Value, router: Value, up: Value, down: Value) -> Value:
    best, ids = (x @ router.T).topk(_CHOSEN)
    order, place, offsets = fw.sort_by_group(ids, _EXPERTS)
    hidden = fw.relu(fw.grouped_matmul(x[order // _CHOSEN], up.mT, offsets)).to(BF16)
    return (fw.grouped_matmul(hidden, down.mT, offsets)[place] * best[..., None]).sum(1)


def layer_exactly(x: Value, router: Value, up: Value, down: Value) -> Value:
    best, ids = (t[:, :_CHOSEN] for t in (x @ router.T).sort(descending=True, stable=True))
    hidden = torch.einsum("tk,tenk->ten", x, up[ids]).relu().to(BF16).double()
    return torch.einsum("ten,tekn,te->tk", hidden, down[ids], best)


CASES = [
    sorting("skewed", Data((M, 8), torch.int64, fill=skewed), 37, kernels=2, sizes=(130, 1, 32)),
    sorting(
        "some-in-no-group",
        Data((M, 6), torch.int32, fill=some_out_of_range),
        256,
        kernels=2,
        sizes=(85, 1),
    ),
    sorting("vector", Data((M,), torch.int64, fill=some_out_of_range), 50, kernels=2, sizes=(300,)),
    sorting("many-groups", Data((M,), torch.int32, fill=skewed), 1500, kernels=4, sizes=(130,)),
    Case(
        "layer-of-experts",
        layer,
        layer_exactly,
        [
            Data((M, 64), whole=True),
            *(Data((_EXPERTS, *shape), whole=True) for shape in [(64,), (40, 64), (64, 40)]),
        ],
        kernels=6,
        sizes=(130, 1),
    ),
]
