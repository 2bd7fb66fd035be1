"""The proxy that a traced function computes with. It reads like a `torch.Tensor`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from fusewright.frontend import arithmetic, build, misuse, powers
from fusewright.frontend.arithmetic import Precedence
from fusewright.frontend.dims import Dim
from fusewright.frontend.matmul import Factor, matmul
from fusewright.frontend.mutation import Contents, Place
from fusewright.frontend.proxy import Dims
from fusewright.frontend.proxy import unwrap as unwrap
from fusewright.frontend.reductions import Reductions
from fusewright.frontend.solver import Solver
from fusewright.frontend.views import Views
from fusewright.ir.dtypes import F32, I64, U8
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.pytrees import PytreeNode

Operand: TypeAlias = "Tensor | Dim | float"

_PLAIN_METHODS = (
    *("half", "bfloat16", "bool", "byte", "char", "short", "int", "long", "type"),
    *("ndimension", "nelement", "new_tensor"),
)
"""The methods of PyTorch's tensors that we take, and that no ATen operator is named after."""


def derived(
    solver: Solver, node: Node, operands: Sequence[Operand], *, elementwise: bool = True
) -> Tensor:
    """A new tensor, which notes the type and the layout that PyTorch gives it for `operands`."""
    tensors = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, Number)]
    if not tensors:
        return Tensor(solver, node)
    ranked = [
        (Precedence.TENSOR if x.ndim else Precedence.SCALAR_TENSOR, x.place.eager_dtype)
        for x in tensors
    ]
    if len(tensors) < len(operands):
        ranked.append((Precedence.NUMBER, F32 if node.dtype.kind == "float" else I64))
    model = next((x for x in tensors if x.ndim == len(node.shape)), None)
    order = model.place.order if model is not None and elementwise else ()
    contents = Contents(solver, node, arithmetic.eager_dtype(ranked, node.dtype), order)
    return Tensor(solver, Place(contents, node))


def apply(op: str, *operands: Operand) -> Tensor:
    solver, nodes = unwrap(*operands)
    if all(isinstance(x, int | float) for x in operands):
        return Number(solver, build.elementwise(solver, op, nodes))
    return derived(solver, arithmetic.on_tensors(solver, op, nodes), operands)


def power(base: Operand, exponent: Operand, *, from_exp: bool = False) -> Tensor:
    """`base ** exponent`. With `from_exp`, a constant base may use the approximate `exp`."""
    base, exponent = (int(x) if isinstance(x, Dim) else x for x in (base, exponent))
    solver, (x, y) = unwrap(base, exponent)
    if not isinstance(exponent, Tensor):
        result = powers.to_constant(solver, x, exponent)
    elif not isinstance(base, Tensor):
        result = powers.of_constant(solver, base, y, from_exp=from_exp)
    else:
        result = powers.of_tensors(solver, x, y)
    if isinstance(base, int | float) and isinstance(exponent, int | float):
        return Number(solver, result)
    return derived(solver, result, [base, exponent])


def bounded(op: str, x: Tensor, bound: Operand, *, wins_ties: bool = True) -> Tensor:
    """The "max" or the "min" of the two, where a tie gives all of the gradient to one of them."""

    def chosen() -> Tensor:
        ordered = (x, bound) if op == "max" else (bound, x)
        solver, nodes = unwrap(apply("lt" if wins_ties else "le", *ordered), bound, x)
        return Tensor(solver, build.select(solver, *nodes))

    return apply(op, x, bound)._with_gradient_of(chosen)


def rounded(op: str, x: Operand, decimals: int = 0) -> Tensor:
    solver, (node,) = unwrap(x)
    return derived(solver, arithmetic.rounded(solver, op, node, decimals), [x])


