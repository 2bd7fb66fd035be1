"""A layer's whole QKV projection with its write to a paged cache, and sums of matmuls."""

from collections.abc import Callable
from dataclasses import dataclass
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
    WHOLE_W,
    WHOLE_X,
    K,
    N,
    W,
    X,
    same,
)
from fusewright.conformance.cases.heads import PLACES, POSITIONS, rotated
from fusewright.conformance.quantization import Quantization

E4M3 = torch.float8_e4m3fn
PAGES, SLOTS, RANK = 50, 16, 16


def _slots(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Distinct slots, of which a few lie before and after the cache."""
    return torch.randperm(PAGES * SLOTS + 40, generator=generator)[: shape[0]] - 20


def _write_exactly(cache: Value, slots: Value, rows: Value) -> None:
    inside = (slots >= 0) & (slots < PAGES * SLOTS)
    cache[slots[inside] // SLOTS, slots[inside] % SLOTS] = rows[inside]


@dataclass(frozen=True)
class _Library:
    """The functions that a layer is written with: ours, or the oracle's."""

    norm: Callable[[Value, Value], Value]
    rope: Callable[[Value, Value, Value, bool], Value]
    cat: Callable[..., Value]
    write: Callable[[Value, Value, Value], None]
    dtype: torch.dtype


_OURS = _Library(
    fw.rms_norm,
    fw.rope,
    fw.cat,
    lambda cache, slots, rows: fw.scatter_rows(cache.flatten(0, 1), slots, rows),
    BF16,
)
_EXACT = _Library(
    lambda x, gain: functional.rms_norm(x, gain.shape, gain, eps=1e-6),
    rotated,
    torch.cat,
    _write_exactly,
    torch.float64,
)


def qkv_into_cache(
    name: str,
    heads: tuple[int, int],
    size: int,
    *,
    rotary: int | None = None,
    interleaved: bool = False,
    normed: bool = True,
    separate: bool = False,
    cache: torch.dtype = BF16,
    **options: Any,
) -> Case:
    """`rotary` is the leading part of each head that is rotated. An FP8 cache has static scales."""
    widths, turned = [count * size for count in (*heads, heads[1])], rotary or size

    def layer(lib: _Library) -> Any:
        def qkv(
            x: Value,
            gains: Value,
            table: Value,
            positions: Value,
            slots: Value,
            scales: Value,
            k_cache: Value,
            v_cache: Value,
            *weights: Value,
        ) -> Value:
            flat = [x @ w.T for w in weights] if separate else (x @ weights[0].T).split(widths, -1)
            q, k, v = (y.unflatten(-1, (-1, size)) for y in flat)
            cos, sin = table[positions][:, None].chunk(2, dim=-1)

            def prepared(y: Value, gain: Value) -> Value:
                y = lib.norm(y, gain) if normed else y
                head = lib.rope(y[..., :turned], cos, sin, interleaved)
                return lib.cat([head, y[..., turned:]], -1) if rotary else head

            q, k = prepared(q, gains[0]), prepared(k, gains[1])
            if cache == E4M3:
                k, v = k / scales[0], v / scales[1]
            lib.write(k_cache, slots, k)
            lib.write(v_cache, slots, v)
            return q.to(lib.dtype)

        return qkv

    pages = Data((PAGES, SLOTS, heads[1], size), cache)
    args = [
        X,
        Data((2, size)),
        Data((PLACES, turned), F32),
        POSITIONS,
        Data((M,), torch.int64, fill=_slots),
        Data((2,), F32, plant={0: 0.75, 1: 0.125}),
        pages,
        pages,
        *(Data((width, K), scale=K**-0.5) for width in (widths if separate else [sum(widths)])),
    ]
    return Case(f"qkv-cache-{name}", layer(_OURS), layer(_EXACT), args, [BF16], **options)


def _whole(*shape: int | str) -> Data:
    return Data(shape, whole=True)


def lora(name: str, then: Callable[[Value], Any], scaling: float = 1.0, **options: Any) -> Case:
    """Whole numbers keep the narrow product exact, so that its rounding cannot go either way."""

    def layer(x: Value, w: Value, bias: Value, a: Value, b: Value) -> Any:
        narrow = (x @ a.T).to(BF16).to(x.dtype)
        return then(x @ w.T + bias + narrow @ b.T * scaling)

    args = [WHOLE_X, WHOLE_W, Data((N,)), _whole(RANK, K), Data((N, RANK), scale=0.25)]
    return same(f"lora-{name}", layer, args, kernels=2, **options)


def _gated(y: Value) -> Value:
    gate, up = y.chunk(2, dim=-1)
    return gate.clamp(min=0) * up


def _two_products(a: Value, w: Value, b: Value, v: Value) -> Value:
    return a @ w.T + b @ v.T


def _two_projections(x: Value, w: Value, v: Value) -> Any:
    return x @ w.T, (x @ v.T).clamp(min=0)


def _three_products(a: Value, w: Value, b: Value, v: Value, c: Value, u: Value) -> Any:
    y = a @ w.T - b @ v + c @ u.T
    return y, y.amax(-1)


_LONG = [Data((M, 1000)), Data((N, 1000), scale=0.03)]
_SECOND = [Data((M, 72)), Data((N, 72), scale=0.1)]

CASES = [
    qkv_into_cache("bf16", (4, 2), 128, pinned=COOPERATIVE),
    qkv_into_cache("fp8", (3, 1), 128, cache=E4M3, pinned=PINGPONG),
    qkv_into_cache("pairs-swapped", (4, 2), 64, interleaved=True, pinned=SWAPPED, sizes=(40, 1)),
    qkv_into_cache("separate-weights", (8, 2), 128, separate=True),
    qkv_into_cache("separate-weights-fp8", (4, 2), 64, separate=True, normed=False, cache=E4M3),
    qkv_into_cache("rotary-on-half", (3, 1), 128, rotary=64),
    qkv_into_cache("rotary-on-a-quarter", (4, 2), 128, rotary=32, interleaved=True, normed=False),
    qkv_into_cache("heads-of-256", (2, 1), 256),
    qkv_into_cache("heads-of-256-rotary-on-64", (2, 2), 256, rotary=64, separate=True),
    same("two-products", _two_products, [X, W, *_SECOND], pinned=COOPERATIVE, sizes=MANY_TILES),
    same(
        "two-products-swapped",
        _two_products,
        [*_LONG, *_SECOND],
        pinned={"swap_ab": True},
        sizes=(40, 1),
    ),
    same(
        "two-products-split-k",
        lambda a, w, b, v: (a @ w.T) * 0.3 + b @ v.T,
        [*_LONG, *_SECOND],
        dynamic={"b": [1]},
        pinned={"swap_ab": True, "split_k": 3},
        sizes=(40, 1),
    ),
    same(
        "separate-weights-of-odd-k",
        _two_projections,
        [Data((M, 131)), Data((256, 131), scale=0.1), Data((128, 131), scale=0.1)],
        2,
    ),
    same(
        "separate-weights-n-major",
        lambda x, w, v: _two_projections(x, w.T, v.T),
        [X, Data((K, 384), scale=K**-0.5), Data((K, 128), scale=K**-0.5)],
        2,
        pinned={"tile": (128, 128), "cluster": (2, 1), "swap_ab": False},
        sizes=MANY_TILES,
    ),
    same(
        "three-products-with-a-maximum",
        _three_products,
        [X, W, Data((M, 72)), Data((72, N), scale=0.1), Data((M, 8)), Data((N, 8))],
        2,
        kernels=2,
    ),
    Case(
        "two-products-to-fp8",
        lambda *args: fw.quantize(_two_products(*args), fw.FP8_1x128),
        lambda *args: Quantization(_two_products(*args).float(), fw.FP8_1x128, exact=True),
        [WHOLE_X, WHOLE_W, _whole(M, 72), _whole(N, 72)],
        [None],
    ),
    lora("plain", lambda y: y),
    lora("scaled-and-gated", _gated, 0.3),
]
