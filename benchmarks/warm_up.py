"""Filling the contenders' caches ahead of the timing, in a process for each core."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks import gemm, measure
from benchmarks.report import OURS
from benchmarks.suite import Job, lowered, with_passes_built, workloads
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


def _warm_model(job: Job, name: str) -> None:
    """One process at a time measures Inductor's candidates, so that its choices are sound."""
    contender = {OURS: job.workload.ours, **job.peers()}[name]
    alone = FileLock(Path(tempfile.gettempdir(), f"fusewright-benchmark-{os.getppid()}.lock"))
    try:
        with mock.patch.object(benchmarker, "benchmark_gpu", alone(benchmarker.benchmark_gpu)):
            contender.load()(*job.workload.inputs(measure.DEVICE))
    finally:
        del contender
        workloads.cache_clear()  # They hold the weights.
        torch.compiler.reset()
        gc.collect()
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
    """This needs no GPU. Returns how many builds failed. `warm_models` builds for models."""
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


def warm_models(jobs: Sequence[Job], skipped: Collection[str]) -> None:
    """Slow compilers go first. The models are shuffled, since few of the largest fit together."""
    models = [job for job in jobs if job.workload.is_model]
    random.Random(0).shuffle(models)
    names = dict.fromkeys(name for job in models for name in (*reversed(job.peers()), OURS))
    _in_parallel(_warm_model, [(job, x) for x in names if x not in skipped for job in models])


def lower_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.workload.lowers_ahead:
            lowered(job)
