"""`quantize` and `Quantized` as users meet them. The conformance cases check the bits."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from support import bf16

import fusewright as fw
from fusewright.conformance.cases.formats import FORMATS
from fusewright.conformance.quantization import FP4, Quantization, nearest, values_of
from fusewright.driver.simulated import Simulated
from fusewright.runtime import manifest


@pytest.mark.parametrize(
    ("dtype", "theirs"),
    [
        (FP4, ml_dtypes.float4_e2m1fn),
        (torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
        (torch.float8_e5m2, ml_dtypes.float8_e5m2),
    ],
)
def test_the_oracle_rounds_as_ml_dtypes_does(dtype, theirs):
    bits = torch.arange(-(2**15), 2**15).short()
    x = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float()])
    x, limit = x[~x.isnan()], float(ml_dtypes.finfo(theirs).max)
    expected = x.clamp(-limit, limit).numpy().astype(theirs).astype(np.float64)
    assert nearest(x, dtype).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("part", ["data", "scale"])
def test_the_oracle_sees_one_wrong_bit(part):
    x = torch.randn(4, 64)
    q = fw.quantize(x, fw.MXFP4)
    oracle = Quantization(x.double(), fw.MXFP4, exact=True)
    oracle.check(q.data, q.scale, "it")
    getattr(q, part).view(torch.uint8)[2, 1] ^= 1
    with pytest.raises(AssertionError, match="1 wrong"):
        oracle.check(q.data, q.scale, "it")


@pytest.mark.parametrize("layout", ["row", "column", "swizzled"])
@pytest.mark.parametrize("name", FORMATS)
def test_plain_tensors_there_and_back(name, layout):
    x, fmt = torch.randn(2, 131, 200), FORMATS[name]
    q = fw.quantize(x, fmt, layout=layout)
    Quantization(x.double(), fmt, layout, exact=True).check(q.data, q.scale, name)
    back = q.dequantize()
    assert torch.equal(back, fw.quantize(x, fmt).dequantize())
    assert (back - x).norm() < (0.15 if fmt.element == FP4 else 0.06) * x.norm()
    assert torch.equal(q.mT.dequantize(), back.mT)


def test_the_even_element_takes_the_low_nibble():
    x = torch.tensor([0.5, -6.0] + [0.0] * 14)
    assert fw.quantize(x, fw.NVFP4).data.view(torch.uint8)[0] == 0xF1


def test_a_checkpoint_is_wrapped_without_a_copy():
    data, scale = torch.randint(256, (8, 16), dtype=torch.uint8), torch.full((8, 1), 128).byte()
    q = fw.Quantized(data, scale, fw.MXFP4)
    assert q.data is data and q.scale is scale
    assert torch.equal(q.dequantize().double(), 2 * values_of(data, FP4))
    assert q.T.data.data_ptr() == data.data_ptr()


def test_a_destination_takes_any_row_count_from_one_trace():
    fused = fw.fuse(lambda x, into: into.copy_(fw.quantize(x, fw.MXFP8, layout="swizzled")))
    for rows in (1, 128, 300):
        x = bf16(rows, 96)
        into = fw.quantize(torch.ones(rows, 96), fw.MXFP8, layout="swizzled")
        assert fused(x, into).data is into.data
        Quantization(x.double(), fw.MXFP8, "swizzled").check(into.data, into.scale, "it")
    assert len(fused._traces) == 1


def test_copying_an_unlike_tensor():
    x = torch.ones(2, 32)
    with pytest.raises(fw.FusewrightError, match=r"dst\.copy_\(fw\.quantize"):
        fw.quantize(x, fw.MXFP8).copy_(fw.quantize(x, fw.FP8_ROW))


def test_quantised_arguments_and_results_survive_a_manifest():
    own = fw.Format(torch.float8_e5m2, 64, amax_floor=1e-4)

    def fn(q, fmt):
        return fw.quantize(q.dequantize(), fmt, layout="column")

    def example(rows):
        return fw.quantize(bf16(rows, 128), fw.NVFP4, layout="swizzled", global_scale=8.0), own

    op = Simulated(fw.fuse(fn).lower(*example(3)))
    op.plan = manifest.read_plan(json.loads(json.dumps(manifest.write_plan(op.plan))))
    source, _ = example(130)
    q = op(source, own)
    assert (q.format, q.layout) == (own, "column")
    Quantization(source.dequantize().double(), own, "column").check(q.data, q.scale, "it")


def test_blackwell_converts_to_fp4_in_hardware():
    def built(target):
        lowered = fw.fuse(lambda x: fw.quantize(x, fw.NVFP4)).lower(bf16(4, 64), target=target)
        assert lowered.compile()._libraries
        return lowered.kernels[0].source

    assert "pack_e2m1_in_hardware" in built("sm100")
    assert "pack_e2m1_in_hardware" not in built("sm90")


SCALES = [
    *((torch.float32, rule) for rule in ("exact", "ceil", "floor")),
    *((torch.float8_e8m0fnu, rule) for rule in ("ceil", "floor")),
    (torch.float8_e4m3fn, "exact"),
]
ELEMENTS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, FP4, torch.int4]
GLOBAL_SCALES = [None, 1e-33, 0.3, 2688.0, 1e37, math.inf]
LARGEST = torch.finfo(torch.float32).max


def blocks_of_every_size():
    """Rows of one block, whose largest magnitudes run from 0 to the largest float."""
    powers = 2.0 ** torch.arange(-150, 128, dtype=torch.float64)
    sizes = powers[:, None] * torch.tensor([1, 1.3, 1.6, 1.9, 2 - 2**-23], dtype=torch.float64)
    return (sizes.view(-1, 1) * torch.tensor([1, -1, 0.3, 0])).float()


@pytest.mark.parametrize(("scale_dtype", "rule"), SCALES)
@pytest.mark.parametrize("element", ELEMENTS)
def test_finite_input_gives_finite_results_and_infinity_shows(element, scale_dtype, rule):
    x = blocks_of_every_size()
    assert (x[0, 0], x[-1, 0]) == (0, LARGEST)
    spoilt = torch.tensor([[1, math.inf, 0, 0], [-math.inf, 1, 0, 0]])
    for floor, global_scale in [(1e39, None), *((0, g) for g in GLOBAL_SCALES)]:
        fmt = fw.Format(element, 4, scale_dtype, rule, floor)
        q = fw.quantize(torch.cat([x, spoilt]), fmt, global_scale=global_scale)
        back = q.dequantize()
        parts = values_of(q.data, element), values_of(q.scale, scale_dtype), back
        assert all(part[:-2].isfinite().all() for part in parts)
        assert ((back[:-2].double() - x).abs() <= x[:, :1]).all()
        assert not back[-2:].isfinite().any()


def test_a_tiny_block_with_an_fp32_scale_keeps_its_values():
    x = torch.tensor([1.0, -0.5, 0.25, 0]) * 2.0**-125
    assert fw.quantize(x, fw.Format(torch.float8_e4m3fn, 4, amax_floor=0)).dequantize().equal(x)


def test_the_usual_global_scale_of_zeros_gives_zeros():
    x = torch.zeros(4, 32)
    q = fw.quantize(x, fw.NVFP4, global_scale=448 * 6 / x.abs().max())
    assert q.dequantize().equal(x)
    assert fw.fuse(lambda q: q @ q.T)(q).equal(torch.zeros(4, 4))


@pytest.mark.parametrize("scale", [0.0, 1e-40])
def test_a_static_scale_without_a_reciprocal_gives_zeros(scale):
    x = torch.tensor([0.0, 1.0])
    assert fw.quantize(x, fw.FP8_TENSOR, scale=scale).data.tolist() == [0, 0]
