"""PyTorch's positional arguments, for library functions whose own second argument is a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.frontend import misuse
from fusewright.frontend.tensor import Tensor
from fusewright.ir.errors import FusewrightError


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool | Tensor)


def also_takes_dim(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn(x, dim, dtype=None)`, as `torch.softmax` is called."""

    @functools.wraps(fn)
    def either(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 2 or not _is_integer(args[1]):
            return fn(*args, **kwargs)
        named = dict(zip(("dim", "dtype"), args[1:], strict=False))
        if args[3:] or named.keys() & kwargs.keys():
            raise FusewrightError(
                f"With an axis as its second argument, this is `{fn.__name__}(x, dim, dtype)`. "
                "Give each once, and any other argument by name."
            )
        return fn(args[0], **named, **kwargs)

    return either


def also_takes_shape(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`norm(x, normalized_shape, ...)`, as the norms of `torch.nn.functional` are called."""

    @functools.wraps(norm)
    def either(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and "normalized_shape" in kwargs:
            args = (*args, kwargs.pop("normalized_shape"))
        if len(args) < 2 or not (_is_integer(args[1]) or isinstance(args[1], Sequence)):
            return norm(*args, **kwargs)
        x, given, *rest = args
        if not isinstance(x, Tensor):
            raise misuse.not_an_operand(x)
        shape = tuple(given) if isinstance(given, Sequence) else (given,)
        if not shape or len(shape) > x.ndim or x.shape[-len(shape) :] != shape:
            problem = f"{given!r} is not how the shape {tuple(x.place.hints)} ends"
            if isinstance(given, Sequence):
                raise FusewrightError(f"{problem}. Give the sizes of the axes to normalise.")
            misuse.warn(f"{problem}, so it is taken as the weight. If it is one, write `weight=`.")
            return norm(*args, **kwargs)

        def flat(value: Any) -> Any:
            """The axes to normalise as one. The weight and the bias have those axes too."""
            spans = isinstance(value, Tensor) and value.ndim >= len(shape)
            return value.flatten(-len(shape)) if spans else value

        y = norm(flat(x), *map(flat, rest), **{name: flat(v) for name, v in kwargs.items()})
        return y.unflatten(-1, shape) if shape[1:] else y

    return either
