"""Epilogues that combine columns: half-width outputs from weights in any arrangement."""

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, BOTH, F32, MANY_TILES, PINGPONG, K, X

HALF = 168
WEIGHTS = {
    "k-major": Data((2 * HALF, K), scale=K**-0.5),
    "n-major": Data((K, 2 * HALF), scale=K**-0.5, view=lambda t: t.T),
}
HALVES: dict[str, Function] = {
    "concatenated": lambda y: y.chunk(2, dim=-1),
    "interleaved": lambda y: (y[..., 0::2], y[..., 1::2]),
}


def swiglu(name: str, halves: Function, weights: Data, pinned: Pinned) -> Case:
    def fn(x: Value, w: Value) -> Any:
        gate, up = halves(x @ w.T)
        return (fw.silu(gate) * up).to(x.dtype)

    def expect(x: Value, w: Value) -> Any:
        gate, up = halves(x @ w.T)
        return functional.silu(gate) * up

    return Case(
        f"swiglu-{name}", fn, expect, [X, weights], [BF16], sizes=(*MANY_TILES, 1), pinned=pinned
    )


def with_everything(name: str, halves: Function) -> Case:
    """A bias and a tile before the gate, and the full-width value stored and reduced as well."""

    def expect(
        x: Value,
        w: Value,
        bias: Value,
        before: Value,
        after: Value,
        rounded: Function = lambda y: y,
    ) -> Any:
        y = x @ w.T + bias + before
        gate, up = halves(y)
        return rounded(y), gate.clamp(max=1.0) * (up + 1) + after, y.amax(-1), y.amax(0)

    def fn(x: Value, w: Value, bias: Value, before: Value, after: Value) -> Any:
        return expect(x, w, bias, before, after, lambda y: y.to(BF16))

    args = [X, WEIGHTS["k-major"], Data((2 * HALF,)), Data((M, 2 * HALF)), Data((M, HALF), F32)]
    return Case(f"gated-{name}-with-everything", fn, expect, args, [BF16, F32, F32, F32], kernels=3)


def rotation(interleaved: bool) -> Case:
    def expect(x: Value, w: Value, cos: Value, sin: Value) -> Any:
        a, b = HALVES["interleaved" if interleaved else "concatenated"](x @ w.T)
        turned = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)

    def fn(x: Value, w: Value, cos: Value, sin: Value) -> Any:
        return fw.rope(x @ w.T, cos, sin, interleaved).to(BF16)

    args = [X, WEIGHTS["k-major"], Data((M, HALF), F32), Data((M, HALF), F32)]
    return Case(
        f"rope-{'interleaved' if interleaved else 'halves'}",
        fn,
        expect,
        args,
        [BF16],
        pinned=PINGPONG,
    )


def two_weights(x: Value, gate: Value, up: Value) -> Any:
    return (x @ gate.T).clamp(min=0) * (x @ up.T)


def three_parts(x: Value, w: Value) -> Any:
    a, b, c = (x @ w.T).chunk(3, dim=-1)
    return a * b + c


def gated_batch(x: Value, w: Value) -> Any:
    pairs = (x @ w.mT).unflatten(-1, (-1, 2))
    return pairs[..., 0] * pairs[..., 1]


def gated_in_blocks(x: Value, w: Value) -> Any:
    blocks = (x @ w.T).unflatten(-1, (-1, 2, 8))
    return (blocks[..., 0, :] * blocks[..., 1, :]).flatten(-2)


CASES = [
    *(
        swiglu(f"{order}-{major}-{name}", halves, weights, pinned)
        for order, halves in HALVES.items()
        for major, weights in WEIGHTS.items()
        for name, pinned in BOTH.items()
    ),
    swiglu(
        "n-major-192",
        HALVES["concatenated"],
        WEIGHTS["n-major"],
        {"tile": (128, 192), "pingpong": True, "cluster": (2, 1)},
    ),
    *(with_everything(order, halves) for order, halves in HALVES.items()),
    rotation(interleaved=False),
    rotation(interleaved=True),
    Case("gated-from-two-weights", two_weights, two_weights, [X, Data((HALF, K)), Data((HALF, K))]),
    Case(
        "gated-odd-width",
        lambda x, w: two_weights(x, *w.chunk(2)),
        lambda x, w: two_weights(x, *w.chunk(2)),
        [X, Data((2 * 77, K))],
        pinned=PINGPONG,
    ),
    Case("three-parts", three_parts, three_parts, [X, WEIGHTS["k-major"]]),
    Case(
        "gated-batch",
        gated_batch,
        gated_batch,
        [Data((3, M, K)), Data((3, K, 2 * HALF), view=lambda t: t.mT)],
        pinned=PINGPONG,
    ),
    Case("gated-in-blocks", gated_in_blocks, gated_in_blocks, [X, WEIGHTS["k-major"]]),
]
