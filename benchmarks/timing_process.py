"""The one process that times, which is replaced when a kernel hangs or faults."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def _lead_a_process_group() -> None:
    """Peers start compilers of their own. All end with this process, and it with its parent."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)

    os.setpgrp()
    threading.Thread(target=end_with_parent, daemon=True).start()


class TimingProcess:
    """After any failure it is replaced, so that a hang or a fault costs only one call."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(1, context, _lead_a_process_group)
            self._pid, self._pool = pool.submit(os.getpid).result(), pool
        return self._pool

    def begin(self, function: Callable[..., object], *args: Any) -> None:
        """Start work whose result nobody needs, and do not wait for it."""
        self._started().submit(function, *args)

    def call(self, seconds: float, function: Callable[..., _Result], *args: Any) -> _Result:
        """The time limit starts once earlier work is done."""
        pool = self._started()
        try:
            pool.submit(os.getpid).result()
            return pool.submit(function, *args).result(seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
