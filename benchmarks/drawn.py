"""The rows that a seed draws: for each, how one of its cases becomes a workload."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

import fusewright as fw
from benchmarks import fp8, gemm
from benchmarks.epilogues import EPILOGUES
from benchmarks.shapes import Case, draw
from benchmarks.workload import Function, Peer, Workload, inductor, normal

_FAST_ACCUMULATION_ERROR = 0.05
"""That peer keeps all of a sum in the tensor cores, which have fewer digits than fp32."""


def _bare(case: Case) -> Workload:
    shape = case.m, case.n, case.k
    return gemm.workload("", shape, gemm.linear, gemm.torch_linear, gemm.CUBLAS)


def _addmm(x: torch.Tensor, w: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    return torch.addmm(term, x, w.T)


def _any_m(case: Case) -> Workload:
    bare = replace(_bare(case), row_axes={0: 0})
    if case.epilogue is None:
        return bare
    epilogue = EPILOGUES[case.epilogue]
    shapes = {"bias": (case.n,), "residual": (case.m, case.n)}

    def inputs(device: str) -> list[torch.Tensor]:
        return [*bare.inputs(device), *(normal(device, *shapes[o]) for o in epilogue.operands)]

    def after_matmul(finish: Function) -> Function:
        return lambda x, w, *operands: finish(x @ w.T, *operands)

    finish = inductor(epilogue.pytorch)
    peers = {"cuBLAS, then Inductor": Peer(lambda: after_matmul(finish.load()))}
    if epilogue.in_cublas:
        peers["cuBLAS"] = Peer(lambda: _addmm, warm=False)
    residuals = {at: 0 for at, name in enumerate(epilogue.operands, 2) if name == "residual"}
    return replace(
        bare,
        inputs=inputs,
        ours=epilogue.fused(),
        oracle=after_matmul(epilogue.pytorch),
        peers=peers,
        row_axes={0: 0, **residuals},
    )


def _bias_gelu(case: Case) -> Workload:
    def cublas_lt(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch._addmm_activation(bias, x, w.T, use_gelu=True)

    return replace(_any_m(case), peers={"cuBLASLt": Peer(lambda: cublas_lt, warm=False)})


@fw.fuse(batch_invariant=True)
def invariant_linear(x: Any, w: Any) -> Any:
    return (x @ w.T).to(x.dtype)


def _batch_invariant(case: Case) -> Workload:
    return replace(_any_m(case), ours=invariant_linear)


@fw.fuse(dynamic={"dy": [0], "x": [0]})
def weight_gradient(dy: Any, x: Any) -> Any:
    return (dy.T @ x).to(x.dtype)


def _long_k(case: Case) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        return [normal(device, case.k, case.m, scale=case.k**-0.5), normal(device, case.k, case.n)]

    def product(dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return dy.T @ x

    peers = {"cuBLAS": Peer(lambda: product, warm=False)}
    return Workload("", "", inputs, weight_gradient, product, peers, row_axes={0: 1})


def _groupwise(case: Case) -> Workload:
    return replace(
        fp8.workload("", (case.m, case.n, case.k)),
        peers={"DeepGEMM": Peer(fp8.deep_gemm_linear)},
        row_axes={0: 0, 1: 0},
    )


@fw.fuse
def rowwise_linear(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
    product = fw.Quantized(a, a_scale, fw.FP8_ROW) @ fw.Quantized(w, w_scale, fw.FP8_ROW).T
    return product.to(torch.bfloat16)


def _rowwise(case: Case) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        return [
            *fp8.operand(device, (case.m, case.k), (case.m, 1), 1),
            *fp8.operand(device, (case.n, case.k), (case.n, 1), case.k**-0.5),
        ]

    def exact(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
        return (a @ w.T) * a_scale * w_scale.T

    fast = functools.partial(fp8.cublas, fast=True)
    peers = {
        "torch._scaled_mm": Peer(lambda: fp8.cublas, warm=False),
        "torch._scaled_mm, fast accumulation": Peer(
            lambda: fast, warm=False, tolerance=_FAST_ACCUMULATION_ERROR
        ),
    }
    return Workload("", "", inputs, rowwise_linear, exact, peers, row_axes={0: 0, 1: 0})


MAKERS: Mapping[str, Callable[[Case], Workload]] = {
    "any-m": _any_m,
    "any-m-fp8": _groupwise,
    "any-m-fp8-rows": _rowwise,
    "long-k": _long_k,
    "bias-gelu": _bias_gelu,
    "batch-invariant": _batch_invariant,
}


def workload(row: str, case: Case) -> Workload:
    label = f"{case.m}x{case.n}x{case.k}" + (f" + {case.epilogue}" if case.epilogue else "")
    return replace(MAKERS[row](case), row=row, label=label, case=case)


def workloads(row: str, seed: int) -> list[Workload]:
    return [workload(row, case) for case in draw(row, seed)]
