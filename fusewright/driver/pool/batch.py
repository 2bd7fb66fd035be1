"""Building many kernels at once. The caller's thread runs the loop, so Ctrl-C simply unwinds it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeAlias

from filelock import BaseFileLock

from fusewright.driver.pool.client import start_worker
from fusewright.driver.pool.limits import Slots, job_limit
from fusewright.driver.pool.messages import Imports, Request, Setup
from fusewright.ir.backend import NativeBackend
from fusewright.ir.target import Target
from fusewright.runtime import cache

_POLL_SECONDS = 0.1

_Build: TypeAlias = Generator[Connection, None, None]
"""Yields once, what to wait for. Resuming it publishes the entry, and closing it gives up."""


def _imports(backend: NativeBackend) -> Imports | None:
    """None unless a worker can stand in for this backend with a new instance of its class.

    A subclass may add state, so `builds_in_pool` is not inherited.
    """
    kind = type(backend)
    importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    if not (importable and vars(kind).get("builds_in_pool")):
        return None
    blocked = frozenset(name for name, module in sys.modules.copy().items() if module is None)
    path = tuple(entry for entry in sys.path if isinstance(entry, str))
    return Imports(f"{kind.__module__}:{kind.__qualname__}", path, blocked)


def _build(recipe: cache.Recipe, target: Target, setup: Setup) -> _Build:
    with cache.filling(recipe, wait=False) as files:
        if files:
            request = Request(*files, target, recipe.fingerprint, dict(os.environ))
            with start_worker(setup, request) as worker:
                yield worker.channel
                worker.finish()


class _Batch:
    def __init__(
        self,
        recipes: Sequence[cache.Recipe],
        target: Target,
        setup: Setup,
        advance: Callable[[int], object],
    ) -> None:
        self.target, self.setup, self.advance = target, setup, advance
        # Longer sources tend to build more slowly, and a slow build should not start last.
        self.pending = sorted(recipes, key=lambda recipe: len(recipe.source), reverse=True)
        self.slots = Slots(setup.folder, setup.cores)
        self.running: dict[Connection, tuple[_Build, BaseFileLock]] = {}

    def _start_one(self, slot: BaseFileLock) -> bool:
        """Entries that another process is building stay pending, in case it fails."""
        for recipe in list(self.pending):
            build = _build(recipe, self.target, self.setup)
            with contextlib.suppress(cache.Busy):
                channel = next(build, None)
                self.pending.remove(recipe)
                if channel is not None:
                    self.running[channel] = build, slot
                    return True
                self.advance(1)
        return False

    def _start(self) -> None:
        while self.pending:
            with cache.writing(self.setup.folder):
                slot = self.slots.take()
            if slot is None:
                return
            if not self._start_one(slot):
                slot.release()
                return

    def run(self) -> None:
        try:
            while self.pending or self.running:
                self._start()
                patience = _POLL_SECONDS if self.pending or self.running else 0
                ended = wait(self.running, patience)
                for channel in [channel for channel in self.running if channel in ended]:
                    build, slot = self.running.pop(channel)
                    next(build, None)
                    slot.release()
                self.advance(len(ended))
        finally:
            for build, _ in self.running.values():
                build.close()
            self.slots.release()


def folder() -> Path:
    """The pool's own files in the cache."""
    return cache.cache_folder() / "build-pool"


def build_all(
    recipes: Sequence[cache.Recipe],
    backend: NativeBackend,
    target: Target,
    advance: Callable[[int], object],
) -> None:
    """Put them all in the cache. `advance` is told how many more are done, even if none is."""
    imports, jobs = _imports(backend), job_limit()
    if imports and jobs:
        _Batch(recipes, target, Setup(imports, folder(), jobs), advance).run()
        return
    for recipe in recipes:
        cache.fetch(recipe)
        advance(1)
