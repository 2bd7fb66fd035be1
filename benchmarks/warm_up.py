"""Filling the contenders' caches ahead of the timing, in a process for each core."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch

from benchmarks import gemm, measure
from benchmarks.suite import Job, lowered, with_passes_built
from fusewright.driver.lowered import Lowered

CORES = len(os.sched_getaffinity(0))


def share_cores() -> None:
    """Tell the peers in all later processes how many compilers to start, and to cache."""
    # Inductor would otherwise start a pool of its own in each process of the warm-up.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = "1"
    os.environ.setdefault("QUACK_COMPILE_WORKERS", str(CORES))


def _whole(job: Job) -> Lowered:
    whole: Lowered = job.workload.ours.lower(*job.workload.inputs("meta"), target=job.target)
    return whole


def _build(job: Job) -> None:
    if job.workload.trains:
        with_passes_built(job)
        return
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


def compile_model(job: Job, skipped: Collection[str]) -> None:
    """Dynamo's work is not cached, so the process that is to time a model must call this."""
    args = job.workload.inputs(measure.DEVICE)
    peers = (peer for name, peer in job.peers().items() if peer.warm and name not in skipped)
    for contender in (job.workload.ours, *peers):
        contender.load()(*args)
        torch.cuda.empty_cache()


def _in_parallel(function: Callable[..., None], tasks: Sequence[tuple[Any, ...]]) -> int:
    """Each task is a job and any further arguments. Returns how many failed."""
    failures = 0
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        # Listed workloads take the longest to build, so they go first.
        ordered = sorted(tasks, key=lambda task: task[0].workload.case is not None)
        jobs = {pool.submit(function, *task): task[0] for task in ordered}
        for future in as_completed(jobs):
            if problem := future.exception():
                failures += 1
                print(f"{jobs[future].workload.label}: not warmed: {problem!r}", file=sys.stderr)
    return failures


def warm_ours(jobs: Sequence[Job], tune: bool) -> int:
    """This needs no GPU. Returns how many builds failed. Models build as they run."""
    tasks = [(job,) for job in jobs if not job.workload.is_model]
    return _in_parallel(_build_candidates if tune else _build, tasks)


def warm_peers(jobs: Sequence[Job], skipped: Collection[str]) -> None:
    """A peer that fails here is tried again when its turn comes to be timed."""
    tasks = [
        (job, name)
        for job in jobs
        for name, peer in job.peers().items()
        if peer.warm and name not in skipped and not job.workload.is_model
    ]
    _in_parallel(_call_peer, tasks)


def lower_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.workload.lowers_ahead:
            lowered(job)
