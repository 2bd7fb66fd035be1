"""The ATen operators that are written in the DSL. All others are decomposed into these.

A rule takes the arguments of the operator's schema. It need not give PyTorch's type, nor check what
PyTorch checks, since `dispatch` does both. A key is one overload, or all overloads of an operator.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch.nn import functional

from fusewright.frontend import library as fw
from fusewright.frontend import misuse
from fusewright.frontend.aten import pointwise, structured
from fusewright.frontend.aten.attention import scaled_dot_product_attention
from fusewright.frontend.aten.pointwise import scaled, truth
from fusewright.frontend.aten.structured import along_axes, full
from fusewright.frontend.tensor import Tensor, apply
from fusewright.ir.errors import FusewrightError

Rules: TypeAlias = dict[Any, Callable[..., Any]]

aten = torch.ops.aten


def _primitive(op: str) -> Callable[..., Tensor]:
    return functools.partial(apply, op)


def _converted(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A decomposition's return to a 16-bit type is no rounding that the user wrote."""
    return x if dtype in (None, torch.float16, torch.bfloat16) else x.to(dtype)


def _each(*ops: Any, rule: Callable[..., Any]) -> Rules:
    return dict.fromkeys(ops, rule)


def _named(names: str, owner: object) -> Rules:
    return {getattr(aten, name): getattr(owner, name) for name in names.split()}


POINTWISE: Rules = {
    **_named("exp log sqrt rsqrt tanh erf sin cos log1p expm1 floor ceil round pow", fw),
    **_named("sigmoid relu silu gelu maximum minimum", fw),
    **_named("abs square clamp clone", Tensor),
    **_named("trunc sign signbit remainder fmod sinh cosh atanh leaky_relu masked_fill", pointwise),
    **{getattr(aten, op): _primitive(op) for op in ("neg", "mul", "exp2", "eq", "ne", "lt", "le")},
    aten.gt: lambda a, b: apply("lt", b, a),
    aten.ge: lambda a, b: apply("le", b, a),
    aten.add: lambda a, b, alpha=1: apply("add", a, scaled(b, alpha)),
    aten.sub: lambda a, b, alpha=1: apply("sub", a, scaled(b, alpha)),
    aten.rsub: lambda a, b, alpha=1: apply("sub", b, scaled(a, alpha)),
    aten.div: pointwise.divide,
    aten.floor_divide: lambda a, b: pointwise.divide(a, b, "floor"),
    aten.reciprocal: lambda x: 1 / x,
    aten.tan: lambda x: x.sin() / x.cos(),
    aten.log2: lambda x: pointwise.logarithm(x, 2.0),
    aten.log10: lambda x: pointwise.logarithm(x, 10.0),
    aten.fmax: lambda a, b: fw.where((a > b) | (b != b), a, b),
    aten.fmin: lambda a, b: fw.where((a < b) | (b != b), a, b),
    aten.clamp_min: lambda x, bound: x.clamp(min=bound),
    aten.clamp_max: lambda x, bound: x.clamp(max=bound),
    aten.where.self: lambda condition, a, b: fw.where(truth(condition), a, b),
    aten.isnan: lambda x: x != x,
    aten.isinf: lambda x: x.abs() == math.inf,
    aten.isfinite: lambda x: x.abs() < math.inf,
    aten.bitwise_and: _primitive("bitand"),
    aten.bitwise_or: _primitive("bitor"),
    aten.bitwise_xor: _primitive("bitxor"),
    aten.bitwise_left_shift: _primitive("shl"),
    aten.bitwise_right_shift: _primitive("shr"),
    aten.bitwise_not: Tensor.__invert__,
    aten.logical_and: lambda a, b: truth(a) & truth(b),
    aten.logical_or: lambda a, b: truth(a) | truth(b),
    aten.logical_xor: lambda a, b: truth(a) ^ truth(b),
    aten.logical_not: lambda x: ~truth(x),
    aten._to_copy: _converted,
    torch.ops.prims.convert_element_type: _converted,
}

VIEWS: Rules = {
    **_named("view reshape expand unsqueeze flatten unflatten contiguous split chunk", Tensor),
    aten._unsafe_view: Tensor.view,
    aten.reshape_as: lambda x, other: x.reshape(other.shape),
    aten.ravel: lambda x: x.contiguous().view(-1),
    aten.split_with_sizes: Tensor.split,
    aten.permute: Tensor.permute,
    aten.transpose: lambda x, a, b: x.transpose(a, b) if x.ndim else x,
    aten.t: lambda x: x.T,
    aten.squeeze: lambda x, dim=None: x.squeeze(dim) if x.ndim else x,
    aten.slice: structured.sliced,
    aten.select: structured.select,
    aten.unbind: lambda x, dim=0: [structured.select(x, dim, i) for i in range(x.shape[dim])],
    **_named("detach detach_", Tensor),
    **_each(aten.alias, aten.lift_fresh, rule=lambda x: x),
}

MATMULS: Rules = {
    **_each(
        aten.mm.default,
        aten.bmm.default,
        aten.matmul,
        aten.mv,
        aten.dot,
        aten._int_mm,
        rule=structured.matmul,
    ),
    **_each(aten.addmm.default, aten.baddbmm.default, aten.addmv, rule=structured.addmm),
    aten.linear: structured.linear,
}

