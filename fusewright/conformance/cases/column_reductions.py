"""Reductions over all rows that share a kernel, and a read, with work on single rows."""

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F32, same

_EPS = 1e-6


def rms_norm_backward(x: Value, dy: Value, gain: Value) -> Any:
    scale = fw.rsqrt(x.square().mean(-1, keepdim=True) + _EPS)
    normed, d_normed = x * scale, dy * gain
    dx = scale * (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True))
    return dx.to(BF16), (dy * normed).sum(0)


def layer_norm_backward(x: Value, dy: Value, gain: Value) -> Any:
    centred = x - x.mean(-1, keepdim=True)
    scale = fw.rsqrt(centred.square().mean(-1, keepdim=True) + _EPS)
    normed, d_normed = centred * scale, dy * gain
    along = d_normed.mean(-1, keepdim=True) + normed * (d_normed * normed).mean(-1, keepdim=True)
    return (scale * (d_normed - along)).to(BF16), (dy * normed).sum((0, 1)), dy.sum(0).sum(0)


def by_autograd(norm: Any, *parameters: str) -> Any:
    def gradients(x: Value, dy: Value, gain: Value) -> Any:
        with torch.enable_grad():
            given = {"input": x, "weight": gain, "bias": torch.zeros_like(gain)}
            leaves = {name: given[name].clone().requires_grad_() for name in ("input", *parameters)}
            y = norm(**leaves, normalized_shape=gain.shape, eps=_EPS)
            return torch.autograd.grad(y, list(leaves.values()), dy)

    return gradients


def with_extremes(x: Value, weight: Value) -> Any:
    # The offsets make rows past the end count, unless they are masked.
    y = -(x * weight).abs() - 1
    return y, y.amax(0), y.amax(), (y < -2).sum(0), y.sum()


CASES = [
    Case(
        "rms-norm-backward",
        rms_norm_backward,
        by_autograd(functional.rms_norm, "weight"),
        [Data((M, 1000)), Data((M, 1000)), Data((1000,))],
        [BF16, F32],
        kernels=2,
        sizes=(4099, 130, 1, 0),
    ),
    Case(
        "layer-norm-backward-odd-width",
        layer_norm_backward,
        by_autograd(functional.layer_norm, "weight", "bias"),
        [Data((3, M, 67)), Data((3, M, 67)), Data((67,))],
        [BF16, F32, F32],
        kernels=2,
        sizes=(777, 1),
    ),
    same(
        "column-extremes-beside-elementwise-work",
        with_extremes,
        [Data((M, 264)), Data((M, 1), F32, whole=True, scale=0.5)],
        dtypes=[F32, F32, F32, torch.int64, F32],
        kernels=3,
        sizes=(5003, 3),
    ),
    same(
        "column-sum-of-a-value-for-each-row",
        lambda x: (x.sum(1, keepdim=True).expand(-1, 50).sum(0), x * 2),
        [Data((M, 50), F32, whole=True)],
        dtypes=[F32, F32],
        kernels=2,
        sizes=(3000, 1),
    ),
]
