"""A call in a process of its own, so that a kernel's hang or fault costs only that call."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class NoResult(Exception):
    """The process died, or ran out of time."""


def _child(function: Callable[..., object], args: tuple[Any, ...], parent: Connection) -> None:
    parent.send(function(*args))


def isolated(seconds: float, function: Callable[..., _Result], *args: Any) -> _Result:
    """The function, its arguments and its result must be ones that `pickle` can pass."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(function, args, theirs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise NoResult(f"no result in {seconds:g} s")
        result: _Result = ours.recv()
    except EOFError:
        raise NoResult("its process died") from None
    finally:
        process.kill()
        process.join()
    return result
