"""The operators that work along axes: matmuls, statistics, movement and factories."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.frontend import build
from fusewright.frontend import library as fw
from fusewright.frontend.aten.pointwise import scaled
from fusewright.frontend.custom_gradients import refused
from fusewright.frontend.dims import sizes_of
from fusewright.frontend.proxy import Dims, unwrap
from fusewright.frontend.tensor import Operand, Tensor, apply
from fusewright.ir.errors import FusewrightError
from fusewright.pytrees import map_leaves
from fusewright.torch_types import TO_TORCH


def as_in_pytorch(x: Tensor) -> Tensor:
    """`x`, rounded to the type that PyTorch holds it in."""
    return x.to(TO_TORCH[x.place.eager_dtype])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return as_in_pytorch(a) @ as_in_pytorch(b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(x, weight.T)
    return product if bias is None else product + bias


def addmm(c: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """With a `beta` of 0, even a NaN in `c` is ignored."""
    product: Tensor = scaled(matmul(a, b), alpha)
    if isinstance(beta, Tensor):
        return product + fw.where(beta == 0, 0.0, c * beta)
    return product + scaled(c, beta) if beta else product


def are_row_scales(of_a: Sequence[Any], of_b: Sequence[Any]) -> bool:
    """Whether `_scaled_mm`'s scales of these shapes are the same all along K."""
    return all(size == 1 for size in (*of_a[-1:], *of_b[:1]))


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Sums move to fp32 even with `use_fast_accum`, which only allows less."""
    per_row = are_row_scales(scale_a.shape, scale_b.shape)
    if not per_row or scale_a.dtype != torch.float32 or scale_result is not None:
        raise FusewrightError(
            "`_scaled_mm` takes float32 scales for whole operands or for rows and columns, and no "
            "`scale_result`. For scales in blocks, multiply two `fw.Quantized`."
        )
    product = (a @ b) * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def along_axes(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with PyTorch's `dtype=`, and with the axis that PyTorch allows a scalar."""

    def call(x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        x = x if dtype is None else x.to(dtype)
        if x.ndim:
            return method(x, *args, **kwargs)
        return map_leaves(method(x[None], *args, **kwargs), lambda result: result.reshape(()))

    return call


def var_mean(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    count = math.prod(x.shape[axis] for axis in x._axes(dim))
    freedom = fw.maximum(apply("sub", count, 1 if correction is None else correction), 0)
    squares = (x - mean).square().sum(dim, keepdim)
    return squares / freedom, mean.reshape(squares.shape)


def softmax(x: Tensor, dim: int) -> Tensor:
    """Unlike `fw.softmax`, this gives NaN for a row of -inf."""
    weights = fw.exp(x - x.amax(dim, keepdim=True))
    return fw.as_softmax(weights * (1 / weights.sum(dim, keepdim=True)), x, dim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    top, x = x.amax(dim, keepdim=True), x.clone()
    total = fw.exp(x - top).sum(dim, keepdim=True)
    return (x - top - fw.log(total))._with_gradients(
        (x, lambda g: g - fw.times_softmax(g.sum(dim, keepdim=True), x, top, total))
    )


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    return fw.rms_norm(input, normalized_shape, weight, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return fw.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y: Tensor = fw.layer_norm(rows, eps=eps).reshape(x.shape)
    channels = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.reshape(channels)
    return y if bias is None else y + bias.reshape(channels)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise FusewrightError("A shape cannot depend on data. Give `num_classes`.")
    return (tensor[..., None] == fw.arange(num_classes)).to(torch.int64)


def searchsorted(
    sequence: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """It counts the elements before each value, so it needs no `sorter`. NaN goes after all."""
    if isinstance(values, Tensor) and values.ndim:
        sequence, values = sequence.unsqueeze(-2), values.unsqueeze(-1)
    after = sequence > values if right or side == "right" else sequence >= values
    return (~after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _along(x: Tensor, dim: int, key: Any) -> Tensor:
    return x[(*[slice(None)] * build.axis_of(dim, x.ndim), key)]


def select(x: Tensor, dim: int, index: int) -> Tensor:
    return _along(x, dim, index)


def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    # PyTorch writes "to the end" as the largest int64.
    return _along(x, dim, slice(start, None if type(end) is int and end >= 2**62 else end, step))


def scattered(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operator that gives a copy of `x`, with `source` in the place of that view."""

    def call(x: Tensor, source: Tensor, *args: Any) -> Tensor:
        result = x.clone()
        view(result, *args).copy_(source)
        return result

    return call


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """PyTorch skips empty vectors, whatever the shape of the others."""
    rank = max(x.ndim for x in tensors)
    return fw.cat([x for x in tensors if x.ndim == rank], dim)


def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    y = x
    for dim in dims if x.ndim else ():
        if length := x.shape[dim]:
            y = y.index_select(dim, length - 1 - fw.arange(length))
    return y._with_gradients((x, lambda g: flip(g, dims)))


def embedding(
    table: Tensor,
    rows: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    found = table[rows]
    if scale_grad_by_freq or sparse:
        reason = "an embedding's `sparse` and `scale_grad_by_freq` are not supported"
        return found._marked(refused(found.node, reason, found.node))
    if padding_idx < 0:
        return found
    return found._with_gradient_of(lambda: fw.where((rows == padding_idx)[..., None], 0.0, found))


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        if length and shift:
            cut = -shift if -length <= shift <= length else -shift % length
            x = fw.cat([sliced(x, dim, cut), sliced(x, dim, 0, cut)], dim)
    return x


def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [*[1] * (len(repeats) - x.ndim), *x.shape], strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.expand([*itertools.chain(*pairs)]).reshape([n * size for n, size in pairs])


def pad(x: Tensor, widths: Sequence[int], value: Operand = 0) -> Tensor:
    """A negative width cuts."""
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.ndim - 1 - number
        left, right = (
            [full([*x.shape[:dim], n, *x.shape[dim + 1 :]], value).to(x.dtype)] if n > 0 else []
            for n in (before, after)
        )
        x = fw.cat([*left, x, *right], dim) if left or right else x
        x = sliced(x, dim, max(-before, 0), after if after < 0 else None)
    return x


def full(shape: Sequence[Any], value: Operand) -> Tensor:
    solver, (node,) = unwrap(value)
    repeated = build.stretch(solver, node, tuple(sizes_of([shape])))
    # A bare broadcast would count as an expanded view, to which `+=` does not write.
    return Tensor(solver, build.reshape(solver, repeated, repeated.shape))


def arange(*bounds: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(x, int) for x in bounds):
        count = -((start - end) // step)
    else:
        count = math.ceil((float(end) - float(start)) / float(step))
    values: Tensor = scaled(fw.arange(count), step)
    return values if type(start) is int and start == 0 else values + start


_MOST_LITERALS = 64


def literal(tensor: torch.Tensor) -> Tensor:
    """The elements of a small real tensor, as constants of the graph."""
    if tensor.numel() > _MOST_LITERALS:
        raise FusewrightError(
            f"A tensor of more than {_MOST_LITERALS} constants must be an argument. Pass it as one."
        )
    values = tensor.flatten().tolist()
    result = full([len(values)], values[0] if values else 0)
    for position, value in enumerate(values[1:], start=1):
        result = fw.where(fw.arange(len(values)) == position, value, result)
    return result.reshape(tensor.shape).to(tensor.dtype).clone()
