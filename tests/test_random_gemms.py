"""Random mainloops, epilogues, formats and schedules give exactly what their Graph does."""

import functools
import os
import random

import pytest
import torch
from support import NOT_RUN, sampled

import fusewright as fw
from fusewright.conformance.case import poisoned
from fusewright.conformance.quantization import values_of
from fusewright.conformance.suite import gpu_target
from fusewright.driver.fused import Fused, Options
from fusewright.driver.simulated import Simulated
from fusewright.pytrees import map_leaves

assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)

OUTPUTS = [fw.FP8_1x128, fw.FP8_128x128, fw.FP8_ROW, fw.MXFP8, fw.MXFP4, fw.NVFP4]
OUTPUTS += [fw.Format(torch.int8, block) for block in (2, (2, 8), (64, 64), (8, 1), 24)]
PINS = [{}, {"swap_ab": True}, {"swap_ab": True, "split_k": 2}, {"pingpong": True}]
PINS += [{"tile": (128, 256)}, {"tile": (256, 128)}, {"threaded": "ab"}, {"threaded": ""}]
SEEDS = int(os.environ.get("FUSEWRIGHT_TEST_SEEDS", 10))


def whole(*shape):
    return torch.randint(-2, 3, shape).float()


def operand(shape, fmt, rng):
    """Small whole numbers and powers of two keep every step exact."""
    data = whole(*shape).to(fmt.element if fmt else torch.bfloat16)
    data = data.mT.contiguous().mT if rng.random() < 0.2 else data
    if fmt is None:
        return data
    counts = [-(-n // b) if b else 1 for n, b in zip(shape[-2:], fmt.block, strict=True)]
    return fw.Quantized(data, 2 ** whole(*shape[:-2], *counts).clamp(0, 1), fmt)


def problem(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, n = rng.choice([1, 7, 70, 300]), rng.choice([4, 64, 100, 256, 260, 512])
    k, kind = rng.choice([128, 130, 144, 387]), rng.choice(["plain", "plain", "batch", "grouped"])
    formats = rng.choice(
        [
            (None, None),
            (None, None),
            (fw.FP8_1x128, fw.FP8_128x128),
            (fw.FP8_128x128, fw.FP8_1x128),
            (fw.FP8_ROW, fw.FP8_128x128),
            (fw.INT8_ROW, fw.INT8_ROW),
        ]
    )
    batch = (2,) * (kind == "batch")
    weights = (3,) if kind == "grouped" else rng.choice([batch, ()])
    x, w = operand((*batch, m, k), formats[0], rng), operand((*weights, n, k), formats[1], rng)
    offsets = torch.randint(m + 1, [4]).sort().values.int()
    steps = [rng.randrange(9) for _ in range(rng.randrange(4))]
    fmt, layout = rng.choice([None] * 4 + OUTPUTS), rng.choice(["row", "column", "swizzled"])

    def fn(x, w, offsets, bias, by_row, tile):
        grouped = kind == "grouped"
        y, more = fw.grouped_matmul(x, w.mT, offsets) if grouped else x @ w.mT, []
        for step in steps:
            width = y.shape[-1]
            if step == 0:
                y = y + bias[fw.group_of_row(offsets, y.shape[-2]) if grouped else 0][..., :width]
            elif step == 1:
                y = y * by_row[:, None] + fw.arange(width)
            elif step == 2:
                y = y + tile[..., :width]
            elif step == 3 and width % 4 == 0:
                y = fw.maximum(*y.chunk(2, -1))
            elif step == 4 and width % 4 == 0:
                y = y[..., 0::2] - y[..., 1::2]
            elif step in (5, 6):
                more.append(y.amax(4 - step))
            elif step == 7:
                tile[..., :width].copy_(y)
            elif step == 8 and width % 4 == 0:
                blocks = y.unflatten(-1, (-1, 4))
                y = (blocks - blocks.amin(-1, keepdim=True)).flatten(-2)
        return fw.quantize(y, fmt, layout=layout) if fmt else y.to(torch.bfloat16), more

    args = x, w, offsets, whole(3, n), whole(m), whole(*batch, m, n).bfloat16()
    try:
        return fn, args, Fused(fn, Options(pinned=rng.choice(PINS))).lower(*args)
    except fw.FusewrightError as refusal:
        assert "No schedule with" in str(refusal)
        return fn, args, fw.fuse(fn).lower(*args)


def values(op, args, device):
    given = map_leaves(args, lambda v: v.to(device, copy=True) if torch.is_tensor(v) else v)
    leaves = []
    with poisoned():
        map_leaves((op(*given), given[-1]), leaves.append)
    return [
        values_of(t.view(torch.uint8).cpu() if t.itemsize == 1 else t.cpu(), t.dtype)
        for t in leaves
        if torch.is_tensor(t)
    ]


@pytest.mark.parametrize("seed", range(4 * SEEDS))
def test_as_a_program(seed):
    fn, args, lowered = problem(seed)
    assert_same(values(Simulated(lowered), args, "cpu"), values(fw.fuse(fn), args, "cpu"))


@pytest.mark.parametrize("seed", sampled(range(SEEDS), 6))
def test_on_sm90(seed):
    fn, args, lowered = problem(seed)
    op = lowered.compile()
    if gpu_target() != "sm90":
        pytest.skip(NOT_RUN)
    assert_same(values(op, args, "cuda"), values(fw.fuse(fn), args, "cpu"))
