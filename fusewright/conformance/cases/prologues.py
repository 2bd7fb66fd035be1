"""Operands that a mainloop may compute: each way to unpack weights, and gathered rows."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import MANY_ROWS, Case, Data, Function, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, F16, F32, N
from fusewright.conformance.cases.formats import E4M3, any_byte
from fusewright.conformance.cases.groups import grouped, offsets
from fusewright.conformance.cases.weights import between, digits
from fusewright.conformance.quantization import FP4, UINT4, Quantization, values_of
from fusewright.passes.candidates import SPLIT_PIN

_K, _EXPERTS, _TABLE = 288, 3, 50
"""K ends inside a stage."""
_X = Data((M, _K), whole=True)
_BYTES = Data((N, _K // 2), torch.uint8, fill=any_byte)
_SIZES = 130, 1


def _powers_of_two(*shape: int) -> Data:
    """Scales under which sums of whole numbers stay exact."""
    return Data(shape, fill=lambda n, source: 2.0 ** torch.randint(-6, -3, n, generator=source))


def _uint4(w: Value, scale: Value) -> Value:
    return fw.Quantized(w, scale, fw.Format(UINT4, 32), zero_point=8)


def _uint4_exactly(w: Value, scale: Value) -> Value:
    return (digits(w, 2) - 8) * scale.repeat_interleave(32, -1)


def _unpacked(name: str, weights: Function, *args: Data, x: Data = _X) -> Case:
    """`weights` reads the same in PyTorch, and gives (N, K) values that x's type holds."""

    def fn(x: Value, *parts: Value) -> Value:
        return x @ weights(*parts).to(x.dtype).T

    return Case(f"weights-{name}", fn, fn, [x, *args], sizes=_SIZES)


