"""The functions of the DSL. Below the first few, each is written as a user could write it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.frontend import build, misuse
from fusewright.frontend.custom_gradients import is_training
from fusewright.frontend.dims import Dim, size_of
from fusewright.frontend.misuse import checks_arguments
from fusewright.frontend.offsets import boundaries
from fusewright.frontend.positional import also_takes_dim, also_takes_shape
from fusewright.frontend.probabilities import scaled_exponentials
from fusewright.frontend.tensor import (
    Number,
    Operand,
    Tensor,
    apply,
    bounded,
    derived,
    power,
    rounded,
    unwrap,
)
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.errors import FusewrightError


def _traced(x: Operand) -> Tensor:
    solver, (node,) = unwrap(x)
    return derived(solver, node, [x])


def _widened(x: Tensor) -> Tensor:
    """`x` in fp32. Unlike `.float()`, this keeps the type that PyTorch would give the result."""
    solver, (node,) = unwrap(x)
    return derived(solver, build.cast(node, F32), [x])


@checks_arguments
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is nonzero, else `b`."""
    solver, nodes = unwrap(condition, a, b)
    if nodes[0].dtype.kind == "float" and not isinstance(condition, Number | int | float):
        misuse.warn(
            "This mask is a float tensor, so it keeps the elements where it is not 0. If it holds "
            "0 and -inf, add it to the values instead. Otherwise write `mask != 0`."
        )
    return derived(solver, build.select(solver, *nodes), [a, b])


@checks_arguments
def arange(n: int | Dim) -> Tensor:
    """0, 1, ..., n - 1 as int64. `n` may be an entry of a `.shape`."""
    if isinstance(n, Tensor) or not isinstance(n, int | Dim) or n < 0:
        raise FusewrightError(f"`fw.arange` got {n!r}. Give it a size: an integer, 0 or more.")
    return Tensor(unwrap(n)[0], build.node("iota", (), I64, [size_of(n)]))


@checks_arguments
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    if not isinstance(tensors, Sequence) or not tensors:
        raise FusewrightError("There is nothing to join. Pass a list of one or more tensors.")
    solver, nodes = unwrap(*tensors)
    solver.count(len(nodes))
    joined = build.concat(solver, nodes, build.axis_of(dim, len(nodes[0].shape)))
    return derived(solver, joined, tensors, elementwise=False)


@checks_arguments
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [_traced(x).unsqueeze(dim) for x in tensors]
    return cat(parts, dim)


@checks_arguments
def group_of_row(
    offsets: Tensor, rows: Tensor | int | Dim, groups: int | Dim | None = None
) -> Tensor:
    """The group of each row, as in `grouped_matmul`. A row outside them all gets the nearest.

    `rows` is a count, such as `x.shape[0]`, or a tensor of row numbers. Offsets without the
    leading zero need `groups`, unless a `grouped_matmul` has already taken them.
    """
    if not isinstance(groups, int | Dim | None):
        raise FusewrightError(f"`groups` is {groups!r}. Give the number of groups.")
    rows = rows if isinstance(rows, Tensor) else arange(rows)
    solver, (table, numbers) = unwrap(offsets, rows)
    table = boundaries(solver, table, None if groups is None else size_of(groups))
    if numbers.op == "iota":
        return Tensor(solver, build.node("group_of_row", [table], I64, numbers.shape))
    inner = Tensor(solver, table)[1:-1]
    return (inner <= Tensor(solver, build.row_index(numbers, "`rows`"))[..., None]).sum(-1)


@checks_arguments
def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of the two, or NaN if either is."""
    return apply("max", a, b)


@checks_arguments
def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of the two, or NaN if either is."""
    return apply("min", a, b)


@checks_arguments
def exp(x: Operand) -> Tensor:
    return apply("exp", x)


@checks_arguments
def log(x: Operand) -> Tensor:
    return apply("log", x)


@checks_arguments
def sqrt(x: Operand) -> Tensor:
    return apply("sqrt", x)


@checks_arguments
def rsqrt(x: Operand) -> Tensor:
    return apply("rsqrt", x)


@checks_arguments
def tanh(x: Operand) -> Tensor:
    return apply("tanh", x)


@checks_arguments
def erf(x: Operand) -> Tensor:
    return apply("erf", x)


@checks_arguments
def sin(x: Operand) -> Tensor:
    return apply("sin", x)


@checks_arguments
def cos(x: Operand) -> Tensor:
    return apply("cos", x)


@checks_arguments
def log1p(x: Operand) -> Tensor:
    return apply("log1p", x)


@checks_arguments
def expm1(x: Operand) -> Tensor:
    return apply("expm1", x)


@checks_arguments
def floor(x: Operand) -> Tensor:
    return rounded("floor", x)


@checks_arguments
def ceil(x: Operand) -> Tensor:
    return rounded("ceil", x)


@checks_arguments
def round(x: Operand, *, decimals: int = 0) -> Tensor:
    """The nearest multiple of `10 ** -decimals`. A tie goes to the even one."""
    return rounded("roundeven", x, decimals)


@checks_arguments
def pow(x: Operand, exponent: Operand) -> Tensor:
    """`x ** exponent`, except that a constant base does not use the approximate `exp`."""
    return power(x, exponent)


