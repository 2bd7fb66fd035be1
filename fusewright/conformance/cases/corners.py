"""Where kernels and PyTorch part most easily: integers, empty axes, views and paged caches."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F32, WHOLE_W, WHOLE_X, K, N, W, X, same
from fusewright.conformance.cases.groups import grouped, offsets

I32, I64 = torch.int32, torch.int64

_COUNTS = [0, 1, 31, 32, 63, 64, 65, -1, 2**32, 2**32 + 3, -(2**63), -(2**63) + 5, 2**63 - 1]
PAGES, SLOTS, HEADS, SIZE = 60, 16, 3, 64


def _drawn_from(values: Any, shape: tuple[int | str, ...], dtype: torch.dtype) -> Data:
    def fill(shape: list[int], generator: torch.Generator) -> torch.Tensor:
        return torch.tensor(values)[torch.randint(len(values), shape, generator=generator)]

    return Data(shape, dtype, fill=fill)


def _slots(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Distinct ones, of which a few lie before and after the cache."""
    return torch.randperm(PAGES * SLOTS + 40, generator=generator)[: shape[0]] - 20


def _shifts_exactly(a: Value, count: Value) -> Any:
    inside, clamped = (count >= 0) & (count < 64), count.clamp(0, 63)
    return (a << clamped) * inside, torch.where(inside, a >> clamped, -(a < 0).long())


def _powers(n: Value) -> Any:
    return 2**n, 3**n, (-1) ** (n - 9), 2.0 ** (n - 9), (2 ** n.float()).to(I32)


def _updates_parts(x: Value, w: Value) -> Any:
    y = x @ w.T
    gate, up = y.chunk(2, dim=-1)
    gate *= 2
    up += gate
    return y


def _into_flat_view(k: Value, slots: Value, cache: Value) -> None:
    fw.scatter_rows(cache[1].view(-1, HEADS * SIZE), slots, k * 2)


def _into_flat_view_exactly(k: Value, slots: Value, cache: Value) -> None:
    inside = (slots >= 0) & (slots < PAGES * SLOTS)
    cache[1].view(-1, HEADS * SIZE)[slots[inside]] = k[inside] * 2


def _into_pages(x: Value, w: Value, slots: Value, cache: Value) -> None:
    k = (x @ w.T).unflatten(-1, (HEADS, SIZE))
    fw.scatter_rows(cache[:, 1].transpose(1, 2), (slots // SLOTS, slots % SLOTS), k)


def _into_pages_exactly(x: Value, w: Value, slots: Value, cache: Value) -> None:
    inside = (slots >= 0) & (slots < PAGES * SLOTS)
    k, slots = (x @ w.T).unflatten(-1, (HEADS, SIZE))[inside], slots[inside]
    cache[slots // SLOTS, 1, :, slots % SLOTS] = k


CASES = [
    Case(
        "shifts-out-of-range",
        lambda a, count: (a << count, a >> count),
        _shifts_exactly,
        [_drawn_from([1, -5, 2**40 + 7], (M, 40), I64), _drawn_from(_COUNTS, (M, 40), I64)],
        [I64, I64],
    ),
    same(
        "exact-powers",
        _powers,
        [_drawn_from(range(20), (M, 40), I32)],
        dtypes=[I32] * 3 + [F32, I32],
    ),
    Case(
        "booleans-and-bytes",
        lambda mask, byte: (~mask.amin(-1), ~(mask * mask[:, :1]), (~byte).to(torch.uint8)),
        lambda mask, byte: (~mask.all(-1), ~(mask & mask[:, :1]), 255 - byte),
        [Data((M, 3), torch.bool), _drawn_from(range(256), (M, 3), torch.uint8)],
        [torch.bool, torch.bool, torch.uint8],
        kernels=2,
    ),
    same("parts-updated-in-place", _updates_parts, [WHOLE_X, WHOLE_W]),
    Case(
        "later-rows-of-groups",
        lambda x, w, marks: fw.grouped_matmul(x, w.mT, marks)[1::2] * 2,
        lambda x, w, marks: grouped(x, w, marks)[0][1::2] * 2,
        [X, Data((5, N, K), scale=K**-0.5), offsets(5)],
        kernels=2,
        sizes=(777, 131),
    ),
    same("empty-rows-in-a-batch", lambda x, w: x @ w.T, [Data((5, M, K)), W], sizes=(0, 9)),
    same(
        "a-value-beside-an-empty-batch",
        lambda x, w, k: (x @ w, k * 2),
        [Data((M, 4, 16)), Data((M, 16, 8)), Data((), F32)],
        2,
        sizes=(3, 0),
    ),
    same(
        "sum-over-a-difference",
        lambda cache, new: cache[:, new.shape[1] :].sum(1),
        [Data((2, 140, 64)), Data((2, M, 64))],
        sizes=(7, 130, 140),
    ),
    Case(
        "paged-cache-through-a-view",
        _into_flat_view,
        _into_flat_view_exactly,
        [
            Data((M, HEADS * SIZE)),
            Data((M,), I64, fill=_slots),
            Data((2, PAGES, SLOTS, HEADS, SIZE)),
        ],
        [],
    ),
    Case(
        "paged-cache-by-page-and-slot",
        _into_pages,
        _into_pages_exactly,
        [
            X,
            Data((HEADS * SIZE, K), scale=K**-0.5),
            Data((M,), I32, fill=_slots),
            Data((PAGES, 2, HEADS, SLOTS, SIZE), BF16),
        ],
        [],
    ),
]
