"""The epilogues of the drawn rows, each in our DSL and in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.workload import Function

_CAP = 30.0


@dataclass(frozen=True)
class Epilogue:
    ours: Function
    pytorch: Function
    """Both take the product, and then the operands."""
    operands: tuple[Literal["bias", "residual"], ...] = ()
    in_cublas: bool = False
    """True if `torch.addmm` computes it."""

    def fused(self) -> Any:
        def linear(x: Any, w: Any, *operands: Any) -> Any:
            return self.ours(x @ w.T, *operands).to(x.dtype)

        return fw.fuse(linear)


def _add(y: Any, *terms: Any) -> Any:
    return sum(terms, y)


def _gated(activation: Function) -> Function:
    def gated(y: Any) -> Any:
        gate, up = y.chunk(2, dim=-1)
        return activation(gate) * up

    return gated


def _gelu(y: Any) -> Any:
    return fw.gelu(y, "tanh")


def _torch_gelu(y: torch.Tensor) -> torch.Tensor:
    return functional.gelu(y, approximate="tanh")


EPILOGUES = {
    "bias": Epilogue(_add, _add, ("bias",), in_cublas=True),
    "residual": Epilogue(_add, _add, ("residual",), in_cublas=True),
    "bias-residual": Epilogue(_add, _add, ("bias", "residual")),
    "swiglu": Epilogue(_gated(fw.silu), _gated(functional.silu)),
    "geglu": Epilogue(_gated(_gelu), _gated(_torch_gelu)),
    "bias-gelu": Epilogue(
        lambda y, bias: _gelu(y + bias), lambda y, bias: _torch_gelu(y + bias), ("bias",)
    ),
    "squared-relu": Epilogue(lambda y: fw.relu(y) ** 2, lambda y: torch.relu(y) ** 2),
    "sigmoid": Epilogue(fw.sigmoid, lambda y: torch.sigmoid(y)),
    "softcap": Epilogue(lambda y: fw.softcap(y, _CAP), lambda y: torch.tanh(y / _CAP) * _CAP),
}
