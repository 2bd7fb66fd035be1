"""The caller's side of a build server: starting it, asking it for workers, and letting it go."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from fusewright.driver.pool.limits import VARIABLE
from fusewright.driver.pool.messages import Exit, Imports, Reply, Request, Setup
from fusewright.ir.errors import FusewrightError

IDLE_SECONDS = 20.0
"""How long a server waits for the next function."""
_SECONDS_TO_STOP = 5.0


@dataclass(frozen=True)
class Worker:
    """One build under way. It has ended when `channel` is readable."""

    request: Request
    channel: Connection
    log: IO[bytes]

    def finish(self) -> None:
        """Pass on what the build printed, warned of and raised."""
        try:
            answer: Reply | Exit | None = self.channel.recv()
        except (EOFError, OSError):
            answer = None
        self.log.seek(0)
        output = self.log.read().decode(errors="replace")
        if not isinstance(answer, Reply):
            raise FusewrightError(
                f"The process that was building {self.request.source} {_fate(answer)}. The cache "
                f"is intact, so you can try again. If memory is short, set {VARIABLE}=1.\n"
                f"{output}".strip()
            )
        if output:
            print(output, end="", file=sys.stderr)
        for text, category in answer.warnings:
            warnings.warn(text, category, stacklevel=1)
        if answer.error is not None:
            raise FusewrightError(answer.error) if isinstance(answer.error, str) else answer.error


def _fate(end: Exit | None) -> str:
    if end is None:
        return "died, and so did its server"
    if end.code < 0:
        return f"was ended by signal {-end.code} ({signal.strsignal(-end.code)})"
    return f"exited with status {end.code}"


class _Server:
    def __init__(self, setup: Setup) -> None:
        self.users = 0
        self.timer: threading.Timer | None = None
        self.control, theirs = socket.socketpair()
        script = Path(__file__).with_name("boot.py")
        with theirs, tempfile.TemporaryFile() as stdin:
            pickle.dump(setup, stdin)
            stdin.seek(0)
            # In its own process group it misses Ctrl-C, which makes the caller hang up instead.
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def stop(self) -> None:
        if self.timer:
            self.timer.cancel()
        _hang_up(self.control)
        try:
            self.process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def _hang_up(end: socket.socket) -> None:
    """Closing would not be enough while a forked child has a copy."""
    with contextlib.suppress(OSError), end:
        end.shutdown(socket.SHUT_RDWR)


class _Servers:
    """Those of this process. Threads share them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.running: dict[Imports, _Server] = {}

    @contextlib.contextmanager
    def use(self, setup: Setup) -> Iterator[_Server]:
        with self.lock:
            server = self.running.get(setup.imports)
            if server is None or server.process.poll() is not None:
                server = self.running[setup.imports] = _Server(setup)
            if server.timer:
                server.timer.cancel()
            server.users += 1
        try:
            yield server
        finally:
            with self.lock:
                server.users -= 1
                if not server.users:
                    server.timer = threading.Timer(IDLE_SECONDS, self.retire, [server])
                    server.timer.daemon = True
                    server.timer.start()

    def retire(self, server: _Server) -> None:
        with self.lock:
            if server.users:
                return
            self.running = {key: s for key, s in self.running.items() if s is not server}
        server.stop()

    def stop(self) -> None:
        with self.lock:
            servers, self.running = self.running, {}
        for server in servers.values():
            server.stop()

    def disown(self) -> None:
        """In a forked child, which starts its own servers and must not keep its parent's alive."""
        for server in self.running.values():
            server.control.close()
            server.process.returncode = 0
        self.lock, self.running = threading.Lock(), {}


SERVERS = _Servers()
atexit.register(SERVERS.stop)
os.register_at_fork(after_in_child=SERVERS.disown)


@contextlib.contextmanager
def start_worker(setup: Setup, request: Request) -> Iterator[Worker]:
    """Leaving the block kills the worker if it is still running."""
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(SERVERS.use(setup))
            log = stack.enter_context(tempfile.TemporaryFile())
            (channel, their_channel), (lifeline, their_lifeline) = Pipe(), socket.socketpair()
            stack.enter_context(channel)
            stack.callback(_hang_up, lifeline)
            with their_channel, their_lifeline:
                descriptors = [their_channel.fileno(), their_lifeline.fileno(), log.fileno()]
                socket.send_fds(server.control, [b"\0"], descriptors)
            channel.send(request)
        except OSError as problem:
            raise FusewrightError(
                f"Cannot start a process to build kernels: {problem}. Try again, or set "
                f"{VARIABLE}=0 to build them in this one."
            ) from problem
        yield Worker(request, channel, log)