_ALONG_AXES: Rules = {
    **_named("sum mean amax amin any all argmax argmin cumsum topk", Tensor),
    **_each(aten.max.default, aten.max.dim, rule=Tensor.max),
    **_each(aten.min.default, aten.min.dim, rule=Tensor.min),
    aten.var_mean.correction: structured.var_mean,
    aten.var.correction: lambda *args, **kwargs: structured.var_mean(*args, **kwargs)[0],
    aten.logsumexp: fw.logsumexp,
    aten._softmax: lambda x, dim, half_to_float: structured.softmax(x, dim),
    aten._log_softmax: lambda x, dim, half_to_float: structured.log_softmax(x, dim),
}
REDUCTIONS: Rules = {op: along_axes(rule) for op, rule in _ALONG_AXES.items()}

FACTORIES: Rules = {
    aten.full: full,
    aten.full_like: lambda x, value: full(x.shape, value),
    aten.fill: lambda x, value: full(x.shape, value),
    aten.new_full: lambda x, shape, value: full(shape, value),
    aten.scalar_tensor: lambda value: full((), value),
    aten.ones: lambda shape: full(shape, 1),
    aten.ones_like: lambda x: full(x.shape, 1),
    aten.new_ones: lambda x, shape: full(shape, 1),
    **_each(
        aten.zeros,
        aten.empty,
        aten.empty_strided,
        aten.empty_permuted,
        rule=lambda shape, layout=None: full(shape, 0),
    ),
    **_each(aten.zeros_like, aten.empty_like, aten.zero, rule=lambda x: full(x.shape, 0)),
    **_each(aten.new_zeros, aten.new_empty, rule=lambda x, shape: full(shape, 0)),
    aten.arange: structured.arange,
    torch.ops.prims.iota: lambda count, start, step: fw.arange(count) * step + start,
    aten.copy: lambda x, source, non_blocking=False: full(x.shape, source),
}
"""Their results are rounded to PyTorch's type, so their rules are not given `dtype`."""

RULES: Rules = {
    **POINTWISE,
    **VIEWS,
    **MATMULS,
    **REDUCTIONS,
    **FACTORIES,
    **_named("rms_norm layer_norm group_norm cat flip roll repeat embedding", structured),
    aten.searchsorted: structured.searchsorted,
    **_named("index_select take_along_dim index_add scatter_add", Tensor),
    aten.scaled_dot_product_attention: scaled_dot_product_attention,
    aten.constant_pad_nd: structured.pad,
    aten.slice_scatter: structured.scattered(structured.sliced),
    aten.select_scatter: structured.scattered(structured.select),
    aten.gather: lambda x, dim, index, sparse_grad=False: x.gather(dim, index),
    **_each(
        aten.index.Tensor,
        aten._unsafe_index.Tensor,
        rule=lambda x, indices: x[tuple(slice(None) if at is None else at for at in indices)],
    ),
}


FUNCTIONS: Rules = {
    **_each(torch.rms_norm, functional.rms_norm, rule=structured.rms_norm),
    **_each(torch.layer_norm, functional.layer_norm, rule=structured.layer_norm),
    functional.scaled_dot_product_attention: scaled_dot_product_attention,
    **_each(torch._scaled_mm, aten._scaled_mm.default, rule=structured.scaled_mm),
    functional.one_hot: structured.one_hot,
}
"""Functions for which PyTorch would want strides, or the value of `eps`, `scale` or labels."""


UPDATE_STATISTICS = aten._native_batch_norm_legit, aten._batch_norm_with_update
"""What their decompositions write in place is a running statistic, which has no gradient."""


def for_decomposition(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments. A norm gives a zero no gradient, where its decomposition would give NaN."""
    if op is not aten.linalg_vector_norm.default:
        return args
    x = args[0]
    return x._with_gradient_of(lambda: fw.where(x == 0, 0.0, x)), *args[1:]


def _item(x: Tensor) -> NoReturn:
    raise misuse.no_data()


QUERIES: Rules = {
    aten.size.default: lambda x: [int(size) for size in x.shape],
    aten.numel.default: lambda x: int(x.numel()),
    aten._local_scalar_dense.default: _item,
}
"""How PyTorch asks for Python numbers. Its C++ does so for sizes that it cannot keep symbolic."""


def check_range(op: Any, bounds: Sequence[Any], dtype: torch.dtype | None) -> None:
    """Where a range of floats is given an integer type, PyTorch's devices truncate differently."""
    has_floats = op.overloadpacket is aten.linspace or (
        op.overloadpacket is aten.arange and any(isinstance(x, float) for x in bounds)
    )
    if has_floats and dtype is not None and not dtype.is_floating_point:
        raise FusewrightError("A range of integers needs `torch.arange` with integer bounds.")


def find(op: Any, rules: Rules = RULES) -> Callable[..., Any] | None:
    """The rule for an overload."""
    return rules.get(op) or rules.get(getattr(op, "overloadpacket", None))
