"""Faults that users have met in other kernel libraries, each with its right value."""

import gc
import math

import pytest
import torch
from support import bf16

import fusewright as fw
from fusewright.backends.tiles import reductions_over_m
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases.formats import FORMATS
from fusewright.driver.simulated import Simulated

BUILT_IN = list(FORMATS)[:8]


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def norm(x, gain):
    return fw.rms_norm(x, gain).to(x.dtype)


def norm_exactly(x, gain):
    return torch.nn.functional.rms_norm(x.double(), gain.shape, gain.double(), eps=1e-6)


def test_no_rows(run):
    def fn(x, gain):
        return norm(x, gain), fw.quantize(x, fw.NVFP4, layout="swizzled")

    y, q = run(fn, ones(3, 0, 128), ones(128))
    assert (y.shape, q.data.shape, q.scale.shape) == ((3, 0, 128), (3, 0, 64), (0,))


@pytest.mark.parametrize(
    "view",
    [
        lambda buffer: buffer[1:513].view(4, 128),
        lambda buffer: buffer[:512].view(128, 4).T,
        lambda buffer: buffer.view(4, 6, 128)[:, 1:3],
    ],
    ids=["misaligned", "transposed", "heads-of-a-wider-tensor"],
)
def test_views(run, view):
    x, gain = view(bf16(3072)), bf16(129)[1:]
    assert_close(run(norm, x, gain), norm_exactly(x, gain))


def test_scales_with_an_axis_of_one(run):
    data, scale = torch.randint(-127, 128, (32, 64), dtype=torch.int8), torch.rand(32, 1)
    assert scale.stride() == (1, 1)
    actual = run(lambda q: q.dequantize(), fw.Quantized(data, scale, fw.INT8_ROW))
    assert_close(actual, data.double() * scale)


def test_scale_padding(run):
    def fn(x, into):
        into.copy_(fw.quantize(x, fw.NVFP4, layout="swizzled"))

    data, scale = torch.zeros(1, 40, dtype=torch.uint8), torch.full([1024], 0x7F).byte()
    run(fn, 6 * ones(1, 80), fw.Quantized(data, scale, fw.NVFP4, "swizzled"))
    assert scale.tolist() == [0x38 * (at in (0, 1, 2, 3, 512)) for at in range(1024)]
    assert data.unique().tolist() == [0x77]


@pytest.mark.parametrize("name", BUILT_IN)
def test_nan_next_door_and_zero_rows(run, name):
    def there_and_back(x):
        q = fw.quantize(x, FORMATS[name])
        return q.dequantize(), q.scale.view(torch.uint8) if name.startswith("mx") else q.scale

    back, scale = run(there_and_back, torch.zeros(8, 64))
    assert not back.any()
    assert scale.float().isfinite().all() and (scale.float() != 255).all()

    x = torch.zeros(8, 64).index_fill(0, torch.tensor(0), 1)
    alone = run(there_and_back, x)[0]
    x[1:] = math.nan
    back = run(there_and_back, x)[0]
    assert back[1:].isnan().all()
    assert torch.equal(back[0], alone[0]) == (FORMATS[name].block[0] == 1)


def test_16_bit_overflow(run):
    x = 300 * ones(2, 256, dtype=torch.float16)
    assert run(norm, x, x[0].clone()).unique().tolist() == [300]


def test_a_global_scale_in_bf16(run):
    q = run(lambda x, g: fw.quantize(x, fw.NVFP4, global_scale=g), ones(4, 64), 2688 * ones(1))
    assert q.scale.view(torch.uint8).unique().tolist() == [0x7E]
    assert q.data.view(torch.uint8).unique().tolist() == [0x77]


def test_no_finite_stand_in_for_minus_infinity(run):
    mask = torch.tensor([[True, False, True, False], [False] * 4])
    p, top, total = run(
        lambda x, mask: fw.softmax(x, mask, return_stats=True), torch.full((2, 4), -1e5), mask
    )
    assert p.tolist() == [[0.5, 0, 0.5, 0], [0] * 4]
    assert (top.tolist(), total.tolist()) == ([-1e5, -math.inf], [2, 1])


def test_large_sinks(run):
    x, sinks = (
        torch.tensor([[2.0, -math.inf]] * 2 + [[-math.inf] * 2]),
        torch.tensor([2, 200, 200.0]),
    )
    p, top, total = run(lambda x, s: fw.softmax(x, sink=s[:, None], return_stats=True), x, sinks)
    assert p.tolist() == [[0.5, 0], [0, 0], [0, 0]]
    assert (top.tolist(), total.tolist()) == ([2, 2, -math.inf], [1, 1, 1])


def test_soft_cap_overflow(run):
    p = run(lambda x: fw.softmax(fw.softcap(x, 50.0)), torch.tensor([6000.0, 9000, -9000, 0]))
    assert_close(p, torch.tensor([0.5, 0.5, 0, 0]))


def test_an_in_place_update_happens_once(run):
    residual = 2 * ones(4, 64)
    run(lambda x, residual: fw.rms_norm(residual.copy_(x + residual)), ones(4, 64), residual)
    assert residual.unique().tolist() == [3]


@pytest.mark.parametrize("size", [256, 4096])
def test_row_and_column_vectors_together(run, size):
    u = torch.arange(float(size))
    y = run(lambda a, u, v: a @ a.T * u[:, None] * v, ones(size, 64), u, u + 1)
    assert torch.equal(y, 64 * u[:, None] * (u + 1))


