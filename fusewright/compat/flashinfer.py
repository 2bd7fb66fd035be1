"""Stand-ins for FlashInfer's functions. Options that only choose among its kernels are ignored."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.driver.fused import library_op
from fusewright.driver.quantized import Quantized, quantize
from fusewright.frontend.formats import FP4, MXFP4, NVFP4, Format
from fusewright.frontend.layouts import swizzled_length
from fusewright.frontend.library import rms_norm
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import ceil_div, estimate

__all__ = ["add_rmsnorm_fp4quant", "gemm_fp8_nt_groupwise", "rmsnorm_fp4quant"]

_FORMATS = {
    (16, None): NVFP4,
    (16, "e4m3"): NVFP4,
    (32, None): MXFP4,
    (32, "ue8m0"): MXFP4,
    (16, "ue8m0"): Format(FP4, 16, torch.float8_e8m0fnu, "ceil", 0),
    (32, "e4m3"): Format(FP4, 32, torch.float8_e4m3fn, "exact", 0),
}


@library_op
def _norm_into(
    x: Any,
    residual: Any,
    weight: Any,
    eps: Any,
    global_scale: Any,
    fmt: Format,
    y_out: Any,
    data: Any,
    **scales: Any,
) -> None:
    y = rms_norm(x if residual is None else residual.copy_(x + residual), weight, eps)
    if y_out is not None:
        y_out.copy_(y)
    for layout, scale in scales.items():
        result = quantize(y, fmt, layout=layout, global_scale=global_scale)
        Quantized(data, scale, fmt, layout).copy_(result)


def _scales_for(x: torch.Tensor, block_size: int, fmt: Format, layout: str) -> torch.Tensor:
    shape = (*x.shape[:-1], x.shape[-1] // block_size)
    dtype = torch.uint8 if fmt.scale_dtype == torch.float8_e8m0fnu else fmt.scale_dtype
    return x.new_empty(shape if layout == "row" else estimate(swizzled_length(shape)), dtype=dtype)


def add_rmsnorm_fp4quant(
    input: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    y_fp4: torch.Tensor | None = None,
    block_scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: torch.Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """Add `input` to `residual` in place, normalise that, and return its FP4 elements and scales.

    With `output_both_sf_layouts` the scales are swizzled, and those by row come third. `y_out`
    receives the unquantised result. UE8M0 scales take no `global_scale`.
    """
    if (fmt := _FORMATS.get((block_size, scale_format))) is None:
        raise FusewrightError(
            f"There is no format with block_size={block_size!r} and scale_format={scale_format!r}. "
            'Give 16 or 32, and None, "e4m3" or "ue8m0".'
        )
    if input.ndim == 0 or input.shape[-1] % block_size:
        raise FusewrightError(
            f"`input` has shape {tuple(input.shape)}. Give rows of a multiple of {block_size}, or "
            "use `fw.quantize`, which allows a short last block."
        )
    given = {"swizzled" if is_sf_swizzled_layout else "row": block_scale}
    if output_both_sf_layouts:
        given = {"swizzled": block_scale, "row": block_scale_unswizzled}
    scales = {
        layout: _scales_for(input, block_size, fmt, layout) if tensor is None else tensor
        for layout, tensor in given.items()
    }
    if y_fp4 is None:
        y_fp4 = input.new_empty((*input.shape[:-1], input.shape[-1] // 2), dtype=FP4)
    places = dict(scales)
    if "swizzled" in places and places["swizzled"].is_contiguous():
        places["swizzled"] = places["swizzled"].view(-1)
    global_scale = global_scale if fmt.rule == "exact" else None
    _norm_into(input, residual, weight, float(eps), global_scale, fmt, y_out, y_fp4, **places)
    return y_fp4, *scales.values()


def rmsnorm_fp4quant(
    input: torch.Tensor,
    weight: torch.Tensor,
    y_fp4: torch.Tensor | None = None,
    block_scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[torch.Tensor, ...]:
    """Normalise each row, and return its FP4 elements and their scales."""
    options = eps, block_size, scale_format, is_sf_swizzled_layout
    return add_rmsnorm_fp4quant(input, None, weight, y_fp4, block_scale, global_scale, *options)


@library_op
def _multiply_into(a: Quantized, b: Quantized, out: Any) -> None:
    out.copy_(a @ b.mT)


def _groupwise(
    name: str, data: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], mode: str | None
) -> Quantized:
    if data.ndim < 2 or scale.ndim != data.ndim:
        raise FusewrightError(
            f"`{name}` has {data.ndim} axes and `{name}_scale` has {scale.ndim}. Give two "
            "matrices, or two batches of them."
        )
    counts = tuple(map(ceil_div, data.shape[-2:], block))
    if mode is None and counts[0] == counts[1] > 1:
        raise FusewrightError(
            f"`{name}_scale` is square, and could lie either way. "
            'Give `scale_major_mode="K"` or "MN".'
        )
    transposed = mode == "MN" or (mode is None and scale.shape[-2:] != counts)
    return Quantized(data, scale.mT if transposed else scale, Format(data.dtype, block))


def gemm_fp8_nt_groupwise(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "cutlass",
) -> torch.Tensor:
    """`a` (m, k) times the transpose of `b` (n, k), in `out` or else in bfloat16.

    In mode "K" the scales have K last, and in "MN" first. Without a mode their shapes decide.
    """
    if scale_major_mode not in ("K", "MN", None) or len(scale_granularity_mnk) != 3:
        raise FusewrightError(
            f"There are no scales with scale_major_mode={scale_major_mode!r} and a granularity of "
            f'{scale_granularity_mnk!r}. Give "K" or "MN", and three sizes such as (1, 128, 128).'
        )
    rows, cols, depth = scale_granularity_mnk
    trtllm = backend == "trtllm" and scale_major_mode is None
    modes = ("K", "MN") if trtllm else (scale_major_mode,) * 2
    left = _groupwise("a", a, a_scale, (rows, depth), modes[0])
    right = _groupwise("b", b, b_scale, (cols, depth), modes[1])
    if out is None:
        out = a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=out_dtype or torch.bfloat16)
    _multiply_into(left, right, out)
    return out
