"""Traced sizes and floats as PyTorch's `SymInt` and `SymFloat`, so that they stay symbolic there.

Those classes hand each operation to a node object, from Python and from C++. Ours does it on the
traced value. A comparison is decided at once, and the solver keeps the graph to calls that agree.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental.sym_node  # This gives SymInt its operators.

from fusewright.frontend import strides
from fusewright.frontend.dims import Dim
from fusewright.frontend.tensor import Number

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "mod", "neg", "pos", "abs", "and_", "or_")
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), operator.truediv),
    **dict.fromkeys(("pow", "pow_by_natural", "float_pow"), operator.pow),
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
    "sym_sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "clone": lambda value: value,
}


class _Node:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattr__(self, name: str) -> Callable[..., _Node]:
        if name not in _OPERATIONS:
            raise AttributeError(f"A traced number has no `{name}`")
        return lambda *others: _Node(_OPERATIONS[name](self.value, *(x.value for x in others)))

    def _wrap(self, value: float) -> _Node:
        return _Node(value)

    wrap_int = wrap_float = wrap_bool = _wrap

    def is_bool(self) -> bool:
        return isinstance(self.value, bool)

    def is_int(self) -> bool:
        return isinstance(self.value, int) and not self.is_bool()

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_symbolic(self) -> bool:
        return isinstance(self.value, Dim | Number)

    is_constant = is_bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *where: object) -> int:
        return int(self.value)

    def guard_float(self, *where: object) -> float:
        return float(self.value)

    def guard_bool(self, *where: object) -> bool:
        return bool(self.value)

    int_ = guard_int
    bool_ = expect_true = statically_known_true = guard_bool
    guard_or_false = guard_or_true = guard_size_oblivious = guard_bool

    def is_contiguous(self, sizes: list[_Node], steps: list[_Node]) -> _Node:
        return _Node(strides.is_contiguous([x.value for x in sizes], tuple(x.value for x in steps)))

    is_non_overlapping_and_dense = is_contiguous

    def _is_channels_last(self, sizes: list[_Node], steps: list[_Node]) -> _Node:
        return _Node(False)

    is_channels_last_contiguous_2d = is_channels_last_strides_2d = _is_channels_last
    is_channels_last_contiguous_3d = is_channels_last_strides_3d = _is_channels_last

    def _graph_repr(self) -> str:
        return repr(self.value)

    str = __str__ = _graph_repr


def to_symbolic(value: Any) -> Any:
    """A traced size or float as PyTorch's kind. Any other value stays as it is."""
    if not isinstance(value, Dim | Number):
        return value
    kind: Any = torch.SymFloat if isinstance(value, float) else torch.SymInt
    return kind(_Node(value))


def from_symbolic(value: Any) -> Any:
    """The inverse of `to_symbolic`."""
    symbolic = type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool)
    return value.node.value if symbolic else value
