"""Stand-ins for FlashInfer's functions. Options that only choose among its kernels are ignored."""

from __future__ import annotations

import math
from typing import Any

import torch

from fusewright.driver.fused import library_op
from fusewright.driver.quantized import Quantized, quantize
from fusewright.frontend.formats import FP4, MXFP4, NVFP4, Format
from fusewright.frontend.library import rms_norm
from fusewright.ir.decoding import TILE_COLS, TILE_ROWS
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import ceil_div

__all__ = [
    "add_rmsnorm_fp4quant",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "rmsnorm_fp4quant",
]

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


def _scale_shape(x: torch.Tensor, block_size: int, layout: str) -> tuple[int, ...]:
    blocks = (*x.shape[:-1], x.shape[-1] // block_size)
    if layout == "row":
        return blocks
    rows, cols = math.prod(blocks[:-1]), blocks[-1]
    return (ceil_div(rows, TILE_ROWS) * TILE_ROWS * ceil_div(cols, TILE_COLS) * TILE_COLS,)


def _with_rows_of(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`out` with the leading axes of `x`, since callers may pass it flattened to a matrix."""
    if x.ndim > out.ndim == 2 and len(out) == math.prod(x.shape[:-1]):
        return torch.unflatten(out, 0, x.shape[:-1])
    return out


def _scale_place(
    x: torch.Tensor, buffer: torch.Tensor, fmt: Format, block_size: int, layout: str
) -> torch.Tensor:
    """The view of `buffer` that takes the scales. Engines pass int32 words, and spare room."""
    words = buffer.dtype == torch.int32 and buffer.stride()[-1:] == (1,)
    if words or (buffer.itemsize == 1 and buffer.dtype not in (fmt.scale_dtype, torch.uint8)):
        buffer = buffer.view(torch.uint8)
    if layout == "row":
        return _with_rows_of(x, buffer)
    (length,) = _scale_shape(x, block_size, layout)
    if buffer.shape == (length,) or not buffer.is_contiguous():
        return buffer
    return buffer.view(-1)[:length]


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
    dtype = torch.uint8 if fmt.scale_dtype == torch.float8_e8m0fnu else fmt.scale_dtype
    scales, places = [], {}
    for layout, buffer in given.items():
        if buffer is None:
            buffer = input.new_empty(_scale_shape(input, block_size, layout), dtype=dtype)
            places[layout] = buffer
        else:
            places[layout] = _scale_place(input, buffer, fmt, block_size, layout)
        scales.append(buffer)
    if y_fp4 is None:
        y_fp4 = input.new_empty((*input.shape[:-1], input.shape[-1] // 2), dtype=FP4)
    residual, y_out, data = (
        None if out is None else _with_rows_of(input, out) for out in (residual, y_out, y_fp4)
    )
    global_scale = global_scale if fmt.rule == "exact" else None
    _norm_into(input, residual, weight, float(eps), global_scale, fmt, y_out, data, **places)
    return y_fp4, *scales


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
    fmt = Format(data.dtype, block)
    counts = tuple(map(ceil_div, data.shape[-2:], block))
    if mode is None and counts[0] == counts[1] > 1:
        raise FusewrightError(
            f"`{name}_scale` is square, and could lie either way. "
            'Give `scale_major_mode="K"` or "MN".'
        )
    transposed = mode == "MN" or (mode is None and scale.shape[-2:] != counts)
    return Quantized(data, scale.mT if transposed else scale, fmt)


def _trtllm_modes(
    a_scale: torch.Tensor, b_scale: torch.Tensor, mode: str | None
) -> tuple[str | None, str | None]:
    """The modes of A's and B's scales for TensorRT-LLM's kernel, which ignores `mode`.

    It reads A's scales as M-major and B's as K-major. Callers pass either that memory or its
    transposed view, so the shapes decide unless they are square.
    """
    a_mode = "MN" if mode == "MN" and a_scale.stride(-1) == 1 else "K"
    b_mode = "MN" if b_scale.stride(-2) == 1 else "K"
    return (
        a_mode if a_scale.shape[-2] == a_scale.shape[-1] else None,
        b_mode if b_scale.shape[-2] == b_scale.shape[-1] else None,
    )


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
    `backend` only says how the scales lie: "trtllm" has layouts of its own, and "cutile" has "K".
    """
    if scale_major_mode not in ("K", "MN", None) or len(scale_granularity_mnk) != 3:
        raise FusewrightError(
            f"There are no scales with scale_major_mode={scale_major_mode!r} and a granularity of "
            f'{scale_granularity_mnk!r}. Give "K" or "MN", and three sizes such as (1, 128, 128).'
        )
    for name, data, scale in (("a", a, a_scale), ("b", b, b_scale)):
        if data.ndim < 2 or scale.ndim != data.ndim:
            raise FusewrightError(
                f"`{name}` has {data.ndim} axes and `{name}_scale` has {scale.ndim}. Give two "
                "matrices, or two batches of them."
            )
    m, n, k = scale_granularity_mnk
    modes = scale_major_mode, scale_major_mode
    if backend == "trtllm":
        modes = _trtllm_modes(a_scale, b_scale, scale_major_mode)
    elif backend == "cutile" and scale_major_mode is None:
        modes = "K", "K"
    left = _groupwise("a", a, a_scale, (m, k), modes[0])
    right = _groupwise("b", b, b_scale, (n, k), modes[1])
    if out is None:
        out = a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=out_dtype or torch.bfloat16)
    _multiply_into(left, right, out)
    return out


def gemm_fp8_nt_blockscaled(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    scale_major_mode: str | None = "MN",
    mma_sm: int = 1,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`gemm_fp8_nt_groupwise` where both operands have a scale for each 128 by 128."""
    options = scale_major_mode, mma_sm, (128, 128, 128), out, out_dtype
    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, *options)