def test_diamond(run):
    def fn(a, bias):
        e = fw.relu(a @ a.T)
        _ = e + bias
        return (e + 2) + e

    assert run(fn, ones(8, 16), ones(8)).unique().tolist() == [34]


def fp8_ones(*shape):
    return ones(*shape).to(torch.float8_e4m3fn)


def product(a, w):
    return a @ w.T


def test_a_short_last_block(run):
    a = fw.Quantized(fp8_ones(4, 144), torch.tensor([[1.0, 2.0]] * 4), fw.FP8_1x128)
    w = fw.Quantized(fp8_ones(144, 144), torch.tensor([[1.0, 1.0], [3.0, 3.0]]), fw.FP8_128x128)
    assert run(product, a, w).tolist() == [[160] * 128 + [480] * 16] * 4


@pytest.mark.parametrize("fmt", [fw.FP8_1x128, fw.FP8_ROW])
def test_a_gemms_scales_with_an_axis_of_one(run, fmt):
    scale = torch.arange(32.0)[:, None].clone()
    assert scale.stride() == (1, 1)
    a = fw.Quantized(fp8_ones(32, 128), scale, fmt)
    w = fw.Quantized(fp8_ones(16, 128), torch.tensor([[2.0]]), fw.FP8_128x128)
    assert torch.equal(run(product, a, w), (256 * scale).expand(32, 16))


def test_an_empty_group(run):
    def fn(x, w, offsets, out):
        out.copy_(fw.grouped_matmul(x, w, offsets))

    w, out = ones(3, 16, 8) * torch.tensor([1, 2, 3])[:, None, None], math.nan * ones(10, 8)
    run(fn, ones(10, 16), w, torch.tensor([0, 3, 3, 8], dtype=torch.int32), out)
    assert out.tolist() == [[value] * 8 for value in [16] * 3 + [48] * 5 + [0] * 2]


def test_rows_outside_all_groups_may_hold_anything(run):
    data, scale = fp8_ones(6, 256), torch.ones(6, 2)
    data[4:], scale[4:] = math.nan, math.nan
    w = fw.Quantized(fp8_ones(2, 16, 256), torch.ones(2, 1, 2), fw.FP8_128x128)
    offsets = torch.tensor([0, 1, 4], dtype=torch.int32)
    y = run(
        lambda a, w, o: fw.grouped_matmul(a, w.mT, o),
        fw.Quantized(data, scale, fw.FP8_1x128),
        w,
        offsets,
    )
    assert y.tolist() == [[256] * 16] * 4 + [[0] * 16] * 2


def test_one_gemms_quantised_result_feeds_the_next(run):
    def fn(x, up, down):
        return fw.quantize(x @ up.T, fw.FP8_1x128, layout="column") @ down.T

    down = fw.Quantized(fp8_ones(16, 256), torch.tensor([[1.0, 2.0]]), fw.FP8_128x128)
    x, up = ones(5, 56) * torch.arange(5)[:, None], ones(256, 56)
    assert len(fw.fuse(fn).lower(x, up, down).kernels) == 2
    assert run(fn, x, up, down).tolist() == [[56 * 384 * row] * 16 for row in range(5)]


def test_a_misaligned_gemm(run):
    x, w = bf16(513)[1:].view(4, 128), bf16(1025)[1:].view(8, 128)
    assert_close(run(product, x, w), x.double() @ w.double().T)


def test_the_same_write_twice(run):
    def fn(x, w, out):
        out.copy_(x @ w.T)
        out.copy_(x @ w.T)

    out = ones(4, 8)
    run(fn, ones(4, 16), ones(8, 16), out)
    assert out.unique().tolist() == [16]


def test_a_forgotten_call_needs_no_garbage_collector():
    """Servers often turn it off, and a large process seldom runs it in full."""

    def fn(x, w, out):
        out.copy_(x)
        return {"q": fw.quantize(x @ w.T, fw.FP8_1x128), "sums": [x.sum(-1)]}

    x, w, out = bf16(8, 64), bf16(128, 64), bf16(8, 64)
    op = Simulated(fw.fuse(fn).lower(x, w, out))
    runner = op._prepare((x, w, out), {})
    while gc.collect():  # Freeing what earlier tests left can make more garbage.
        pass
    gc.disable()
    try:
        runner = op._prepare((x[:5], w, out[:5]), {})
        del runner
        assert gc.collect() == 0
    finally:
        gc.enable()


def norm_and_column_sums(x, w):
    y = x @ w.T
    return y * fw.rsqrt(y.unflatten(-1, (1, 256)).square().mean(-1) + 1), y.sum(0)


def test_no_subtile_has_more_columns_to_reduce_than_a_warpgroup_has_threads():
    lowered = fw.fuse(norm_and_column_sums).lower(bf16(200, 64), bf16(256, 64), target="sm90")
    gemms = [kernel for kernel in lowered._program.kernels if kernel.skeleton == "gemm"]
    assert gemms
    for kernel in filter(reductions_over_m, gemms):
        assert all(variant.schedule.subtile <= 128 for variant in kernel.variants)


def test_column_sums_beside_a_norm_of_256_columns(run):
    x, w = bf16(200, 64), bf16(256, 64)
    y = x.double() @ w.double().T
    normed, sums = run(norm_and_column_sums, x, w)
    assert_close(normed, y * (y.square().mean(-1, keepdim=True) + 1).rsqrt())
    assert_close(sums, y.sum(0))
