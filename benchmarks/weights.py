"""The row `weights`: bfloat16 activations by quantised weights, as a checkpoint stores them."""

from __future__ import annotations

import importlib
import itertools
import json
from dataclasses import replace
from typing import Any

import torch

import fusewright as fw
from benchmarks import gemm, shapes
from benchmarks.programs import Program
from benchmarks.workload import Peer, Workload, dequantized, normal, repacking
from fusewright.conformance.quantization import INT4

ROW = "weights"
FORMATS = {
    "int4": (fw.Format(INT4, 128), torch.bfloat16),
    "MXFP4": (fw.MXFP4, torch.float8_e8m0fnu),
    "NVFP4": (fw.NVFP4, torch.float8_e4m3fn),
    "FP8": (fw.FP8_ROW, torch.float32),
}
"""Each with the type of its scales."""
_HUMMING_TYPES = {
    "int4": ("uint4", "bfloat16"),
    "MXFP4": ("float4e2m1", "float8e8m0"),
    "NVFP4": ("float4e2m1", "float8e4m3"),
    "FP8": ("float8e4m3", "bfloat16"),
}


def _codes(kind: str, data: Any) -> Any:
    """Both peers keep an int4 as its value plus 8."""
    return data ^ 0x88 if kind == "int4" else data


def _quack(kind: str) -> Peer:
    """For FP8 it leaves out the scales, which is a little less work than ours."""
    name = kind.lower()

    def prepare(x: Any, data: Any, scales: Any) -> Any:
        formats = importlib.import_module("quack.operand_transform.formats")
        return x, len(data), *formats.decode_format(name).prepare(_codes(kind, data), scales)

    def run(x: Any, n: int, *weights: Any) -> Any:
        gemm_w4 = importlib.import_module("quack.gemm_w4")
        return gemm_w4.gemm_w4a16(x, *weights, n_out=n, wformat=name)

    def unscaled(x: Any, data: Any, scales: Any) -> Any:
        return x @ dequantized((data, torch.ones_like(scales)), fw.FP8_ROW).T

    return replace(repacking(prepare, run), warm=True, oracle=unscaled if kind == "FP8" else None)


def _humming(kind: str) -> Peer:
    """It is given its own choice of kernel for these rows, so that it builds no other."""
    fmt, _ = FORMATS[kind]
    config = {"dtype": _HUMMING_TYPES[kind][0], "scale_dtype": _HUMMING_TYPES[kind][1]}

    def prepare(x: Any, data: Any, scales: Any) -> Any:
        layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=len(data),
            shape_k=x.shape[1],
            weight_config={**config, "group_size": fmt.block[1] or 0},
            pad_n_to_multiple=128,
            pad_k_to_multiple=128,
            torch_dtype=x.dtype,
        )
        layer.to(x.device).load_from_tensors(
            {"weight": _codes(kind, data).view(torch.int32), "weight_scale": scales}
        )
        layer.transform()
        choose = importlib.import_module("humming.tune").get_heuristics_config
        return x, layer, json.dumps(choose(layer.humming_config, shape_m=len(x)))

    def run(x: Any, layer: Any, choice: str) -> Any:
        return layer(x, tuning_config=choice)

    return replace(repacking(prepare, run), warm=True)


def workload(kind: str, m: int, n: int, k: int) -> Workload:
    fmt, scale_type = FORMATS[kind]

    def inputs(device: str) -> list[torch.Tensor]:
        if kind == "FP8":
            data = normal(device, n, k).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            data = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
        scales = torch.empty(n, k // (fmt.block[1] or k), device=device).uniform_(1 / 64, 1 / 8)
        return [normal(device, m, k), data, scales.to(scale_type)]

    def linear(x: Any, data: Any, scales: Any) -> Any:
        return (x @ fw.Quantized(data, scales, fmt).T).to(x.dtype)

    def widened(x: Any, *parts: Any) -> Any:
        return x, dequantized(parts, fmt).to(x.dtype)

    def exactly(*args: Any) -> Any:
        return gemm.torch_linear(*widened(*args))

    case, peers = Program(kind, (m, n, k)), {"QuACK": _quack(kind), "Humming": _humming(kind)}
    peers["cuBLAS, BF16"] = repacking(widened, gemm.torch_linear)
    return Workload(ROW, str(case), inputs, fw.fuse(linear), exactly, peers, case=case)


def drawn(seed: int) -> list[Workload]:
    cases = zip(itertools.cycle(FORMATS), shapes.draw(ROW, seed))
    return [workload(kind, case.m, case.n, case.k) for kind, case in cases]
