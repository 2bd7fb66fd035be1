"""Calls in another process, so that a kernel's hang or fault costs only that call."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class NoResult(Exception):
    """The process died, or ran out of time."""


def _child(parent: Connection) -> None:
    # Ctrl-C is the parent's to handle, or it would look like a call that died.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            function, args = parent.recv()
        except EOFError:
            return
        parent.send(function(*args))


class Isolated:
    """One process serves call after call, which saves a CUDA context and a build server for each.

    After `close`, or a call without a result, the next call gets a new process.
    """

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def _connection(self, module: str) -> Connection:
        if self._child is None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([module])
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_child, args=(theirs,))
                process.start()
            self._child = process, ours
        return self._child[1]

    def call(self, seconds: float, function: Callable[..., _Result], *args: Any) -> _Result:
        """The function, its arguments and its result must be ones that `pickle` can pass."""
        child = self._connection(function.__module__)
        try:
            child.send((function, args))
            if child.poll(seconds):
                result: _Result = child.recv()
                return result
            why = f"no result in {seconds:g} s"
        except (EOFError, ConnectionError):
            why = "its process died"
        self.close()
        raise NoResult(why)

    def interrupt(self) -> None:
        """End the call that another thread is waiting for."""
        if child := self._child:
            child[0].kill()

    def close(self) -> None:
        if self._child is not None:
            (process, connection), self._child = self._child, None
            process.kill()
            process.join()
            connection.close()
