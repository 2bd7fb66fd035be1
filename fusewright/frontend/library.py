"""The functions of the DSL. Below the first few, each is written as a user could write it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

from fusewright.frontend import build
from fusewright.frontend.dims import Dim, size_of
from fusewright.frontend.matmul import check_offsets
from fusewright.frontend.tensor import Operand, Tensor, apply, unwrap
from fusewright.ir.dtypes import I64
from fusewright.ir.errors import FusewrightError


def _traced(x: Operand) -> Tensor:
    solver, (node,) = unwrap(x)
    return Tensor(solver, node)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is nonzero, else `b`."""
    solver, nodes = unwrap(condition, a, b)
    return Tensor(solver, build.select(solver, *nodes))


def arange(n: int | Dim) -> Tensor:
    """0, 1, ..., n - 1 as int64. `n` may be an entry of a `.shape`."""
    if not isinstance(n, int | Dim) or n < 0:
        raise FusewrightError(f"`fw.arange` got {n!r}. Give it a size: an integer, 0 or more.")
    return Tensor(unwrap(n)[0], build.node("iota", (), I64, [size_of(n)]))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    if not isinstance(tensors, Sequence) or not tensors:
        raise FusewrightError("There is nothing to join. Pass a list of one or more tensors.")
    solver, nodes = unwrap(*tensors)
    return Tensor(solver, build.concat(solver, nodes, build.axis_of(dim, len(nodes[0].shape))))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [_traced(x).unsqueeze(dim) for x in tensors]
    return cat(parts, dim)


def scatter_rows(dst: Tensor, index: Tensor, value: Operand, mask: Operand | None = None) -> None:
    """dst[index] = value, for the indices that are in range and where `mask` is nonzero."""
    if not isinstance(dst, Tensor) or dst.contents is None or not dst.ndim:
        raise FusewrightError(
            "`scatter_rows` writes rows of an argument. Pass one, or a view of one."
        )
    solver, (rows, source) = unwrap(index, value)
    at = Tensor(solver, build.row_index(rows, "The index"))
    wanted = (at >= 0) & (at < dst.shape[0])
    at = where(wanted if mask is None else where(mask, wanted, False), at, -1)
    place = dst._latest
    source = build.cast(source, place.dtype)
    source = build.stretch(dst.solver, source, (*at.node.shape, *place.shape[1:]))
    scattered = build.node("scatter", [at.node, source], place.dtype, place.shape)
    dst.contents.scatter(dst.solver, dst.views, scattered)


def group_of_row(offsets: Tensor, rows: Tensor | int | Dim) -> Tensor:
    """The group of each row, as in `grouped_matmul`. A row outside them all gets the nearest.

    `rows` is a count, such as `x.shape[0]`, or a tensor of row numbers.
    """
    rows = rows if isinstance(rows, Tensor) else arange(rows)
    solver, (table, numbers) = unwrap(offsets, rows)
    check_offsets(solver, table)
    if numbers.op == "iota":
        return Tensor(solver, build.node("group_of_row", [table], I64, numbers.shape))
    return (offsets[1:-1] <= Tensor(solver, build.row_index(numbers, "`rows`"))[..., None]).sum(-1)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of the two, or NaN if either is."""
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of the two, or NaN if either is."""
    return apply("min", a, b)


def exp(x: Operand) -> Tensor:
    return apply("exp", x)


def log(x: Operand) -> Tensor:
    return apply("log", x)


def sqrt(x: Operand) -> Tensor:
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Tensor:
    return apply("rsqrt", x)


def tanh(x: Operand) -> Tensor:
    return apply("tanh", x)


def erf(x: Operand) -> Tensor:
    return apply("erf", x)


def sigmoid(x: Tensor) -> Tensor:
    # `rcp` is within one unit in the last place, at a tenth of the instructions of `/`.
    return apply("rcp", 1 + exp(-x))


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


def silu(x: Tensor) -> Tensor:
    return sigmoid(x) * x


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh", as in PyTorch."""
    if approximate == "none":
        return (0.5 + 0.5 * erf(x * math.sqrt(0.5))) * x
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        scale = 2 * math.sqrt(2 / math.pi)
        return sigmoid(x * (scale + 0.044715 * scale * (x * x))) * x
    raise FusewrightError(f'`approximate` is {approximate!r}. Use "none" or "tanh".')


def softcap(x: Tensor, cap: Tensor | float) -> Tensor:
    """Squeeze `x` smoothly into (-cap, cap)."""
    return tanh(x * (1 / cap)) * cap


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: Tensor | float = 1e-6) -> Tensor:
    """Scale each row to unit root mean square."""
    y = rsqrt(x.square().mean(-1, keepdim=True) + eps) * x
    return y if weight is None else y * weight


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: Tensor | float = 1e-5
) -> Tensor:
    """Give each row zero mean and unit variance."""
    y = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return y if bias is None else y + bias


def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    top = x.amax(dim, keepdim=True)
    shift = where(top.abs() == math.inf, 0.0, top)
    result = log(exp(x - shift).sum(dim, keepdim=True)) + shift
    return result if keepdim else result.squeeze(dim)


@overload
def softmax(x: Tensor, mask: Tensor | None = None, sink: Operand | None = None) -> Tensor: ...
@overload
def softmax(
    x: Tensor, mask: Tensor | None = None, sink: Operand | None = None, return_stats: bool = False
) -> Any: ...
def softmax(
    x: Tensor, mask: Tensor | None = None, sink: Operand | None = None, return_stats: bool = False
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Over the last axis, among the elements where `mask` is nonzero. A row with none gives zeros.

    `sink` is one more logit, which takes its share and has no output. The statistics are each
    row's maximum and its sum of exp(x - maximum), both without the sink.
    """
    x = x.float() if mask is None else where(mask, x.float(), -math.inf)
    top = x.amax(-1, keepdim=True)
    empty = top == -math.inf
    shift = where(empty, 0.0, top)
    weights = exp(x - shift)
    total = where(empty, 1.0, weights.sum(-1, keepdim=True))
    p = weights * (1 / (total if sink is None else total + exp(sink - shift)))
    return (p, top[..., 0], total[..., 0]) if return_stats else p


def alibi_slopes(heads: int | Dim) -> Tensor:
    """ALiBi's slope for each head. Those past a power of two take every other slope of the next."""
    if not isinstance(heads, int | Dim) or heads < 1:
        raise FusewrightError(f"`alibi_slopes` got {heads!r}. Give the number of heads.")
    count = int(heads)
    h, power = arange(count), 1 << (count.bit_length() - 1)
    exponent = where(h < power, (h + 1) * (-8 / power), (2 * (h - power) + 1) * (-4 / power))
    return apply("exp2", exponent)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs of the last axis: neighbours if `interleaved`, else its two halves."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return stack(turned, dim=-1).flatten(-2) if interleaved else cat(turned, dim=-1)
