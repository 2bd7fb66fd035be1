"""How a program of `any-rows` becomes a workload.

Each function is written once, over `lib`. With `fw` it is ours, and with `torch` it is what
Inductor compiles and, on float64 arguments, the oracle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

import fusewright as fw
from benchmarks import programs
from benchmarks.programs import KINDS, Program
from benchmarks.workload import (
    E4M3_ERROR,
    Function,
    Workload,
    dequantized,
    in_fp8,
    inductor,
    normal,
    wide,
)

_ELEMENTWISE: dict[str, Function] = {
    "halved": lambda lib, x: x * 0.5,
    "gelu": lambda lib, x: x * lib.sigmoid(1.702 * x),
    "affine": lambda lib, x, gain, bias: x * gain + bias,
    "weighted": lambda lib, x, weight: x * weight,
    "residual": lambda lib, x, y: x + y,
    "gated": lambda lib, x, y: x * lib.sigmoid(x) * y,
}
_REDUCTIONS: dict[str, Function] = {
    "sum": lambda y, axes: y.sum(axes),
    "max": lambda y, axes: y.amax(axes),
    "squares": lambda y, axes: y.square().sum(axes),
}
_FORMATS = {
    "quantize-row": fw.FP8_ROW,
    "quantize-block": fw.FP8_1x128,
    "quantize-tensor": fw.FP8_TENSOR,
}


def of_function(
    program: Program, function: Function, inputs: Callable[[str], Sequence[Any]], traffic: int
) -> Workload:
    """`function` takes `lib`, and then the inputs."""

    def ours(*args: Any) -> Any:
        return function(fw, *args)

    def pytorch(*args: Any) -> Any:
        return function(torch, *args)

    peers = {"Inductor": inductor(pytorch)}
    label = str(program)
    return Workload(
        programs.ROW, label, inputs, fw.fuse(ours), pytorch, peers, traffic=traffic, case=program
    )


def quantized(lib: Any, y: Any, fmt: fw.Format) -> Any:
    """In FP8. The oracle keeps the exact values, which the result is to stand for."""
    if lib is fw:
        return fw.quantize(y, fmt)
    if y.dtype == torch.float64:
        return y
    block = 128 if fmt == fw.FP8_1x128 else y.shape[-1]
    return in_fp8(y, block, (0, 1, 2) if fmt == fw.FP8_TENSOR else -1)


def compared_in(fmt: fw.Format, workload: Workload) -> Workload:
    """For a function that ends in `quantized`."""
    return replace(workload, tolerance=E4M3_ERROR, view=functools.partial(dequantized, fmt=fmt))


def shuffled(device: str, *shape: int) -> torch.Tensor:
    """An index that names each row once, so that every row must move and no two writes collide."""
    return torch.randperm(math.prod(shape), device=device).view(shape)


def _function(program: Program) -> Function:
    name, kind = program.kind, KINDS[program.kind]
    elementwise, count = _ELEMENTWISE[program.work], len(programs.OPERANDS[program.work])

    def function(lib: Any, x: Any, *others: Any) -> Any:
        operands, rest = others[:count], others[count:]
        read = x[rest[0]] if name.startswith("gather") else x
        y = elementwise(lib, wide(read), *(wide(operand) for operand in operands))
        if name in _FORMATS:
            return quantized(lib, y, _FORMATS[name])
        if kind.reduced:
            y = _REDUCTIONS[program.reduction](y, kind.reduced)
        elif name == "normalize":
            y = y * lib.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)
        elif name == "transpose":
            y = y.T.contiguous()
        elif name == "scatter":
            index, destination = rest
            if lib is fw:
                fw.scatter_rows(destination, index, y.to(x.dtype))
            else:
                destination[index] = y.to(x.dtype)
            return destination
        return y.to(x.dtype)

    return function


def workload(program: Program) -> Workload:
    shape, indexed = program.shape, KINDS[program.kind].indexed
    table = (math.prod(shape[:indexed]), *shape[indexed:]) if indexed else shape
    operands, scatters = programs.operand_shapes(program), program.kind == "scatter"

    def inputs(device: str) -> list[torch.Tensor]:
        tensors = [normal(device, *each) for each in (table, *operands)]
        if indexed:
            tensors.append(shuffled(device, *shape[:indexed]))
        if scatters:
            tensors.append(normal(device, *table))
        return tensors

    made = of_function(program, _function(program), inputs, programs.traffic(program))
    if program.kind in _FORMATS:
        return compared_in(_FORMATS[program.kind], made)
    return replace(made, written=(len(operands) + 2,)) if scatters else made
