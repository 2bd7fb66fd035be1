"""The build server: it imports a compiler once, and forks a worker for each kernel.

A worker is killed when its caller hangs up, and the server ends when its control socket closes. So
nothing outlives the caller, however that ends.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import sys
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from fusewright.driver.pool.messages import Exit, Reply, Request, Setup
from fusewright.ir.backend import NativeBackend
from fusewright.ir.errors import FusewrightError

_NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def _build(backend_name: str, request: Request) -> None:
    backend: NativeBackend = pkgutil.resolve_name(backend_name)()
    if backend.fingerprint(request.target) != request.fingerprint:
        raise FusewrightError(
            f"The files of the {backend.name} backend have changed since this process began to "
            "use them. Start it again."
        )
    backend.build(request.source, request.library, request.target)


def _attempt(backend_name: str, request: Request) -> Reply:
    """A compiler's own exceptions become text, since unpickling one would import the compiler."""
    error: str | OSError | None = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            _build(backend_name, request)
        except FusewrightError as problem:
            error = problem.message
        except OSError as problem:
            error = OSError(*problem.args)
        except Exception:
            error = f"The compiler failed on {request.source}:\n{traceback.format_exc().strip()}"

    def built_in(category: type[Warning]) -> type[Warning]:
        return next(base for base in category.__mro__ if base.__module__ == "builtins")

    return Reply(
        error, [(f"{w.filename}:{w.lineno}: {w.message}", built_in(w.category)) for w in caught]
    )


def _work(backend_name: str, caller: Connection, log: int) -> None:
    os.setpgid(0, 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    request: Request = caller.recv()
    os.environ.clear()
    os.environ.update(request.environment | _NO_GPUS)
    reply = _attempt(backend_name, request)
    sys.stdout.flush()
    caller.send(reply)


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    caller: Connection
    lifeline: int
    """A socket that becomes readable when the caller no longer wants the build."""

    def end(self) -> None:
        """With the linker or the nvcc that it may have started."""
        assert self.process.pid is not None
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        assert self.process.exitcode is not None
        with contextlib.suppress(OSError), self.caller:
            self.caller.send(Exit(self.process.exitcode))
        self.process.close()
        os.close(self.lifeline)


def _serve(control: socket.socket, backend_name: str) -> None:
    workers: list[_Worker] = []
    try:
        while True:
            watched = [fd for w in workers for fd in (w.lifeline, w.process.sentinel)]
            ready = wait([control, *watched])
            for worker in [w for w in workers if {w.lifeline, w.process.sentinel} & set(ready)]:
                workers.remove(worker)
                worker.end()
            if control in ready:
                _, descriptors, _, _ = socket.recv_fds(control, 1, 3)
                if not descriptors:
                    return
                channel, lifeline, log = descriptors
                caller = Connection(channel)
                process = multiprocessing.get_context("fork").Process(
                    target=_work, args=(backend_name, caller, log)
                )
                process.start()
                os.close(log)
                workers.append(_Worker(process, caller, lifeline))
    finally:
        for worker in workers:
            worker.end()


def main() -> None:
    """Standard input holds the `Setup`, and the only argument is the control socket."""
    setup: Setup = pickle.load(sys.stdin.buffer)
    control = socket.socket(fileno=int(sys.argv[1]))
    os.register_at_fork(after_in_child=control.close)
    # If the caller ignores SIGCHLD then so do we, and could not learn how a worker ended.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(_NO_GPUS)
    sys.path[:] = setup.imports.path
    for name in setup.imports.blocked:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    gc.disable()
    # What fails here fails again in a worker, which can tell the caller.
    with contextlib.suppress(Exception):
        backend = pkgutil.resolve_name(setup.imports.backend)()
        if hasattr(backend, "preload"):
            backend.preload(setup.folder, setup.cores)
    # A worker whose collector walked the compiler's objects would have to copy their pages.
    gc.freeze()
    gc.enable()
    _serve(control, setup.imports.backend)
    # Unloading a compiler takes a while, and the caller may be waiting.
    os._exit(0)
