"""The softmax of attention, with each of its options. Scores are (queries, batch, heads, keys)."""

import itertools
import math
from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32

HEADS, KEYS, CAP = 6, 264, 30.0
E4M3, I8, I32 = torch.float8_e4m3fn, torch.int8, torch.int32

SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3], dtype=torch.float64)
"""Of six heads."""


def softmax_exactly(x: Value, mask: Value = None, sink: Value = None) -> Any:
    """The sink as one more key, and rows without keys left out."""
    x = x if mask is None else x.masked_fill(mask == 0, -math.inf)
    empty = (x == -math.inf).all(-1)
    extra = torch.as_tensor(-math.inf if sink is None else sink).double().expand(*x.shape[:-1], 1)
    p = torch.cat([x, extra], -1).softmax(-1)[..., :-1].masked_fill(empty[..., None], 0)
    return p, x.amax(-1), (x - x.amax(-1, keepdim=True)).exp().sum(-1).masked_fill(empty, 1)


def everything(scores: Value, mask: Value, sinks: Value, scale: Value) -> Any:
    x = fw.softcap(scores * scale, CAP) + fw.alibi_slopes(HEADS)[:, None] * fw.arange(
        scores.shape[-1]
    )
    p, top, total = fw.softmax(x, mask[:, :, None], sinks[:, None], return_stats=True)
    return p.to(BF16), top, total


def everything_exactly(scores: Value, mask: Value, sinks: Value, scale: Value) -> Any:
    x = CAP * (scores.double() * scale / CAP).tanh() + SLOPES[:, None] * torch.arange(
        scores.shape[-1]
    )
    return softmax_exactly(x, mask[:, :, None], sinks[:, None])


def with_everything(name: str, dtype: torch.dtype, spread: float, mask: torch.dtype) -> Case:
    args: list[Data | float] = [
        Data((M, 2, HEADS, KEYS), dtype, spread),
        Data((M, 2, KEYS), mask, 1.5, plant={(0, 1): 0}),
        Data((HEADS,), F32, 30),
        4 / spread,
    ]
    return Case(
        f"attention-{name}", everything, everything_exactly, args, [BF16, F32, F32], sizes=(40, 1)
    )


def window(scores: Value, lib: Any = fw) -> Any:
    """Each query sees itself and the 99 keys before it. The last query is the last key."""
    keys = lib.arange(scores.shape[-1])
    query = lib.arange(scores.shape[0])[:, None, None, None] + (scores.shape[-1] - scores.shape[0])
    return (keys <= query) & (keys > query - 100)


def narrow_outputs(x: Value) -> Any:
    p = fw.softmax(x)
    return (p * 127).to(I8), (p * 448).to(E4M3)


def three_equal(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Three equal logits in each row, so that no output is near a tie."""
    return torch.where(torch.rand(shape, generator=generator).argsort(-1) < 3, 0.0, -1e4)


def packed_statistics(scores: Value, starts: Value, stats: Value) -> Any:
    p, top, total = fw.softmax(scores, return_stats=True)
    query = fw.arange(scores.shape[0])[:, None]
    real = query < starts[1:] - starts[:-1]
    fw.scatter_rows(stats, starts[:-1] + query, fw.stack([top, total], -1), real)
    return p.to(F16)


def packed_statistics_exactly(scores: Value, starts: Value, stats: Value) -> Any:
    p, top, total = softmax_exactly(scores)
    for batch, (start, stop) in enumerate(itertools.pairwise(starts)):
        stats[start:stop] = torch.stack([top, total], -1)[: stop - start, batch]
    return p


def plain(width: int, **options: Any) -> Case:
    return Case(
        f"softmax-{width}",
        lambda x: fw.softmax(x).to(BF16),
        lambda x: x.softmax(-1),
        [Data((M, width), scale=4)],
        [BF16],
        **options,
    )


def hard_rows(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    off = -math.inf
    return torch.tensor(
        [
            [-1e5, off, -1e5, off],
            [off] * 4,
            [2, off, off, off],
            [2, off, off, off],
            [1, math.nan, 0, 0],
        ]
    )


CASES = [
    with_everything("bf16", BF16, 1, torch.bool),
    with_everything("int32", I32, 1024, I8),
    with_everything("e4m3", E4M3, 16, I8),
    Case(
        "attention-with-a-growing-window",
        lambda x: fw.softmax(x, window(x)),
        lambda x: softmax_exactly(x, window(x, torch))[0],
        [Data((7, 2, 3, M), F16)],
        sizes=(256, 1, 7, 301, 5000),
        dynamic={"x": [-1]},
    ),
    Case(
        "attention-to-narrow-types",
        narrow_outputs,
        lambda x: ((x.softmax(-1) * 127).round(), x.softmax(-1) * 448),
        [Data((M, KEYS), F32, fill=three_equal)],
        [I8, E4M3],
    ),
    Case(
        "attention-on-packed-sequences",
        packed_statistics,
        packed_statistics_exactly,
        [
            Data((9, 4, HEADS, KEYS)),
            Data((5,), I32, fill=lambda *_: torch.tensor([1, 4, 4, 13, 15])),
            Data((20, HEADS, 2), F32),
        ],
        [F16],
        sizes=(1,),
    ),
    Case(
        "softmax-of-hard-rows",
        lambda x, sink: fw.softmax(x, sink=sink[:, None], return_stats=True)[0],
        lambda x, sink: softmax_exactly(x, sink=sink[:, None])[0],
        [
            Data((5, 4), F32, fill=hard_rows),
            Data((5,), F32, fill=lambda *_: torch.tensor([-math.inf, 3, 2, 200, 0])),
        ],
        sizes=(1,),
    ),
    Case(
        "soft-cap-of-large-logits",
        lambda x: fw.softmax(fw.softcap(x, 50.0)),
        lambda x: (50 * (x / 50).tanh()).softmax(-1),
        [Data((4,), F32, fill=lambda *_: torch.tensor([6000, 9000, -9000, 0]))],
        sizes=(1,),
    ),
    plain(2048),
    plain(32768, sizes=(260, 3)),
    plain(131072, sizes=(3, 1)),
]
