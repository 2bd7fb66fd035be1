"""FlashInfer's signatures, called as FlashInfer's callers call them: on the GPU if there is one."""

from unittest import mock

import pytest
import torch
from support import bf16

import fusewright as fw
from fusewright.compat import flashinfer
from fusewright.compat.flashinfer import (
    add_rmsnorm_fp4quant,
    gemm_fp8_nt_blockscaled,
    gemm_fp8_nt_groupwise,
    rmsnorm_fp4quant,
)
from fusewright.conformance.case import assert_close
from fusewright.conformance.quantization import FP4, Quantization
from fusewright.conformance.suite import gpu_target
from fusewright.driver.simulated import Simulated

DEVICE = "cuda" if gpu_target() else "cpu"


def data(*shape):
    return bf16(*shape, device=DEVICE)


def check_norm(x, weight, fmt, layout, elements, scales, global_scale=1.0):
    x, weight = x.cpu().double(), weight.cpu().double()
    normed = torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)
    stored = (t.view(torch.uint8).cpu() for t in (elements, scales))
    Quantization(normed, fmt, layout, global_scale).check(*stored, layout)


def test_nvfp4_with_a_global_scale():
    x, weight = data(5, 256), data(256)
    y, scales = rmsnorm_fp4quant(x, weight, global_scale=torch.tensor([100.0], device=DEVICE))
    assert (y.dtype, y.shape) == (FP4, (5, 128))
    assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 16))
    check_norm(x, weight, fw.NVFP4, "row", y, scales, 100.0)


def test_mxfp4_of_a_batch_ignores_the_global_scale():
    x, weight = data(2, 70, 96).half(), data(96).half()
    y, scales = rmsnorm_fp4quant(
        x, weight, global_scale=x.new_full([1], 8), block_size=32, is_sf_swizzled_layout=True
    )
    assert (y.shape, scales.dtype, scales.shape) == ((2, 70, 48), torch.uint8, (1024,))
    check_norm(x, weight, fw.MXFP4, "swizzled", y, scales)