def _operator(op: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


def _augmented(operator: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """As in PyTorch, `x += y` writes to x, and every view of it sees that."""

    def method(self: Tensor, other: Operand) -> Tensor:
        result = operator(self, other)
        return self.copy_(result) if self._can_hold(result) else result

    return method


@misuse.takes_pytorch_arguments
class Tensor(Views, Reductions):
    """A value inside a fused function. It has a shape and a type, and no data."""

    def __new__(cls, solver: Solver, value: Node | Place) -> Tensor:
        if cls is Tensor:
            return torch.Tensor._make_subclass(_TorchTensor, _NO_DATA)
        return super().__new__(cls)

    def _at(self, place: Place) -> Any:
        return Tensor(self.solver, place)

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __floordiv__ = _operator("floordiv")
    __mod__ = _operator("mod")
    __and__ = _operator("bitand")
    __or__ = _operator("bitor")
    __xor__ = _operator("bitxor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __radd__ = _operator("add", swap=True)
    __rsub__ = _operator("sub", swap=True)
    __rmul__ = _operator("mul", swap=True)
    __rtruediv__ = _operator("div", swap=True)
    __rfloordiv__ = _operator("floordiv", swap=True)
    __rmod__ = _operator("mod", swap=True)
    __rand__ = _operator("bitand", swap=True)
    __ror__ = _operator("bitor", swap=True)
    __rxor__ = _operator("bitxor", swap=True)
    __rlshift__ = _operator("shl", swap=True)
    __rrshift__ = _operator("shr", swap=True)
    __iadd__ = _augmented(__add__)
    __isub__ = _augmented(__sub__)
    __imul__ = _augmented(__mul__)
    __itruediv__ = _augmented(__truediv__)
    __ifloordiv__ = _augmented(__floordiv__)
    __imod__ = _augmented(__mod__)
    __iand__ = _augmented(__and__)
    __ior__ = _augmented(__or__)
    __ixor__ = _augmented(__xor__)
    __ilshift__ = _augmented(__lshift__)
    __irshift__ = _augmented(__rshift__)
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", swap=True)
    __ge__ = _operator("le", swap=True)
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __invert__(self) -> Tensor:
        # A byte is held as int32, whose other bits must stay clear.
        inverted = apply("invert", self)
        return inverted & 0xFF if self.place.eager_dtype == U8 else inverted

    def pow(self, exponent: Operand) -> Tensor:
        return power(self, exponent)

    __pow__ = pow
    __ipow__ = _augmented(pow)

    def __rpow__(self, base: Operand) -> Tensor:
        return power(base, self, from_exp=True)

    def sin(self) -> Tensor:
        return apply("sin", self)

    def cos(self) -> Tensor:
        return apply("cos", self)

    def log1p(self) -> Tensor:
        return apply("log1p", self)

    def expm1(self) -> Tensor:
        return apply("expm1", self)

    def floor(self) -> Tensor:
        return rounded("floor", self)

    def ceil(self) -> Tensor:
        return rounded("ceil", self)

    def round(self, *, decimals: int = 0) -> Tensor:
        return rounded("roundeven", self, decimals)

    def abs(self) -> Tensor:
        return apply("abs", self)

    __abs__ = abs

    def square(self) -> Tensor:
        return self * self

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """As in PyTorch, an element that equals a bound keeps its whole gradient."""
        x = self if min is None else bounded("max", self, min)
        return x if max is None else bounded("min", x, max)

    def __matmul__(self, other: Tensor) -> Tensor:
        if isinstance(other, PytreeNode):
            return NotImplemented
        solver, (a, b) = unwrap(self, other)
        product = matmul(solver, Factor(a), Factor(b))
        return derived(solver, product, [self, other], elementwise=False)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    def _extreme(self, kind: str, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
        if isinstance(dim, Tensor) and other is None:
            dim, other = None, dim
        if other is not None:
            if dim is not None or keepdim:
                raise FusewrightError(f"`{kind}` takes an axis or another tensor. Give only one.")
            return apply(kind, self, other)
        return self._extremes(kind, dim, keepdim)

    def max(self, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        """The largest element, the `Extremes` along an axis, or the larger of two tensors."""
        return self._extreme("max", dim, keepdim, other)

    def min(self, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        return self._extreme("min", dim, keepdim, other)

    def _can_hold(self, result: Tensor) -> bool:
        """Whether `x += y` writes. If PyTorch would refuse to, it means `x = x + y`."""
        if self.contents.is_argument:
            return True
        place = self.place
        repeats = any(
            n > 1 and not step for n, step in zip(place.hints, place.strides, strict=True)
        )
        repeats = (repeats and 0 not in place.hints) or place.node.op == "broadcast"
        same_shape = place.hints == result.place.hints
        return same_shape and not repeats and arithmetic.fits(result.place.dtype, place.dtype)

    def __getattr__(self, name: str) -> Any:
        """PyTorch's other methods, where they compute. The trace sees the call."""
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(torch.Tensor, name, None)
        computes = name in _PLAIN_METHODS or hasattr(torch.ops.aten, name)
        if not callable(method) or not computes or name in misuse.NEEDS_MEMORY:
            raise misuse.no_such_attribute(name)
        return functools.partial(misuse.call_pytorch_method, name, self)

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        """While its own trace runs, `torch_calls` takes every call before this could."""
        raise misuse.leaked()


class Number(Tensor):
    """A Python float that was passed as an argument, or a number computed from such floats."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(scale, float)` must take the branch that it takes in PyTorch."""
        return {"float": float, "int": int, "bool": bool}[self._node.dtype.kind]

    def _can_hold(self, result: Tensor) -> bool:
        return False

    def __round__(self, *_: object) -> NoReturn:
        raise misuse.no_data()

    __trunc__ = __divmod__ = __rdivmod__ = __round__


class _TorchTensor(Tensor, torch.Tensor):  # type: ignore[misc, override]
    """The class of every traced tensor but a Number, so that it is a `torch.Tensor` too."""


def _missing(self: Tensor) -> NoReturn:
    """Hands the look-up of one of PyTorch's attributes on to `Tensor.__getattr__`."""
    raise AttributeError


for _name in set(dir(torch.Tensor)) - set(dir(Tensor)):
    if not _name.startswith("_"):
        setattr(_TorchTensor, _name, property(_missing))

_NO_DATA = torch.empty(0, device="meta")


def is_real(value: object) -> bool:
    """Whether `value` is a PyTorch tensor that is not traced."""
    return isinstance(value, torch.Tensor) and not isinstance(value, Tensor)
