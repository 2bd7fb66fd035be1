"""FlashInfer's signatures: on the GPU where there is one, and otherwise compiled for it."""

import pytest
import torch
from support import bf16

import fusewright as fw
from fusewright.compat import flashinfer
from fusewright.compat.flashinfer import (
    add_rmsnorm_fp4quant,
    gemm_fp8_nt_groupwise,
    rmsnorm_fp4quant,
)
from fusewright.conformance.case import assert_close
from fusewright.conformance.quantization import FP4, Quantization


@pytest.fixture(autouse=True)
def one_kernel(run, monkeypatch):
    for name in ("_norm_into", "_multiply_into"):
        monkeypatch.setattr(flashinfer, name, through(run, getattr(flashinfer, name).__wrapped__))


def through(run, fn):
    def through_run(*args, **scales):
        def positional(*values):
            fn(*values[: len(args)], **dict(zip(scales, values[len(args) :], strict=True)))

        assert len(fw.fuse(positional).lower(*args, *scales.values()).kernels) == 1
        run(positional, *args, *scales.values())

    return through_run


def normed(x, weight):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps=1e-6)


def test_nvfp4_with_a_global_scale():
    x, weight, scale = bf16(5, 256), bf16(256), torch.tensor([100.0])
    data, scales = rmsnorm_fp4quant(x, weight, global_scale=scale)
    assert (data.dtype, data.shape) == (FP4, (5, 128))
    assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 16))
    Quantization(normed(x, weight), fw.NVFP4, "row", scale).check(data, scales, "it")


def test_mxfp4_of_a_batch_ignores_the_global_scale():
    x, weight = bf16(2, 70, 96).half(), bf16(96).half()
    data, scales = rmsnorm_fp4quant(
        x, weight, global_scale=torch.tensor([8.0]), block_size=32, is_sf_swizzled_layout=True
    )
    assert (data.shape, scales.dtype, scales.shape) == ((2, 70, 48), torch.uint8, (1024,))
    Quantization(normed(x, weight), fw.MXFP4, "swizzled").check(data, scales, "it")


def test_add_into_the_callers_tensors_in_both_layouts():
    x, residual, weight, y = bf16(3, 80), bf16(3, 80), bf16(80), bf16(3, 80)
    total = x + residual
    given = [torch.full(shape, 0x7F).byte() for shape in ((3, 40), (128, 8), (3, 5))]
    returned = add_rmsnorm_fp4quant(
        x,
        residual,
        weight,
        *given[:2],
        output_both_sf_layouts=True,
        block_scale_unswizzled=given[2],
        y_out=y,
    )
    assert list(map(id, returned)) == list(map(id, given))
    assert torch.equal(residual, total)
    assert_close(y, normed(total, weight))
    for layout, scales in (("swizzled", given[1].view(-1)), ("row", given[2])):
        Quantization(normed(total, weight), fw.NVFP4, layout).check(given[0], scales, layout)


def test_bad_options():
    with pytest.raises(fw.FusewrightError, match="Give 16 or 32"):
        rmsnorm_fp4quant(bf16(2, 64), bf16(64), block_size=64)
    with pytest.raises(fw.FusewrightError, match="a multiple of 16"):
        rmsnorm_fp4quant(bf16(2, 40), bf16(40))
    with pytest.raises(fw.FusewrightError, match=r"`scale` has shape \(2, 2\)"):
        rmsnorm_fp4quant(bf16(2, 64), bf16(64), block_scale=torch.zeros(2, 2).byte())


def groupwise(rows, height):
    data = torch.randn(rows, 384).round().to(torch.float8_e4m3fn)
    scale = torch.rand(-(-rows // height), 3) + 0.5
    spread = scale.double().repeat_interleave(height, 0)[:rows].repeat_interleave(128, 1)
    return data, scale, data.double() * spread


@pytest.mark.parametrize(("mode", "height"), [("K", 1), ("MN", 1), (None, 128)])
def test_groupwise_gemm(mode, height):
    (a, a_scale, left), (b, b_scale, right) = groupwise(130, height), groupwise(520, 128)
    scales = [s if mode == "K" else s.T.contiguous() for s in (a_scale, b_scale)]
    y = gemm_fp8_nt_groupwise(a, b, *scales, mode, scale_granularity_mnk=(height, 128, 128))
    assert y.dtype == torch.bfloat16
    assert_close(y, left @ right.T)


def test_groupwise_gemm_into_the_callers_tensor():
    (a, a_scale, left), (b, b_scale, right) = groupwise(3, 1), groupwise(384, 128)
    out = torch.empty(3, 385, dtype=torch.float16)[:, 1:]
    assert gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, "K", out=out) is out
    assert_close(out, left @ right.T)
    with pytest.raises(fw.FusewrightError, match="could lie either way"):
        gemm_fp8_nt_groupwise(a, b, a_scale, b_scale)
    with pytest.raises(fw.FusewrightError, match=r"`scale` has shape \(2, 3\)"):
        gemm_fp8_nt_groupwise(a, b, a_scale[:2], b_scale, "K")
