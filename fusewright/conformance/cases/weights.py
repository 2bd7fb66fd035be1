"""4-bit and 8-bit weights with zero points and global scales, and decoders that users write."""

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32, N
from fusewright.conformance.cases.formats import E4M3, any_byte, near_ties
from fusewright.conformance.cases.groups import grouped, offsets
from fusewright.conformance.quantization import FP4, INT4, UINT4, Quantization, values_of

_K, _EXPERTS = 384, 3
_SYMMETRIC = fw.Format(INT4, 32)
_BYTES = Data((N, _K // 2), torch.uint8, fill=any_byte)


def between(low: int, high: int, shape: tuple[int | str, ...], dtype: torch.dtype) -> Data:
    return Data(shape, dtype, fill=lambda n, source: torch.randint(low, high, n, generator=source))


def digits(words: Value, count: int) -> Value:
    """The lowest `count` hexadecimal digits of each integer, side by side."""
    return torch.stack([words // 16**digit % 16 for digit in range(count)], -1).flatten(-2)


def _spread(per_group: Value) -> Value:
    return per_group.repeat_interleave(_K // per_group.shape[-1], -1)


def with_zero_points(group: int, dtype: torch.dtype, data: Data) -> Case:
    """`data` holds uint4. Beside FP8 the weights are exact, and otherwise they are rounded."""

    def fn(x: Value, w: Value, scale: Value, zero: Value) -> Value:
        return x @ fw.Quantized(w, scale, fw.Format(UINT4, group), zero_point=zero).T

    def expect(x: Value, w: Value, scale: Value, zero: Value) -> Value:
        exact = (digits(w, _K // w.shape[1]) - _spread(zero)) * _spread(scale)
        return x @ (exact if dtype == E4M3 else exact.to(dtype).double()).T

    groups = N, _K // group
    args = [data, Data(groups, F16), between(0, 16, groups, torch.uint8)]
    name = f"uint4-groups-of-{group}-by-{str(dtype).removeprefix('torch.')}"
    x = Data((M, _K), dtype, whole=dtype == E4M3)
    return Case(name, fn, expect, [x, *args], sizes=(130, 1))


def int8_by_channel(x: Value, w: Value, scale: Value, zero: Value) -> Value:
    return x @ fw.Quantized(w, scale, fw.INT8_ROW, zero_point=zero).T


def experts(x: Value, w: Value, scale: Value, divisors: Value, marks: Value) -> Value:
    weights = fw.Quantized(w, scale, fw.NVFP4, global_scale=divisors, widths=(64, 64))
    gate, up = fw.grouped_matmul(x, weights.mT, marks).chunk(2, dim=-1)
    return fw.relu(gate) * up


def experts_exactly(x: Value, w: Value, scale: Value, divisors: Value, marks: Value) -> Value:
    weights = values_of(w.byte(), FP4) * _spread(scale)
    weights = weights / divisors.repeat_interleave(64, 1)[..., None]
    gate, up = grouped(x, weights, marks)[0].chunk(2, dim=-1)
    return gate.relu() * up


def codebook(x: Value, w: Value, scale: Value, table: Value) -> Value:
    codes = (w[..., None] >> (fw.arange(2) * 4)) & 15
    values = table[codes.flatten(-2)].unflatten(-1, (-1, 64)) * scale[..., None]
    return x @ values.flatten(-2).to(BF16).T


def codebook_exactly(x: Value, w: Value, scale: Value, table: Value) -> Value:
    return x @ (table[digits(w, 2)] * _spread(scale)).to(BF16).double().T


CASES = [
    with_zero_points(32, BF16, _BYTES),
    Case(
        "int4-to-the-bit",
        lambda x: fw.quantize(x, _SYMMETRIC),
        lambda x: Quantization(x, _SYMMETRIC, exact=True),
        [Data((M, 256), F32, fill=near_ties)],
        [None],
        sizes=(130, 1),
    ),
    with_zero_points(128, F16, between(-(2**31), 2**31, (N, _K // 8), torch.int32)),
    with_zero_points(128, E4M3, _BYTES),
    Case(
        "int8-with-zero-points",
        int8_by_channel,
        lambda x, w, scale, zero: x @ ((w - zero) * scale).T,
        [
            Data((M, _K)),
            between(-128, 128, (N, _K), torch.int8),
            Data((N, 1), F32),
            between(-128, 128, (N, 1), torch.int8),
        ],
        sizes=(130, 1),
    ),
    Case(
        "nvfp4-experts-with-global-scales",
        experts,
        experts_exactly,
        [
            Data((M, _K)),
            Data((_EXPERTS, 128, _K // 2), torch.uint8, fill=any_byte),
            Data((_EXPERTS, 128, _K // 16), E4M3),
            between(1, 50, (_EXPERTS, 2), F32),
            offsets(_EXPERTS),
        ],
        kernels=2,
        sizes=(70,),
    ),
    Case(
        "codebook-weights",
        codebook,
        codebook_exactly,
        [Data((M, _K)), _BYTES, Data((N, _K // 64)), Data((16,))],
        sizes=(130, 1),
    ),
]
