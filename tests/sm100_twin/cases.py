"""The conformance cases that have a GEMM, and some again on schedules that only SM100 has."""

from dataclasses import replace

import torch

import fusewright as fw
from fusewright.conformance.case import MANY_ROWS, M
from fusewright.conformance.cases import CASES as ALL
from fusewright.conformance.cases.scaled import Side, product

ALONE, TOGETHER = (1, 1), (2, 1)


def again(name, width, cluster, **changes):
    pinned = {"tile": (128, width), "cluster": cluster}
    return replace(ALL[name], name=f"{name}-{width}-by-{cluster[0]}", pinned=pinned, **changes)


def swapped(name, tile, split):
    pinned = {"tile": tile, "swap_ab": True, "split_k": split}
    return replace(ALL[name], name=f"{name}-swapped-{tile[1]}", pinned=pinned, sizes=(70, 1))


def gate(y):
    gate, up = y.chunk(2, dim=-1)
    return gate.clamp(min=0) * up


def whole_chunks(name, fmt, cluster):
    sides = Side((M, 1056), fmt, "swizzled"), Side((768, 1056), fmt, "swizzled")
    return product(f"chunks-{name}", *sides, gate, pinned={"tile": (128, 256), "cluster": cluster})


def fp8_pair(a, b, name, pinned):
    formats = [replace(fw.FP8_ROW, element=dtype) for dtype in (a, b)]
    sides = Side((M, 300), formats[0]), Side((150, 300), formats[1])
    return product(f"fp8-{name}", *sides, pinned=pinned)


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BY_THREADS = {"tile": (128, 128), "threaded": "ab"}
MORE = [
    again("block-scaled-nvfp4", 256, TOGETHER, sizes=(MANY_ROWS, 130)),
    again("block-scaled-mxfp4", 192, TOGETHER),
    again("block-scaled-mxfp8", 256, ALONE),
    again("block-scaled-experts", 128, TOGETHER),
    again("block-scaled-mxfp4-interleaved-gate", 64, TOGETHER),
    again("groupwise-128x192-with-everything", 64, TOGETHER),
    again("fp16-m-major-a-n-major-b", 64, TOGETHER),
    swapped("block-scaled-nvfp4", (32, 256), 2),
    swapped("block-scaled-mxfp8", (16, 128), 3),
    whole_chunks("nvfp4", fw.NVFP4, ALONE),
    whole_chunks("mxfp8", fw.MXFP8, ALONE),
    whole_chunks("mxfp4", fw.MXFP4, TOGETHER),
    fp8_pair(E4M3, E5M2, "e4m3-by-e5m2", BY_THREADS),
    fp8_pair(E5M2, E4M3, "e5m2-by-e4m3", BY_THREADS),
    fp8_pair(E5M2, E5M2, "e5m2-by-e5m2", BY_THREADS),
    fp8_pair(E5M2, E4M3, "e5m2-by-e4m3-swapped", {"tile": (32, 128), "swap_ab": True}),
]

CASES = {case.name: case for case in (*MORE, *ALL.values())}