@checks_arguments
def sigmoid(x: Tensor) -> Tensor:
    # `rcp` is within one unit in the last place, at a tenth of the instructions of `/`.
    y = apply("rcp", 1 + exp(-x))
    return y._with_gradients((x, lambda g: g * (y * (1 - y))))


@checks_arguments
def relu(x: Tensor) -> Tensor:
    return bounded("max", x, 0, wins_ties=False)


@checks_arguments
def silu(x: Tensor) -> Tensor:
    return sigmoid(x) * x


@checks_arguments
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh", as in PyTorch."""
    if approximate == "none":
        return (0.5 + 0.5 * erf(x * math.sqrt(0.5))) * x
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        scale = 2 * math.sqrt(2 / math.pi)
        return sigmoid(x * (scale + 0.044715 * scale * (x * x))) * x
    raise FusewrightError(f'`approximate` is {approximate!r}. Use "none" or "tanh".')


@checks_arguments
def softcap(x: Tensor, cap: Tensor | float) -> Tensor:
    """Squeeze `x` smoothly into (-cap, cap)."""
    return tanh(x * (1 / cap)) * cap


@also_takes_shape
@checks_arguments
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: Tensor | float | None = 1e-6) -> Tensor:
    """Scale each row to unit root mean square. As in PyTorch, `eps=None` is fp32's epsilon."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = rsqrt(x.square().mean(-1, keepdim=True) + eps) * x
    return y if weight is None else y * weight


@also_takes_shape
@checks_arguments
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: Tensor | float = 1e-5
) -> Tensor:
    """Give each row zero mean and unit variance."""
    y = rms_norm(x - x.mean(-1, keepdim=True), weight=weight, eps=eps)
    return y if bias is None else y + bias


@checks_arguments
def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    top = x.amax(dim, keepdim=True)
    shift = where(top.abs() == math.inf, 0.0, top)
    total, x = exp(x - shift).sum(dim, keepdim=True), _widened(x)
    result = (log(total) + shift)._with_gradients((x, lambda g: times_softmax(g, x, shift, total)))
    return result if keepdim else result.squeeze(dim)


def times_softmax(factor: Tensor, x: Tensor, shift: Tensor, total: Tensor) -> Tensor:
    """`total` is the sum of exp(x - shift). Where that is 0, so is the result."""
    solver, nodes = unwrap(x, shift, factor / where(total == 0, 1.0, total))
    return Tensor(solver, scaled_exponentials(solver, *nodes))


def as_softmax(p: Tensor, x: Tensor, dim: int, sink: Operand = 0, share: Operand = 0) -> Tensor:
    """`p`, with the gradient of a softmax of `x`. A `sink` has `share` of each row."""

    def mean(g: Tensor) -> Tensor:
        return (g * p).sum(dim, keepdim=True)

    return p._with_gradients((x, lambda g: p * (g - mean(g))), (sink, lambda g: -mean(g) * share))


def exponentials(x: Tensor, top: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The shift, exp(x - shift) and its sum, for the maximum `top`. An empty row has 0, 0 and 1."""
    empty = top == -math.inf
    shift = where(empty, 0.0, top)
    weights = exp(x - shift)
    return shift, weights, where(empty, 1.0, weights.sum(dim, keepdim=True))


@also_takes_dim
@checks_arguments
def softmax(
    x: Tensor,
    mask: Tensor | None = None,
    sink: Operand | None = None,
    return_stats: bool = False,
    *,
    dim: int = -1,
    dtype: torch.dtype | None = None,
) -> Any:
    """Along `dim`, among the elements where `mask` is nonzero. A row with none gives zeros.

    `sink` is one more logit, which takes its share and has no output. The statistics are each
    row's maximum and its sum of exp(x - maximum), both without the sink. As in PyTorch, `dtype`
    rounds the input and the result.
    """
    x = _widened(x if dtype is None else x.to(dtype))
    axis = build.axis_of(dim, x.ndim) - x.ndim if dim != -1 else -1
    x = x if mask is None else where(mask, x, -math.inf)
    top = x.amax(axis, keepdim=True)
    shift, weights, total = exponentials(x, top, axis)
    p = weights * (1 / (total if sink is None else total + exp(sink - shift)))
    share = 0 if sink is None or not is_training() else sigmoid(sink - shift - log(total))
    p = as_softmax(p, x, axis, 0 if sink is None else sink, share)
    p = p if dtype is None else p.to(dtype)
    return (p, top.squeeze(axis), total.squeeze(axis)) if return_stats else p


@checks_arguments
def alibi_slopes(heads: int | Dim) -> Tensor:
    """ALiBi's slope for each head. Those past a power of two take every other slope of the next."""
    if not isinstance(heads, int | Dim) or heads < 1:
        raise FusewrightError(f"`alibi_slopes` got {heads!r}. Give the number of heads.")
    count = int(heads)
    h, whole = arange(count), 1 << (count.bit_length() - 1)
    exponent = where(h < whole, (h + 1) * (-8 / whole), (2 * (h - whole) + 1) * (-4 / whole))
    return apply("exp2", exponent)


@checks_arguments
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs of the last axis: neighbours if `interleaved`, else its two halves."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return stack(turned, dim=-1).flatten(-2) if interleaved else cat(turned, dim=-1)
