"""4-bit integers, zero points and global scales that vary. The oracles work in NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from support import bf16, on_program, on_reference, on_triton

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.driver.simulated import Simulated
from fusewright.runtime import manifest

S = slice
UINT4, INT4 = fw.Format(torch.uint4, 32), fw.Format(torch.int4, 32)
BOTH = pytest.mark.parametrize("run", [on_reference, on_program])


def codes(data, element):
    """The 4-bit numbers in the little-endian bytes of `data`, as ml_dtypes reads them."""
    octets = data.contiguous().numpy().view(np.uint8)
    halves = np.stack([octets % 16, octets // 16], -1).reshape(*data.shape[:-1], -1)
    return torch.from_numpy(halves.view(element).astype(np.float64))


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def values(q):
    return q.dequantize()


def asymmetric(*shape, stored=torch.uint8):
    """Weights in groups of 32, and their values."""
    data = random_bytes(*shape[:-1], shape[-1] // 2).view(stored)
    scale = torch.randn(*shape[:-1], shape[-1] // 32).half()
    zero = torch.randint(16, scale.shape, dtype=torch.uint8)
    exact = codes(data, ml_dtypes.uint4).unflatten(-1, (-1, 32)) - zero[..., None]
    return fw.Quantized(data, scale, UINT4, zero_point=zero), (exact * scale[..., None]).flatten(-2)


def nvfp4(*shape, **options):
    """Weights, and their values before any global scale."""
    data = random_bytes(*shape[:-1], shape[-1] // 2)
    scale = torch.randn(*shape[:-1], shape[-1] // 16).to(torch.float8_e4m3fn)
    exact = codes(data, ml_dtypes.float4_e2m1fn) * scale.double().repeat_interleave(16, -1)
    return fw.Quantized(data, scale, fw.NVFP4, **options), exact


def same_bits(got, want):
    numbers = ~want.isnan()
    bits = (t[numbers].float().view(torch.int32) for t in (got, want.to(got.dtype)))
    return got.isnan().equal(~numbers) and torch.equal(*bits)


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("element", "zero"), [("int4", None), ("int4", -8), ("uint4", None), ("uint4", 15)]
)
def test_every_code_times_every_16_bit_scale(element, zero, scale_dtype):
    data = torch.arange(8, dtype=torch.uint8).mul(0x22).add(0x10).expand(2**16, 8)
    scale = torch.arange(-(2**15), 2**15).short().view(scale_dtype)[:, None]
    elements = codes(data[:1], getattr(ml_dtypes, element))
    assert len(elements.unique()) == 16
    q = fw.Quantized(data, scale, fw.Format(getattr(torch, element), 16), zero_point=zero)
    assert same_bits(q.dequantize(), (elements - (zero or 0)) * scale.double())


@pytest.mark.parametrize("run", [on_program, on_triton])
@pytest.mark.parametrize("stored", [torch.uint8, torch.int8, torch.int32])
def test_every_byte_with_every_zero_point(run, stored):
    data = torch.arange(256, dtype=torch.uint8).repeat(16, 1).view(stored)
    zero, scale = torch.arange(16).byte()[:, None].repeat(1, 4), torch.randn(16, 4)
    q = fw.Quantized(data, scale, fw.Format(torch.uint4, 128), zero_point=zero)
    exact = (codes(data, ml_dtypes.uint4) - zero[:, :1]) * scale.repeat_interleave(128, 1)
    assert same_bits(run(values, q), exact)


def test_every_int8_with_every_zero_point():
    every = torch.arange(-128, 128, dtype=torch.int8)
    q = fw.Quantized(every.expand(256, 256), torch.ones(256), fw.INT8_ROW, zero_point=every)
    exact = every.double() - every[:, None]
    assert same_bits(q.dequantize(), exact)
    assert on_program(lambda x, q: x @ q.T, torch.eye(256).bfloat16(), q).equal(exact.T.float())


@pytest.mark.parametrize(
    ("fmt", "scales"),
    [(fw.MXFP4, ml_dtypes.float8_e8m0fnu), (fw.NVFP4, ml_dtypes.float8_e4m3fn)],
    ids=["mxfp4", "nvfp4"],
)
def test_every_byte_of_fp4_times_every_scale(fmt, scales):
    every = torch.arange(256, dtype=torch.uint8)
    q = fw.Quantized(every.expand(256, 256), every[:, None].expand(256, 512 // fmt.block[1]), fmt)
    factors = torch.from_numpy(every.numpy().view(scales).astype(np.float64))
    assert same_bits(q.dequantize(), codes(every, ml_dtypes.float4_e2m1fn) * factors[:, None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_a_matmul_rounds_weights_in_groups_once(dtype, group):
    data, scale = random_bytes(8, 160), torch.randn(8, -(-320 // (group or 320))).half()
    exact = codes(data, ml_dtypes.int4) * scale.repeat_interleave(group or 320, 1)[:, :320]
    q, identity = fw.Quantized(data, scale, fw.Format(torch.int4, group)), torch.eye(320).to(dtype)
    seen = exact.to(dtype if group else torch.float32).float()
    run = on_program if dtype == torch.float16 else on_reference
    assert run(lambda x, q: x @ q.T, identity, q).equal(seen.T)
    assert on_reference(lambda x, q: q @ x, identity, q).equal(seen)


@BOTH
@pytest.mark.parametrize("fmt", [fw.FP8_1x128, fw.INT8_ROW, fw.Format(torch.float8_e5m2, None)])
def test_groups_of_128_are_exact_beside_quantised_activations(run, fmt):
    x = fw.quantize(torch.randn(5, 256), fmt)
    data, scale, zero = random_bytes(8, 128), torch.randn(8, 2), random_bytes(8, 2) % 16
    q = fw.Quantized(data, scale, fw.Format(torch.uint4, 128), zero_point=zero)
    exact = (codes(data, ml_dtypes.uint4).view(8, 2, 128) - zero[..., None]) * scale[..., None]
    assert_close(run(lambda x, q: x @ q.T, x, q), x.dequantize().double() @ exact.flatten(1).T)


def test_gptqs_words_multiply_as_they_are_stored():
    (q, exact), x = asymmetric(16, 64, stored=torch.int32), bf16(5, 64)

    def linear(x, qweight, scales, zeros):
        return x @ fw.Quantized(qweight.T, scales.T, UINT4, zero_point=zeros.T).T

    stored = (part.T.contiguous() for part in (q.data, q.scale, q.zero_point))
    assert_close(on_program(linear, x, *stored), x.double() @ exact.bfloat16().double().T)


def test_uint4_quantises_as_int4_does_around_a_zero_point_of_8():
    x = torch.randn(4, 64)
    signed, unsigned = fw.quantize(x, INT4), fw.quantize(x, UINT4)
    assert (signed.zero_point, unsigned.zero_point) == (None, 8)
    assert codes(unsigned.data, ml_dtypes.uint4).equal(codes(signed.data, ml_dtypes.int4) + 8)
    assert unsigned.dequantize().equal(signed.dequantize())


def picking(key):
    return lambda q: q[key].dequantize()


@pytest.mark.parametrize("kind", ["bytes", "words", "by matrix", "by row", "by shared row"])
def test_indexing_follows_zero_points_and_global_scales(kind):
    divisors = {"by matrix": (3,), "by row": (3, 8), "by shared row": (1, 8, 1)}.get(kind)
    if divisors:
        divisor = 2.0 ** torch.randint(-9, 9, divisors)
        q, exact = nvfp4(3, 8, 96, global_scale=divisor)
        exact = exact / divisor.view(*divisors, 1, 1)[(S(None),) * 3 + (0,) * (len(divisors) - 1)]
    else:
        q, exact = asymmetric(3, 8, 96, stored=torch.int32 if kind == "words" else torch.uint8)
    rows, exact = torch.tensor([2, 0]), exact.float()
    for key in [1, (S(1, None), S(2, 7, 2)), (S(None), 3), (2, 5), (..., S(32, 72))]:
        assert q[key].dequantize().equal(exact[key])
        assert on_reference(picking(key), q).equal(exact[key])
    assert q[rows].dequantize().equal(exact[rows])
    assert on_program(lambda q, rows: q[rows].dequantize(), q, rows).equal(exact[rows])
    assert q.mT[1, 32:, 2:5].dequantize().equal(exact.mT[1, 32:, 2:5])


@BOTH
def test_a_global_scale_for_each_of_q_k_and_v(run):
    divisors, widths, x = torch.tensor([3.0, 5, 7]), [16, 8, 8], bf16(5, 32)
    q, exact = nvfp4(32, 32, global_scale=divisors, widths=widths)
    exact = exact / divisors.repeat_interleave(torch.tensor(widths))[:, None]

    def wrapping(x, data, scale, divisors):
        return x @ fw.Quantized(data, scale, fw.NVFP4, global_scale=divisors, widths=widths).T

    assert_close(run(wrapping, x, q.data, q.scale, divisors), x.double() @ exact.T)
    assert_close(run(lambda x, q: x @ q.T, x, q), x.double() @ exact.T)
    assert_close(run(lambda x, q: x @ q.T, x[0], q), x[0].double() @ exact.T)
    assert_close(run(lambda x, q: q @ x, x[0], q), exact @ x[0].double())
    with pytest.raises(fw.FusewrightError, match="varies along K"):
        run(lambda x, q: x @ q, x, q)


def test_a_global_scale_for_each_expert_however_many():
    op, batched = fw.fuse(fw.grouped_matmul), fw.fuse(lambda x, q: x @ q.mT)
    for experts in (1, 3, 2):
        divisors, x = torch.rand(experts) + 1, bf16(2 * experts, 32)
        q, exact = nvfp4(experts, 8, 32, global_scale=divisors)
        exact = x.double().view(experts, 2, 32) @ (exact / divisors[:, None, None]).mT
        offsets = torch.arange(experts + 1, dtype=torch.int32) * 2
        assert_close(op(x, q.mT, offsets), exact.flatten(0, 1))
        assert_close(batched(x.view(experts, 2, 32), q), exact)
    assert len(op.lower(x, q.mT, offsets).kernels) == 2


@pytest.mark.parametrize("shape", [(2,), (2, 8), (1, 8)])
def test_global_scales_of_experts_do_not_fix_the_rows(shape):
    divisors, op = torch.rand(shape) + 1, fw.fuse(fw.grouped_matmul)
    q, exact = nvfp4(2, 8, 32, global_scale=divisors)
    for rows in (1, 5):
        x, offsets = bf16(rows, 32), torch.tensor([0, 0, rows], dtype=torch.int32)
        assert_close(op(x, q.mT, offsets), x.double() @ exact[1].T / divisors[-1])
    assert len(op._traces) == 1


def test_quantising_each_expert_under_its_own_global_scale():
    w = torch.randn(3, 4, 32) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    divisors = 448 * 6 / w.abs().amax((1, 2))
    together = fw.quantize(w, fw.NVFP4, global_scale=divisors).dequantize()
    for got, expert, divisor in zip(together, w, divisors, strict=True):
        assert got.equal(fw.quantize(expert, fw.NVFP4, global_scale=divisor).dequantize())


def test_copying_and_scattering():
    (into, _), (source, exact) = asymmetric(4, 64), asymmetric(4, 64)
    assert into.copy_(source).dequantize().equal(exact.float())
    x, cache = torch.randn(2, 64), fw.quantize(torch.zeros(4, 64), UINT4)
    on_program(fw.scatter_rows, cache, torch.tensor([3, 1]), x)
    assert cache.dequantize()[[3, 1]].equal(fw.quantize(x, UINT4).dequantize())
    on_program(fw.scatter_rows, cache, torch.arange(4), source)
    assert cache.dequantize().equal(fw.quantize(exact.float(), UINT4).dequantize())
    with pytest.raises(fw.FusewrightError, match="Only a like tensor"):
        into.copy_(cache)
    with pytest.raises(fw.FusewrightError, match=r"scatter into `\.data`"):
        on_reference(fw.scatter_rows, into, torch.tensor([3, 1]), x)


def test_zero_points_survive_a_manifest():
    q, exact = asymmetric(4, 64)
    op = Simulated(fw.fuse(lambda q: (q[1:], fw.quantize(q.dequantize(), UINT4))).lower(q))
    op.plan = manifest.read_plan(json.loads(json.dumps(manifest.write_plan(op.plan))))
    part, again = op(q)
    assert part.dequantize().equal(exact[1:].float())
    assert (again.format, again.zero_point) == (UINT4, 8)


DATA, SCALE = random_bytes(4, 32), torch.ones(4, 2)
E4M3_SCALE = torch.ones(4, 4).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fw.Quantized(DATA.long(), SCALE, INT4), "`data` is torch.int64"),
        (lambda: fw.Quantized(DATA.int(), SCALE, INT4), r"\(4, 256\) elements"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, zero_point=8), "from -8 to 7"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, zero_point=SCALE), "`zero_point` is torch.float"),
        (lambda: fw.Quantized(DATA, SCALE, UINT4, zero_point=DATA), "shape of the scales"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, zero_point=SCALE.byte()), "is torch.uint8"),
        (lambda: fw.Quantized(DATA, E4M3_SCALE, fw.NVFP4, zero_point=0), "have no zero point"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, global_scale=SCALE), "each matrix or row"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, global_scale=SCALE[0]), "`widths=`"),
        (lambda: fw.Quantized(DATA, SCALE, INT4, widths=[2, 2]), "a scale for each part"),
        (lambda: fw.quantize(SCALE, fw.FP8_128x128, global_scale=SCALE[:, 0]), "no block may span"),
        (lambda: fw.quantize(torch.ones(4, 7), INT4), "even width"),
        (lambda: asymmetric(4, 64, stored=torch.int32)[0][:, :4], "multiples of 8"),
    ],
)
def test_a_mistake(mistake, message):
    with pytest.raises(fw.FusewrightError, match=message):
        mistake()
