"""The functions of the DSL as users get them. On plain tensors, each is a fused function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fusewright.driver.fused import library_op
from fusewright.frontend import grouping, library
from fusewright.frontend.tensor import is_real

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _has_real(value: object) -> bool:
    return any(map(is_real, value)) if isinstance(value, tuple | list) else is_real(value)


def _also_plain(fn: _Function) -> _Function:
    def spread(*args: Any, **kwargs: Any) -> Any:
        """Some functions take more forms of call than their signatures show."""
        return fn(*args, **kwargs)

    spread.__name__ = fn.__name__
    fused = library_op(spread)

    @functools.wraps(fn)
    def either(*args: Any, **kwargs: Any) -> Any:
        plain = any(map(_has_real, args)) or any(map(_has_real, kwargs.values()))
        return (fused if plain else fn)(*args, **kwargs)

    either.__module__ = __name__  # Pickle finds a function by its module and its name.
    return cast(_Function, either)


cat = _also_plain(library.cat)
ceil = _also_plain(library.ceil)
cos = _also_plain(library.cos)
erf = _also_plain(library.erf)
exp = _also_plain(library.exp)
expm1 = _also_plain(library.expm1)
floor = _also_plain(library.floor)
gelu = _also_plain(library.gelu)
group_of_row = _also_plain(library.group_of_row)
layer_norm = _also_plain(library.layer_norm)
log = _also_plain(library.log)
log1p = _also_plain(library.log1p)
logsumexp = _also_plain(library.logsumexp)
maximum = _also_plain(library.maximum)
minimum = _also_plain(library.minimum)
pow = _also_plain(library.pow)
relu = _also_plain(library.relu)
rms_norm = _also_plain(library.rms_norm)
rope = _also_plain(library.rope)
round = _also_plain(library.round)
rsqrt = _also_plain(library.rsqrt)
sigmoid = _also_plain(library.sigmoid)
silu = _also_plain(library.silu)
sin = _also_plain(library.sin)
softcap = _also_plain(library.softcap)
softmax = _also_plain(library.softmax)
sqrt = _also_plain(library.sqrt)
stack = _also_plain(library.stack)
tanh = _also_plain(library.tanh)
where = _also_plain(library.where)
sort_by_group = _also_plain(grouping.sort_by_group)