def _after_uint4(name: str, epilogue: Function, rows: int = N, **options: Any) -> Case:
    """`epilogue` reads the same in PyTorch."""
    k = options.pop("k", _K)
    data = Data((rows, k // 2), torch.uint8, fill=any_byte)
    return Case(
        f"uint4-{name}",
        lambda x, w, scale: epilogue(x @ _uint4(w, scale).T),
        lambda x, w, scale: epilogue(x @ _uint4_exactly(w, scale).T),
        [Data((M, k), whole=True), data, _powers_of_two(rows, k // 32)],
        **{"sizes": _SIZES, **options},
    )


def along_n(words: Value, scale: Value) -> Value:
    """(K, N / 8) words, as AWQ packs them."""
    codes = torch.stack([words >> 4 * place & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)], -1)
    return (codes.flatten(-2) * scale.repeat_interleave(96, 0)).T


def trits(w: Value) -> Value:
    """Five weights of -1, 0 or 1 in each byte."""
    return torch.stack([w // 3**digit % 3 - 1 for digit in range(5)], -1).flatten(-2)


def rotated(y: Value) -> Value:
    first, second = y.unflatten(-1, (-1, 64)).chunk(2, dim=-1)
    return torch.cat([first - 2 * second, second + first], -1)


def separate_gate_and_up(quantized: Function) -> Function:
    def fn(x: Value, gate: Value, gate_scale: Value, up: Value, up_scale: Value) -> Value:
        return (x @ quantized(gate, gate_scale).T).relu() * (x @ quantized(up, up_scale).T)

    return fn


def with_lora(quantized: Function) -> Function:
    return lambda x, w, scale, low, up: x @ quantized(w, scale).T + low @ up.T


def mxfp4_experts(x: Value, rows: Value, w: Value, scale: Value, marks: Value) -> Value:
    y = fw.grouped_matmul(x[rows], fw.Quantized(w, scale, fw.MXFP4).mT, marks)
    return y[:, 0::2].relu() * y[:, 1::2]


def mxfp4_experts_exactly(x: Value, rows: Value, w: Value, scale: Value, marks: Value) -> Value:
    weights = values_of(w.byte(), FP4) * (2.0 ** (scale - 127)).repeat_interleave(32, -1)
    y, _ = grouped(x[rows], weights, marks)
    return y[:, 0::2].relu() * y[:, 1::2]


def _mxfp4_experts(name: str, k: int, end_of_scales: int, **options: Any) -> Case:
    """A scale's code of 127 stands for 1. Hopper decodes with larger ones in another way."""
    weights = Data((_EXPERTS, 136, k // 2), torch.uint8, fill=any_byte)
    scales = between(end_of_scales - 8, end_of_scales, (_EXPERTS, 136, k // 32), torch.uint8)
    args = Data((_TABLE, k)), _ROWS, weights, scales, offsets(_EXPERTS)
    name = f"mxfp4-experts-{name}"
    return Case(name, mxfp4_experts, mxfp4_experts_exactly, args, sizes=_SIZES, **options)


def _gathered(name: str, fn: Function, *args: Data, **options: Any) -> Case:
    return Case(f"gathered-{name}", fn, fn, args, sizes=_SIZES, **options)


def _decoded_in(name: str, pins: Pinned) -> Case:
    """With several tiles for each CTA, and a K that ends inside a panel."""
    pinned, sizes = {"swap_ab": True, "split_k": 1, **pins}, (MANY_ROWS, 50, 1)
    return _after_uint4(name, lambda y: y + 1, k=1312, pinned=pinned, sizes=sizes)


def _gathered_in(name: str, pins: Pinned) -> Case:
    def fn(x: Value, rows: Value, w: Value) -> Value:
        return x[rows] @ w.T

    args = Data((_TABLE, 712)), _ROWS, Data((N, 712))
    return Case(f"gathered-{name}", fn, fn, args, pinned=pins, sizes=(MANY_ROWS, 1))


def _words_of_a_column(name: str, scale_type: torch.dtype, panels: int) -> Case:
    """GPTQ's layout: N is the dense axis of the words, of the scales and of the zero points."""

    def fn(x: Value, words: Value, scale: Value, zero: Value) -> Value:
        return x @ fw.Quantized(words.T, scale.T, fw.Format(UINT4, 64), zero_point=zero.T).T

    def expect(x: Value, words: Value, scale: Value, zero: Value) -> Value:
        zero, scale = (each.repeat_interleave(64, 0) for each in (zero, scale))
        return x @ ((digits(words.T, 8).T - zero) * scale).to(BF16).double()

    words, groups = between(-(2**31), 2**31, (72, N), torch.int32), (9, N)
    args = [Data((M, 576)), words, Data(groups, scale_type), between(0, 16, groups, torch.uint8)]
    return Case(f"weights-{name}", fn, expect, args, pinned={"panels": panels}, sizes=_SIZES)


_SCHEDULES: dict[str, Pinned] = {
    "four-panels": {"tile": (16, 128), "panels": 4, "ctas_per_sm": 2},
    "two-strips": {"tile": (32, 256), "panels": 2},
    "three-warpgroups": {"tile": (64, 192), "panels": 2, "cluster": (1, 1)},
    "split-in-a-cluster": {"tile": (32, 64), "panels": 4, "split_k": 4, "ctas_per_sm": 1},
    "shared-activations": {"tile": (256, 128), "cluster": (1, 2)},
}
_GATHERING: dict[str, Pinned] = {
    "cooperative": {"tile": (128, 256), "swap_ab": False},
    "in-ping-pong": {"tile": (64, 128), "pingpong": True},
    "swapped-and-split": {"tile": (32, 128), "swap_ab": True, "split_k": 2},
}
_ROWS = between(-_TABLE, _TABLE, (M,), torch.int64)
_UINT4 = _BYTES, _powers_of_two(N, _K // 32)

CASES = [
    _unpacked(
        "stacked-nibbles",
        lambda w, s: torch.stack([w & 15, w >> 4], -1).flatten(-2) * s.repeat_interleave(48, -1),
        _BYTES,
        _powers_of_two(N, _K // 48),
    ),
    _unpacked("nibbles-in-halves", lambda w: torch.cat([w & 15, w >> 4], -1), _BYTES),
    _unpacked(
        "packed-along-n",
        along_n,
        between(-(2**31), 2**31, (_K, N // 8), torch.int32),
        _powers_of_two(_K // 96, N),
    ),
    _unpacked(
        "five-to-a-byte", trits, between(0, 243, (N, 41), torch.uint8), x=Data((M, 205), F16)
    ),
    _unpacked("fp8-of-odd-k", lambda w: w, Data((N, 131), E4M3), x=Data((M, 131))),
    _unpacked("fp8-n-major", lambda w: w.T, Data((_K, N), E4M3)),
    _unpacked("fp8-n-major-aligned", lambda w: w.T, Data((_K, 336), E4M3)),
    _unpacked("infinite-at-zero", lambda w: 4 / w, between(1, 3, (N, _K), torch.int8)),
    _after_uint4("gated", lambda y: y[:, :164].relu() * y[:, 164:]),
    _after_uint4("rotary", rotated, rows=256),
    _after_uint4(
        "segments", lambda y: (y[:, :128] * 2, y[:, 128:].relu()), rows=192, dtypes=[F32, F32]
    ),
    _after_uint4("split-k", lambda y: y + 1, k=2048, pinned={SPLIT_PIN: 2}),
    Case(
        "uint4-to-fp8",
        lambda x, w, scale: fw.quantize(x @ _uint4(w, scale).T, fw.FP8_1x128),
        lambda x, w, scale: Quantization(x @ _uint4_exactly(w, scale).T, fw.FP8_1x128),
        [_X, *_UINT4],
        [None],
        sizes=_SIZES,
    ),
    Case(
        "uint4-untransposed",
        lambda dy, w, scale: dy @ _uint4(w, scale),
        lambda dy, w, scale: dy @ _uint4_exactly(w, scale),
        [Data((M, N)), *_UINT4],
        kernels=2,
        sizes=_SIZES,
    ),
    Case(
        "uint4-on-the-left",
        lambda x, w, scale: _uint4(w, scale) @ x.T,
        lambda x, w, scale: _uint4_exactly(w, scale) @ x.T,
        [Data((40, _K)), *_UINT4],
        kernels=2,
        sizes=(1,),
    ),
    Case(
        "uint4-separate-gate-and-up",
        separate_gate_and_up(_uint4),
        separate_gate_and_up(_uint4_exactly),
        [_X, *_UINT4, *_UINT4],
        sizes=_SIZES,
    ),
    Case(
        "uint4-with-lora",
        with_lora(_uint4),
        with_lora(_uint4_exactly),
        [_X, *_UINT4, Data((M, 16)), Data((N, 16))],
        sizes=_SIZES,
    ),
    _mxfp4_experts("of-gathered-rows", _K, 128),
    _mxfp4_experts(
        "in-three-warpgroups", 832, 130, pinned={"tile": (16, 192), "panels": 4, "split_k": 1}
    ),
    _gathered("rows", lambda x, rows, w: x[rows] @ w.T, Data((_TABLE, _K)), _ROWS, Data((N, _K))),
    _gathered(
        "rows-of-odd-k",
        lambda x, rows, w: x[rows] @ w.T,
        Data((_TABLE, 132), view=lambda x: x[:, 1:]),
        _ROWS,
        Data((N, 131)),
        kernels=2,
    ),
    _gathered(
        "experts-of-each-token",
        lambda x, w, ids: x[:, None] @ w[ids].mT,
        Data((M, 72)),
        Data((_EXPERTS, 40, 72)),
        between(0, _EXPERTS, (M,), torch.int64),
        kernels=2,
    ),
    _gathered(
        "along-k",
        lambda x, rows, dy: x[rows].T @ dy,
        Data((_TABLE, 72), BF16),
        _ROWS,
        Data((M, 136)),
        dynamic={"dy": [0]},
        kernels=2,
    ),
    *(_decoded_in(name, pins) for name, pins in _SCHEDULES.items()),
    *(_gathered_in(name, pins) for name, pins in _GATHERING.items()),
    _words_of_a_column("gptq", BF16, panels=4),
    _words_of_a_column("gptq-with-wider-scales", F16, panels=1),
    Case(
        "uint4-of-transposed-activations",
        lambda x, w, scale: x.T @ _uint4(w, scale).T,
        lambda x, w, scale: x.T @ _uint4_exactly(w, scale).T,
        [Data((_K, 136)), *_UINT4],
        sizes=(1,),
    ),
    Case(
        "uint4-in-a-batch",
        lambda x, w, scale: x @ _uint4(w, scale).mT,
        lambda x, w, scale: x @ _uint4_exactly(w, scale).mT,
        [
            Data((3, M, _K)),
            Data((3, 72, _K // 2), torch.uint8, fill=any_byte),
            _powers_of_two(3, 72, _K // 32),
        ],
        sizes=_SIZES,
        dynamic={"x": [1]},
    ),
    _unpacked(
        "four-to-a-byte",
        lambda w: torch.stack([w >> 2 * place & 3 for place in range(4)], -1).flatten(-2),
        Data((N, 80), torch.uint8, fill=any_byte),
        x=Data((M, 320)),
    ),
]
