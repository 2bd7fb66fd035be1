"""Errors for PyTorch habits that tracing cannot follow. Each names what to write instead."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch

from fusewright.ir.errors import FusewrightError, Origin, user_origin

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

NEEDS_MEMORY = (
    *("stride", "data_ptr", "storage_offset", "is_contiguous", "is_set_to", "element_size"),
    *("cpu", "cuda", "get_device", "is_pinned", "pin_memory", "record_stream"),
)
_UNTRACEABLE = {
    "torch.nn.attention.bias": (
        "PyTorch's `CausalBias` cannot be traced. Pass `is_causal=True`, or for the lower right "
        "corner the mask `fw.arange(keys) <= fw.arange(queries)[:, None] + (keys - queries)`."
    ),
    "torch.nn.attention.flex_attention": (
        "FlexAttention cannot be traced. Write `softmax(scores) @ v` with its score and mask "
        "functions applied to `fw.arange`. With `reassociate=True` that is one kernel too."
    ),
}
"""What to write instead of using each of these modules."""


class _NoSuchAttribute(FusewrightError, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


class _BadArguments(FusewrightError, TypeError):
    """Also the TypeError that Python raises for such a call."""


def call_pytorch_method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method of `torch.Tensor` that has this name."""
    try:
        return getattr(torch.Tensor, name)(*args, **kwargs)
    except TypeError as problem:
        if isinstance(problem, FusewrightError):
            raise
        raise refused(name, problem) from None


def _on_bad_call(fn: _Function, handle: Callable[[TypeError, Any, Any], Any]) -> _Function:
    """`fn`, except that arguments which do not fit its signature go to `handle`."""

    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except TypeError as problem:
            if problem.__traceback__ is None or problem.__traceback__.tb_next:
                raise
            return handle(problem, args, kwargs)

    return cast(_Function, checked)


def checks_arguments(fn: _Function) -> _Function:
    """PyTorch's namesake may take arguments that `fn` does not. The error then shows ours."""

    def complain(problem: TypeError, args: object, kwargs: object) -> NoReturn:
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
        raise _BadArguments(
            f"{problem}. In a fused function it is `{fn.__name__}{inspect.Signature(bare)}`."
        ) from None

    return _on_bad_call(fn, complain)


def takes_pytorch_arguments(cls: _Class) -> _Class:
    """A call that a method's own signature does not take goes to PyTorch's method of that name."""

    def lenient(name: str, method: _Function) -> _Function:
        return _on_bad_call(
            method, lambda _, args, kwargs: call_pytorch_method(name, *args, **kwargs)
        )

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, lenient(name, method))
    return cls


@contextlib.contextmanager
def naming_untraceable_modules() -> Iterator[None]:
    """Those fail on whatever they try first, which would tell the user nothing."""
    try:
        yield
    except (FusewrightError, TypeError, ValueError) as problem:
        users = None
        for frame, line in traceback.walk_tb(problem.__traceback__):
            if instead := _UNTRACEABLE.get(frame.f_globals.get("__name__", "")):
                raise FusewrightError(instead, users) from problem
            users = Origin(frame.f_code.co_filename, line)
        raise


def warn(message: str, origin: Origin | None = None) -> None:
    """At the user's line, which may be any number of our frames up."""
    origin = origin or user_origin() or Origin(__file__, 0)
    warnings.warn_explicit(message, UserWarning, origin.path, origin.line)


def refused(name: str, problem: Exception) -> FusewrightError:
    kind = _BadArguments if isinstance(problem, TypeError) else FusewrightError
    return kind(f"PyTorch's `{name}` cannot take these traced arguments: {problem}")


def no_primitive(operator: str, is_random: bool) -> FusewrightError:
    if is_random:
        return FusewrightError(
            f"`{operator}` draws random numbers, and kernels have no generator. Draw them outside "
            "the fused function, and pass them in."
        )
    return FusewrightError(
        f"This needs `{operator}`, which Fusewright's primitives cannot express. Do it outside "
        "the fused function."
    )


def no_such_attribute(name: str) -> FusewrightError:
    if name in ("item", "tolist", "numpy"):
        return no_data()
    if name in NEEDS_MEMORY:
        return _NoSuchAttribute(
            f"A traced value has no memory, and so no `.{name}`. It can only go to a fused "
            "function, and only while its own is being traced. Call other kernels outside it."
        )
    return _NoSuchAttribute(f"A traced value has no `.{name}`. Use it outside the fused function.")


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


def not_an_operand(value: object) -> FusewrightError:
    if instead := _UNTRACEABLE.get(type(value).__module__):
        return FusewrightError(instead)
    if isinstance(value, torch.Tensor):
        return FusewrightError(
            f"A torch.Tensor of shape {tuple(value.shape)} is used here, but is not an argument of "
            "a fused function. Pass it as one, or make it here with `device=x.device`."
        )
    return FusewrightError(
        f"Cannot compute with a {type(value).__name__}. Use a traced tensor or a Python number."
    )


def leaked() -> FusewrightError:
    return FusewrightError(
        "This uses a traced value left over from another call. Return it from that function, and "
        "pass the result in as an argument."
    )
