"""Maths functions over all of fp32, selection with ties and NaN, and gathers along any axis."""

import math
from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    F32,
    PINGPONG,
    SWAPPED,
    WHOLE_W,
    WHOLE_X,
    N,
    W,
    X,
    same,
)
from fusewright.passes.candidates import SPLIT_PIN

I32, I64, BOOL = torch.int32, torch.int64, torch.bool
INF, NAN = math.inf, math.nan

_SIZES = (0, 1e-45, 1e-39, 1e-8, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 2**23 - 0.5, 3e38, INF, NAN)
SPECIAL = torch.tensor([sign * size for size in _SIZES for sign in (1.0, -1.0)], device="cpu")


def every_float(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Random bits, which cover every exponent, then angles as RoPE has, and the special values."""
    values = torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=I32).view(F32)
    values[:, ::3] = torch.randn(values[:, ::3].shape, generator=generator) * 2e5
    values[:, : len(SPECIAL)] = SPECIAL
    return values


def below(limit: int, *shape: int | str) -> Data:
    return Data(shape, I64, fill=lambda size, rng: torch.randint(limit, size, generator=rng))


def ties(*shape: int | str, dtype: torch.dtype = F32) -> Data:
    """A few whole numbers, with zeros of both signs. Some rows hold NaN or infinity."""

    def fill(size: list[int], generator: torch.Generator) -> torch.Tensor:
        values = torch.randn(size, generator=generator).round()
        for special in (NAN, -NAN, INF, -INF):
            values[torch.rand(size, generator=generator) < 0.25 / max(size)] = special
        values[1:2], values[2:3] = values[1:2].clamp(max=0).nan_to_num(0), -INF
        return values

    return Data(shape, dtype, fill=fill)


def near_zero(x: Value) -> Any:
    """The quotients hold small results to their own size, and not to that of the largest."""
    small = x.clamp(-2, 2) + (x.abs() < 2**-126)  # A subnormal has too few digits to divide by.
    return x.log1p(), small.log1p() / small, small.expm1() / small, 1 / (1 + x.abs().expm1())


def whole_numbers(x: Value) -> Any:
    """The bits show the sign of zero. NaN has many, so it gives 1, which no whole number has."""
    results = (y.float() for y in (x.floor(), x.ceil(), x.round()))
    return [y.view(I32) * (y == y) + (y != y) for y in results]


def _pairs(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Bases and exponents whose powers span fp32, and the size of each power to divide it by."""
    base = (torch.randn(shape[1:], generator=generator) * 3).exp()
    exponent = (torch.rand(shape[1:], generator=generator) * 160 - 80) / base.log()
    base[:, ::2] *= -1
    exponent[:, ::4] = exponent[:, ::4].trunc()
    return torch.stack([base, exponent, (base.double().abs() ** exponent.double()).float()])


def special_powers(x: Value, y: Value) -> Any:
    """The reciprocal shows the sign of a zero, and tells huge results apart."""
    power = x[:, None] ** y
    return power.clamp(-9, 9), (1 / power).clamp(-9, 9)


def rotated(lib: Any) -> Function:
    def fn(x: Value, w: Value, positions: Value, rates: Value) -> Any:
        angles = positions[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        a, b = (x @ w.T).chunk(2, dim=-1)
        return lib.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return fn


def extremes(x: Value) -> Any:
    return *x.max(-1), x.argmin(-1)


def lm_head(x: Value, w: Value, noise: Value) -> Any:
    return ((x @ w.T).to(BF16).to(noise.dtype) * 0.5 + noise).max(-1)


EVERY_FLOAT = Data((M, 1024), F32, fill=every_float)
SPECIALS = Data(SPECIAL.shape, F32, fill=lambda shape, generator: SPECIAL.clone())
POWERS_OF_TWO = Data((32,), F32, fill=lambda shape, generator: 0.5 ** torch.arange(shape[0]))
FEW = (37, 1)

CASES = [
    same("primitive-sin-cos", lambda x: (x.sin(), x.cos()), [EVERY_FLOAT], 2, sizes=FEW),
    same("primitive-log1p-expm1", near_zero, [EVERY_FLOAT], 4, sizes=FEW),
    same("primitive-floor-ceil-round", whole_numbers, [EVERY_FLOAT], dtypes=[I32] * 3, sizes=FEW),
    same(
        "primitive-pow",
        lambda x: x[0] ** x[1] / x[2],
        [Data((3, M, 256), F32, fill=_pairs)],
        sizes=FEW,
    ),
    same("primitive-pow-special", special_powers, [SPECIALS, SPECIALS], 2, sizes=(1,)),
    Case(
        "primitive-rope-from-positions",
        rotated(fw),
        rotated(torch),
        [X, Data((64, X.shape[1]), scale=0.1), below(1 << 20, M), POWERS_OF_TWO],
        sizes=(130, 1),
        pinned=PINGPONG,
    ),
    same(
        "primitive-any-all",
        lambda x: ((x > 2).any(-1), (x < 3).all(-1), (x + 3).all(1)),
        [ties(M, 200)],
        dtypes=[BOOL] * 3,
    ),
    same("primitive-argmax-rows", extremes, [ties(M, 1000)], dtypes=[F32, I64, I64]),
    same(
        "primitive-argmax-columns",
        lambda x: (x.argmax(0), x.argmin()),
        [ties(M, 72, dtype=BF16)],
        dtypes=[I64] * 2,
        kernels=2,
    ),
    same(
        "primitive-argmax-long-rows",
        lambda x: x.max(-1),
        [ties(M, 1 << 18, dtype=BF16)],
        dtypes=[BF16, I64],
        sizes=(5, 1),
        pinned={SPLIT_PIN: 16},
    ),
    same(
        "primitive-argmax-lm-head",
        lambda x, w: (x @ w.T).argmax(-1),
        [WHOLE_X, WHOLE_W],
        dtypes=[I64],
        kernels=2,
        pinned=SWAPPED,
    ),
    same(
        "primitive-argmax-lm-head-with-noise",
        lm_head,
        [WHOLE_X, WHOLE_W, ties(M, N)],
        dtypes=[F32, I64],
        kernels=2,
        pinned=PINGPONG,
    ),
    same(
        "primitive-argmax-router",
        lambda x, w: (*(x @ w.T).max(-1), (x @ w.T).argmin(0)),
        [WHOLE_X, Data((64, WHOLE_X.shape[1]), whole=True)],
        dtypes=[F32, I64, I64],
        kernels=2,
        pinned=PINGPONG,
    ),
    same(
        "primitive-gather",
        lambda x, along, down, ids: (x.gather(1, along), x.gather(0, down % x.shape[0]), x[:, ids]),
        [Data((M, 200)), below(200, M, 24), below(1000, M, 200), below(200, 24)],
        dtypes=[BF16] * 3,
        kernels=2,
    ),
    same(
        "primitive-gather-in-epilogue",
        lambda x, w, table, index: x @ w.T + table.gather(1, index),
        [X, W, Data((M, 50)), below(50, M, N)],
        pinned=PINGPONG,
    ),
    same(
        "primitive-gather-target",
        lambda x, w, targets: (x @ w.T).gather(-1, targets[:, None]),
        [X, W, below(N, M)],
        kernels=2,
        pinned=SWAPPED,
    ),
]
