"""The row skeleton at every width, in every way that it can hold a row."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32


def rms_exactly(x: Value, gain: Value = None) -> Any:
    return functional.rms_norm(x, x.shape[-1:], gain, eps=1e-6)


def rms(x: Value, gain: Value) -> Any:
    return fw.rms_norm(x, gain).to(x.dtype)


def layer_norm(name: str, width: int, **options: Any) -> Case:
    def expect(x: Value, gain: Value, bias: Value) -> Any:
        return functional.layer_norm(x, [width], gain, bias)

    args = [Data((M, width)), Data((width,)), Data((width,))]
    sizes = (3, 1) if width > 50_000 else (300, 5, 0)
    return Case(
        name,
        lambda x, gain, bias: fw.layer_norm(x, gain, bias).to(BF16),
        expect,
        args,
        [BF16],
        sizes=sizes,
        **options,
    )


def held(hold: str, blocks: int, width: int) -> Any:
    pinned = {"hold": hold, "ctas_per_row": blocks}
    return layer_norm(f"row-in-{hold}-of-{blocks}-blocks-{width}", width, pinned=pinned)


def add_norm(x: Value, residual: Value, gain: Value) -> Any:
    residual.copy_(x + residual)
    return fw.rms_norm(residual, gain).to(x.dtype)


def add_norm_exactly(x: Value, residual: Value, gain: Value) -> Any:
    residual.copy_((x + residual).to(BF16))
    return rms_exactly(residual, gain)


def gemma(x: Value, residual: Value, gain: Value, lib: Any = fw) -> Any:
    h = x + residual
    rstd = lib.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
    return h * rstd * (1 + gain), h, rstd


def per_head(qkv: Value, gain: Value, norm: Function = fw.rms_norm) -> None:
    q = qkv[:, :640].unflatten(-1, (5, 128))
    q.copy_(norm(q, gain))


CASES = [
    *(
        layer_norm(f"layer-norm-{n}", n)
        for n in (1, 3, 40, 200, 4100, 5001, 7168, 32768, 131072, 1_048_584, 1_000_003)
    ),
    held("registers", 1, 2056),
    held("registers", 4, 20_488),
    held("shared", 1, 20_488),
    held("shared", 8, 100_008),
    held("global", 1, 20_488),
    held("global", 2, 20_489),
    Case(
        "rms-norm-in-any-layout",
        rms,
        rms_exactly,
        [Data((M, 128)), Data((128,))],
        [BF16],
        also=[Data((128, M), view=lambda t: t.T), Data((129,), view=lambda t: t[1:])],
    ),
    Case(
        "rms-norm-of-misaligned-rows",
        rms,
        rms_exactly,
        [Data((M, 3, 1024), view=lambda t: t[:, 1:]), Data((1024,))],
        [BF16],
        also=[Data((M, 3, 1027), view=lambda t: t[:, 1:, 3:]), Data((1024,))],
        sizes=(130, 1),
    ),
    Case(
        "rms-norm-without-overflow",
        rms,
        rms_exactly,
        [Data((M, 256), F16, 300), Data((256,), F16, 300)],
        [F16],
    ),
    Case(
        "rms-norm-of-a-vector", lambda x: fw.rms_norm(x), rms_exactly, [Data((4096,))], sizes=(1,)
    ),
    Case(
        "rms-norm-of-any-width",
        rms,
        rms_exactly,
        [Data((9, M)), Data((M,))],
        [BF16],
        sizes=(4096, 1, 77, 40_000),
        dynamic={"x": [-1]},
    ),
    Case(
        "add-and-norm-in-place",
        add_norm,
        add_norm_exactly,
        [Data((M, 520)), Data((M, 520)), Data((520,))],
        [BF16],
    ),
    Case(
        "gemma-norm-with-statistics",
        lambda x, residual, gain: gemma(x, residual, gain),
        partial(gemma, lib=torch),
        [Data((2, M, 2304)), Data((2, M, 2304)), Data((2304,))],
        [F32] * 3,
        sizes=(200, 1, 0),
    ),
    Case(
        "norm-per-head-in-a-slice",
        lambda qkv, gain: per_head(qkv, gain),
        partial(per_head, norm=rms_exactly),
        [Data((M, 896)), Data((128,))],
        [],
    ),
]
