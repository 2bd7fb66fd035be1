"""The benchmark's processes: one for each core to fill the caches, and then one that times."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

import torch

from benchmarks import gemm, measure
from benchmarks.suite import Job, lowered
from fusewright.driver.lowered import Lowered

_Result = TypeVar("_Result")
_CORES = len(os.sched_getaffinity(0))


def _pool(size: int) -> ProcessPoolExecutor:
    # Inductor would otherwise start a pool of its own in each of these processes.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("QUACK_COMPILE_WORKERS", str(_CORES))
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"))


def _whole(job: Job) -> Lowered:
    whole: Lowered = job.workload.ours.lower(*job.workload.inputs("meta"), target=job.target)
    return whole


def _build(job: Job) -> None:
    lowered(job).compile()
    if job.row == "gated" and job.number == len(gemm.GATED) - 1:
        # `latency` times a first call of this function that finds every variant in the cache.
        _whole(job).compile()


def _build_candidates(job: Job) -> None:
    _whole(job).compile_candidates()


def _call_peer(job: Job, name: str) -> None:
    try:
        args = job.workload.inputs(measure.DEVICE)
        with contextlib.suppress(ImportError):
            job.peers()[name].load()(*args)
        del args
    finally:
        torch.cuda.empty_cache()


def _in_parallel(function: Callable[..., None], tasks: Sequence[tuple[Any, ...]]) -> int:
    """Each task is a job and any further arguments. Returns how many failed."""
    failures = 0
    with _pool(_CORES) as pool:
        # Listed workloads take the longest to build, so they go first.
        ordered = sorted(tasks, key=lambda task: task[0].workload.case is not None)
        jobs = {pool.submit(function, *task): task[0] for task in ordered}
        for future in as_completed(jobs):
            if problem := future.exception():
                failures += 1
                print(f"{jobs[future].workload.label}: not warmed: {problem!r}", file=sys.stderr)
    return failures


def warm_ours(jobs: Sequence[Job], tune: bool) -> int:
    """This needs no GPU. Returns how many builds failed."""
    return _in_parallel(_build_candidates if tune else _build, [(job,) for job in jobs])


def warm_peers(jobs: Sequence[Job], skipped: Collection[str]) -> None:
    """A peer that fails here is tried again when its turn comes to be timed."""
    tasks = [
        (job, name)
        for job in jobs
        for name, peer in job.peers().items()
        if peer.warm and name not in skipped
    ]
    _in_parallel(_call_peer, tasks)


def lower_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        lowered(job)


class TimingProcess:
    """After any failure it is replaced, so that a kernel's hang or fault costs only one call."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            self._pool = _pool(1)
            self._pid = self._pool.submit(os.getpid)
        return self._pool

    def begin(self, function: Callable[..., object], *args: Any) -> None:
        """Start work whose result nobody needs, and do not wait for it."""
        self._started().submit(function, *args)

    def call(self, seconds: float, function: Callable[..., _Result], *args: Any) -> _Result:
        """The time limit leaves out the start of the process, and earlier work."""
        pool = self._started()
        try:
            pool.submit(os.getpid).result()
            return pool.submit(function, *args).result(seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            pid = None if self._pid.exception() else self._pid.result()
            for child in multiprocessing.active_children():
                if child.pid == pid:
                    child.kill()
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
