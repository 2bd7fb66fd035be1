"""The projection before attention: norms of heads, rotations, and a body for each of q, k and v."""

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    COOPERATIVE,
    F32,
    MANY_TILES,
    PINGPONG,
    SWAPPED,
    K,
    W,
    X,
    same,
)
from fusewright.conformance.cases.scaled import COLUMNS, DEPTH, Side, product

PLACES = 50
POSITIONS = Data(
    (M,), torch.int32, fill=lambda shape, seed: torch.randint(PLACES, shape, generator=seed)
)


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """The oracle: each pair is a complex number."""
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (cos + 1j * sin))
    return (turned if interleaved else turned.mT).flatten(-2)


def qkv(
    name: str,
    heads: tuple[int, int],
    size: int,
    *,
    interleaved: bool = False,
    normed: bool = True,
    joined: bool = False,
    **options: Any,
) -> Case:
    widths = [count * size for count in (*heads, heads[1])]

    def body(norm: Any, rope: Any, cat: Any, dtype: torch.dtype) -> Any:
        def qkv(x: Value, w: Value, bias: Value, gains: Value, table: Value, at: Value) -> Any:
            *turning, v = (x @ w.T + bias).split(widths, dim=-1)
            cos, sin = table[at][:, None].chunk(2, dim=-1)
            each = [y.unflatten(-1, (-1, size)) for y in turning]
            each = [norm(y, gains[i]) for i, y in enumerate(each)] if normed else each
            results = [*(rope(y, cos, sin, interleaved) for y in each), v]
            if joined:
                return cat([y.flatten(1) for y in results], -1).to(dtype)
            return [y.to(dtype) for y in results]

        return qkv

    def norm(x: Value, gain: Value) -> Value:
        return functional.rms_norm(x, [size], gain, eps=1e-6)

    weights = Data((sum(widths), K), scale=K**-0.5)
    return Case(
        f"qkv-{name}",
        body(fw.rms_norm, fw.rope, fw.cat, BF16),
        body(norm, rotated, torch.cat, torch.float64),
        [X, weights, Data((sum(widths),)), Data((2, size)), Data((PLACES, size), F32), POSITIONS],
        [BF16] * (1 if joined else 3),
        **options,
    )


def rotate_half(cat: Any) -> Any:
    """As `transformers` writes it, with tables as wide as a head."""

    def rotate(x: Value, w: Value, cos: Value, sin: Value) -> Value:
        y = (x @ w.T).unflatten(-1, (-1, 64))
        return y * cos[:, None] + cat([-y[..., 32:], y[..., :32]], -1) * sin[:, None]

    return rotate


def uneven_ranges(x: Value, w: Value, tile: Value, bias: Value, out: Value) -> Any:
    y = x @ w.T
    out.copy_(y[:, 96:256] + tile)
    return y[:, :96] * y[:, :96], y[:, 256:] + bias


def ranges_of_heads(y: Value) -> Any:
    q, v = y.split([384, 128], dim=-1)
    heads = q.unflatten(-1, (-1, 128))
    return heads - heads.amax(-1, keepdim=True), v * 2


def gathered(x: Value, w: Value, table: Value, scales: Value, at: Value) -> Value:
    return (x @ w.T) * scales[at][:, None] + table[at]


CASES = [
    qkv("halves", (5, 2), 128, pinned=COOPERATIVE, sizes=MANY_TILES),
    qkv("pairs", (3, 1), 128, interleaved=True, pinned=PINGPONG, sizes=MANY_TILES),
    qkv("one-key-head", (4, 1), 64, pinned=SWAPPED, sizes=(40, 1)),
    qkv("equal-counts", (2, 2), 128, joined=True, pinned=PINGPONG),
    qkv("halves-unnormed", (9, 3), 64, normed=False, pinned=PINGPONG),
    qkv("pairs-unnormed", (4, 2), 32, interleaved=True, normed=False, pinned=COOPERATIVE),
    Case(
        "gemm-then-rotate-half",
        rotate_half(fw.cat),
        rotate_half(torch.cat),
        [X, Data((320, K)), Data((M, 64)), Data((M, 64), F32)],
        pinned=COOPERATIVE,
        also=[
            X,
            Data((320, K)),
            Data((M, 65), view=lambda table: table[:, 1:]),
            Data((M, 128), F32, view=lambda table: table[:, ::2]),
        ],
    ),
    same(
        "ranges-with-own-bodies",
        uneven_ranges,
        [X, W, Data((M, 160)), Data((72,)), Data((M, 160), F32)],
        2,
        pinned=PINGPONG,
        sizes=MANY_TILES,
    ),
    product(
        "fp8-ranges-of-heads",
        COLUMNS,
        Side((512, DEPTH), fw.FP8_128x128),
        ranges_of_heads,
        ranges_of_heads,
        dtypes=[F32, F32],
        pinned=COOPERATIVE,
    ),
    same(
        "gemm-with-gathered-rows",
        gathered,
        [X, W, Data((PLACES, 328)), Data((PLACES,), F32), POSITIONS],
        pinned=COOPERATIVE,
    ),
]
