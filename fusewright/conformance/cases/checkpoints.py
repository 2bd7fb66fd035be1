"""Scales, offsets and caches in the forms that checkpoints and serving engines hold them."""

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import F32, WHOLE_X, K, N
from fusewright.conformance.cases.formats import any_byte
from fusewright.conformance.quantization import nearest, unswizzle

E4M3 = torch.float8_e4m3fn
WIDTHS = 200, 64, 64
SLOTS = 256


def qkv(x: Value, w: Value, scale: Value) -> Value:
    return x @ fw.Quantized(w, scale, fw.FP8_TENSOR, widths=WIDTHS).T


def qkv_exactly(x: Value, w: Value, scale: Value) -> Value:
    return x @ w.T * scale.repeat_interleave(torch.tensor(WIDTHS))


def experts(x: Value, w: Value, bias: Value, ends: Value) -> Value:
    return fw.grouped_matmul(x, w.mT, ends) + bias[fw.group_of_row(ends, x.shape[0])]


def experts_exactly(x: Value, w: Value, bias: Value, ends: Value) -> Value:
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ w[group].T + bias[group] for group, rows in enumerate(parts)])


def ends(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.tensor([70, 70, 2**40])


def store(x: Value, slots: Value, data: Value, scale: Value) -> None:
    fw.scatter_rows(fw.Quantized(data, scale, fw.MXFP8, "swizzled"), slots, x)


def store_exactly(x: Value, slots: Value, data: Value, scale: Value) -> None:
    kept = slots < SLOTS
    blocks, slots = x[kept].unflatten(1, (-1, 32)), slots[kept]
    exponents = (blocks.abs().amax(-1) / 448).log2().ceil()
    data[slots] = nearest(blocks / 2 ** exponents[..., None], E4M3).flatten(1)
    positions = unswizzle(torch.arange(len(scale)), SLOTS, blocks.shape[1])
    scale[positions[slots]] = exponents.long() + 127


def slots(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randperm(SLOTS + 40, generator=generator)[: shape[0]]


CASES = [
    Case(
        "checkpoint-scales-of-q-k-and-v",
        qkv,
        qkv_exactly,
        [Data((M, 256), E4M3, whole=True), Data((N, 256), E4M3, whole=True), Data((3,), F32)],
    ),
    Case(
        "checkpoint-int64-ends-of-groups",
        experts,
        experts_exactly,
        [WHOLE_X, Data((3, N, K), whole=True), Data((3, N)), Data((3,), torch.int64, fill=ends)],
        kernels=2,
    ),
    Case(
        "checkpoint-scatter-into-mxfp8",
        store,
        store_exactly,
        [
            Data((M, 256)),
            Data((M,), torch.int64, fill=slots),
            Data((SLOTS, 256), E4M3),
            Data((SLOTS * 8,), torch.uint8, fill=any_byte),
        ],
        [],
        sizes=(130, 1),
    ),
]