def filled(*shape):
    return torch.full(shape, 0x7F, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize("rows", [(6,), (2, 3)])
def test_add_into_the_callers_matrices_in_both_layouts(rows):
    x, residual, weight, y = data(*rows, 80), data(*rows, 80), data(80), data(6, 80)
    total, given = x + residual, [filled(6, 40), filled(128, 8), filled(6, 5)]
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
    total = total.view(6, 80)
    assert_close(y, torch.nn.functional.rms_norm(total.double(), [80], weight.double(), 1e-6))
    check_norm(total, weight, fw.NVFP4, "swizzled", given[0], given[1].view(-1))
    check_norm(total, weight, fw.NVFP4, "row", given[0], given[2])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
@pytest.mark.parametrize("rows", [128, 384])
def test_a_swizzled_buffer_may_be_longer_or_of_words(rows, dtype):
    x, weight, buffer = data(5, 256), data(256), filled(rows, 16)
    given = buffer.view(dtype)
    y, scales = rmsnorm_fp4quant(x, weight, block_scale=given, is_sf_swizzled_layout=True)
    assert scales is given
    check_norm(x, weight, fw.NVFP4, "swizzled", y, buffer[:128].view(-1))
    assert buffer[128:].equal(filled(rows - 128, 16))


def test_bad_options():
    x, weight = data(2, 64), data(64)
    with pytest.raises(fw.FusewrightError, match="Give 16 or 32"):
        rmsnorm_fp4quant(x, weight, block_size=64)
    with pytest.raises(fw.FusewrightError, match="a multiple of 16"):
        rmsnorm_fp4quant(x[:, :40], weight[:40])
    with pytest.raises(fw.FusewrightError, match=r"`scale` has shape \(2, 2\)"):
        rmsnorm_fp4quant(x, weight, block_scale=filled(2, 2))
    with pytest.raises(fw.FusewrightError, match=r"`scale` has shape \(511,\)"):
        rmsnorm_fp4quant(x, weight, block_scale=filled(511), is_sf_swizzled_layout=True)


def groupwise(rows, height):
    """Elements with K = 384, scales that vary, as (rows / height, K / 128), and their product."""
    elements = torch.randn(rows, 384, device=DEVICE).round().to(torch.float8_e4m3fn)
    scale = torch.rand(-(-rows // height), 3, device=DEVICE) + 0.5
    spread = scale.double().repeat_interleave(height, 0)[:rows].repeat_interleave(128, 1)
    return elements, scale, elements.double() * spread


LAID = {
    "rows": lambda scale: scale,
    "rows.T": lambda scale: scale.T,
    "columns": lambda scale: scale.T.contiguous().T,
    "columns.T": lambda scale: scale.T.contiguous(),
}
"""What is contiguous in memory, and whether the caller passes the transpose."""


@pytest.mark.parametrize(("m", "n"), [(130, 520), (3, 384)], ids=["oblong", "square"])
@pytest.mark.parametrize(
    ("backend", "mode", "of_a", "of_b"),
    [
        ("cutlass", "K", "rows", "rows"),
        ("cutlass", "MN", "columns.T", "columns.T"),
        ("cutile", "K", "rows", "rows"),
        ("cutile", None, "rows", "rows"),
        ("trtllm", "MN", "columns.T", "rows"),  # FlashInfer's tests
        ("trtllm", None, "columns", "rows.T"),  # its docstring
        ("trtllm", None, "rows", "rows"),  # its trace templates
        ("trtllm", None, "columns", "rows"),  # SGLang
        ("trtllm", "K", "columns", "rows"),
        ("trtllm", "MN", "columns", "rows"),
    ],
)
def test_groupwise_gemm_for_every_backend(backend, mode, of_a, of_b, m, n):
    (a, a_scale, left), (b, b_scale, right) = groupwise(m, 1), groupwise(n, 128)
    y = gemm_fp8_nt_groupwise(a, b, LAID[of_a](a_scale), LAID[of_b](b_scale), mode, backend=backend)
    assert y.dtype == torch.bfloat16
    assert_close(y, left @ right.T)


@pytest.mark.parametrize("mode", [{}, {"scale_major_mode": "K"}, {"scale_major_mode": None}])
def test_blockscaled_gemm(mode):
    (a, a_scale, left), (b, b_scale, right) = groupwise(130, 128), groupwise(520, 128)
    scales = (s if mode else s.T.contiguous() for s in (a_scale, b_scale))
    assert_close(gemm_fp8_nt_blockscaled(a, b, *scales, **mode), left @ right.T)


def test_groupwise_gemm_into_the_callers_tensor():
    (a, a_scale, left), (b, b_scale, right) = groupwise(3, 1), groupwise(384, 128)
    out = a.new_empty((3, 385), dtype=torch.float16)[:, 1:]
    assert gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, "K", out=out) is out
    assert_close(out, left @ right.T)
    with pytest.raises(fw.FusewrightError, match="could lie either way"):
        gemm_fp8_nt_groupwise(a, b, a_scale, b_scale)
    with pytest.raises(fw.FusewrightError, match=r"`scale` has shape \(2, 3\)"):
        gemm_fp8_nt_groupwise(a, b, a_scale[:2], b_scale, "K")


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the kernels themselves")
@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        ("_norm_into", test_nvfp4_with_a_global_scale),
        ("_norm_into", test_mxfp4_of_a_batch_ignores_the_global_scale),
        ("_norm_into", lambda: test_add_into_the_callers_matrices_in_both_layouts((2, 3))),
        ("_multiply_into", test_groupwise_gemm_into_the_callers_tensor),
    ],
)
def test_each_is_one_kernel_whose_program_is_right_too(name, scenario):
    op = getattr(flashinfer, name)

    def as_a_program(*args, **kwargs):
        lowered = op.lower(*args, **kwargs)
        assert len(lowered.kernels) == 1
        Simulated(lowered)(*args, **kwargs)

    with mock.patch.object(flashinfer, name, side_effect=as_a_program) as replaced:
        scenario()
    assert replaced.called


def test_under_torch_compile():
    x, weight = data(2, 70, 96), data(96)
    compiled = torch.compile(rmsnorm_fp4quant, backend="aot_eager", fullgraph=True)
    check_norm(x, weight, fw.NVFP4, "swizzled", *compiled(x, weight, is_sf_swizzled_layout=True))


def test_a_granularity_of_zero_is_an_error():
    a, scale = torch.ones(4, 128).to(torch.float8_e4m3fn), torch.ones(4, 1)
    with pytest.raises(fw.FusewrightError, match="is not a block"):
        flashinfer.gemm_fp8_nt_groupwise(a, a, scale, scale, "K", scale_granularity_mnk=(1, 0, 128))
