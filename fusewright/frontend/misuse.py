"""Errors for PyTorch habits that tracing cannot follow. Each names what to write instead."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fusewright.ir.errors import FusewrightError, Origin, user_origin

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_FUNCTIONS = (
    "where maximum minimum exp log sqrt rsqrt tanh erf sigmoid relu silu gelu cat stack rms_norm "
    "layer_norm logsumexp softmax sin cos log1p expm1 floor ceil round pow"
)
_METHODS = (
    "sum mean amax amin abs clamp square reshape permute transpose chunk split flatten unflatten "
    "squeeze unsqueeze any all max min argmax argmin gather index_select take_along_dim "
    "topk cumsum index_add scatter_add"
)

_REPLACEMENTS = {
    **{name: f"fw.{name}(...)" for name in _FUNCTIONS.split()},
    **{name: f"x.{name}(...)" for name in _METHODS.split()},
    **dict.fromkeys(("matmul", "mm", "bmm", "einsum"), "a @ b"),
    **{name: f"x.to(torch.{name})" for name in ("bfloat16", "half", "int", "long", "bool")},
    **{
        f"{name}_": f"x.copy_(x {sign} y)"
        for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "linear": "x @ weight.T + bias",
    "addmm": "c + a @ b",
    "masked_fill": "fw.where(mask, value, x)",
    "type_as": "x.to(other.dtype)",
    "t": "x.T",
    "dim": "x.ndim",
}


class _NoSuchAttribute(FusewrightError, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


class _BadArguments(FusewrightError, TypeError):
    """Also the TypeError that Python raises for such a call."""


def checks_arguments(fn: _Function) -> _Function:
    """PyTorch's namesake may take arguments that `fn` does not. The error then shows ours."""

    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except TypeError as problem:
            if problem.__traceback__ is None or problem.__traceback__.tb_next:
                raise
            parameters = inspect.signature(fn).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            raise _BadArguments(
                f"{problem}. In a fused function it is `{fn.__name__}{inspect.Signature(bare)}`."
            ) from None

    return cast(_Function, checked)


def checks_arguments_of_methods(cls: _Class) -> _Class:
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, checks_arguments(method))
    return cls


def warn(message: str, origin: Origin | None = None) -> None:
    """At the user's line, which may be any number of our frames up."""
    origin = origin or user_origin() or Origin(__file__, 0)
    warnings.warn_explicit(message, UserWarning, origin.path, origin.line)


def _instead(name: str) -> str:
    if name in _REPLACEMENTS:
        return f"Write `{_REPLACEMENTS[name]}` instead."
    return "Compose it from the `fw.` functions, or do it outside the fused function."


def torch_function(name: str) -> FusewrightError:
    return FusewrightError(f"PyTorch's `{name}` cannot take a traced value. {_instead(name)}")


def no_such_attribute(name: str) -> FusewrightError:
    if name in ("item", "tolist", "numpy"):
        return no_data()
    if name in ("stride", "data_ptr"):
        return _NoSuchAttribute(
            f"A traced value has no memory, and so no `.{name}`. It can only go to a fused "
            "function, and only while its own is being traced. Call other kernels outside it."
        )
    return _NoSuchAttribute(f"A traced value has no `.{name}`. {_instead(name)}")


def control_flow() -> FusewrightError:
    return FusewrightError(
        "Python cannot branch on a traced value: it has no data until the kernel runs. Choose with "
        "`fw.where(condition, a, b)`, and combine conditions with `&`, `|` and `~`. Float "
        "arguments are traced too; pass an int or a bool to decide while compiling."
    )


def no_data() -> FusewrightError:
    return FusewrightError(
        "A traced value cannot become a Python number: it has no data until the kernel runs. "
        "Compute on it with operators and the `fw.` functions, such as `fw.sqrt` for `math.sqrt`."
    )


def size_refused(problem: TypeError, origin: Origin) -> FusewrightError:
    return _BadArguments(
        f"{problem}. That is an entry of a traced `.shape`. Write `int(size)`, which compiles the "
        "function for this size, or use the `fw.` functions, such as `fw.arange`.",
        origin,
    )


def not_an_operand(value: object) -> FusewrightError:
    if isinstance(value, torch.Tensor):
        return FusewrightError(
            f"A torch.Tensor of shape {tuple(value.shape)} is used here, but is not an argument of "
            "a fused function. Pass it as one. For indices, use `fw.arange`."
        )
    return FusewrightError(
        f"Cannot compute with a {type(value).__name__}. Use a traced tensor or a Python number."
    )


def leaked() -> FusewrightError:
    return FusewrightError(
        "This uses a traced value left over from another call. Return it from that function, and "
        "pass the result in as an argument."
    )
