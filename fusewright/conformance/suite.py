"""Build and run cases in other processes, so that a hang or a fault costs only one case."""

from __future__ import annotations

import fnmatch
import math
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import torch

from fusewright.conformance.case import Case
from fusewright.conformance.cases import CASES
from fusewright.conformance.isolation import Isolated, NoResult
from fusewright.driver import progress
from fusewright.driver.registry import REFERENCE, backend_for, device_of
from fusewright.driver.simulated import Simulated
from fusewright.ir.backend import UndeclaredOp
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import find_target
from fusewright.runtime.compiled import load
from fusewright.runtime.loader import target_name

FAILED = "FAILED"


@dataclass(frozen=True)
class Job:
    target: str = "sm90"
    backend: str | None = None
    save_to: Path | None = None
    load_from: Path | None = None


def gpu_target() -> str | None:
    return target_name(torch.device("cuda")) if torch.cuda.is_available() else None


def run_case(case: Case, job: Job) -> str:
    """Run one case, and return a phrase that says how far. A wrong result raises."""
    if job.backend == REFERENCE:
        if not case.reassociate:  # The reference rounds as the function is written.
            case.check(case.fused(REFERENCE), "cpu")
        case.check(Simulated(case.lower(job.target)), "cpu")
        return "passed on the CPU"
    if job.load_from:
        if gpu_target() is None:
            raise FusewrightError("There is no GPU to run built cases on. Use a machine with one.")
        op = load(job.load_from / f"{case.name}.fw")
    else:
        op = case.lower(job.target, job.backend).compile()
        if job.save_to:
            op.save(job.save_to / f"{case.name}.fw")
        elif device_of(backend_for(find_target(job.target), job.backend)) == "cpu":
            case.check(op, "cpu")
            return "passed on the CPU"
        if job.save_to or gpu_target() != job.target:
            return "compiled, not run"
    case.check(op, "cuda")
    return "passed on the GPU"


def _attempt(name: str, job: Job) -> tuple[str, str]:
    try:
        return run_case(CASES[name], job), ""
    except UndeclaredOp:
        return "skipped, since it needs an optional op", ""
    except (AssertionError, FusewrightError) as problem:
        return FAILED, str(problem) or traceback.format_exc()
    except Exception:
        return FAILED, traceback.format_exc()


def _attempt_in_worker(name: str, job: Job) -> tuple[str, str]:
    """Run a case in a worker: on one core, and with no progress bar to garble the report."""
    torch.set_num_threads(1)
    progress.PATIENCE = math.inf
    return _attempt(name, job)


def _in_process(process: Isolated, name: str, job: Job, seconds: float) -> tuple[str, str]:
    try:
        outcome, details = process.call(seconds, _attempt_in_worker, name, job)
    except NoResult as problem:
        return FAILED, str(problem)
    if outcome == FAILED:
        # A fault leaves the CUDA context unusable.
        process.close()
    return outcome, details


def select(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            raise FusewrightError(
                f"No case matches {pattern!r}. See `fusewright conformance --list`."
            )
    return [
        name for name in CASES if not patterns or any(fnmatch.fnmatch(name, p) for p in patterns)
    ]


def run_suite(
    names: Sequence[str], job: Job, processes: int, seconds: float
) -> Iterator[tuple[str, str, str]]:
    """Yield each case's name, outcome and details. With no `processes`, all run in this one."""
    if not processes:
        yield from ((name, *_attempt(name, job)) for name in names)
        return
    idle: SimpleQueue[Isolated] = SimpleQueue()

    def run(name: str) -> tuple[str, str, str]:
        process = idle.get()
        try:
            return name, *_in_process(process, name, job, seconds)
        finally:
            idle.put(process)

    everyone, pool = [Isolated() for _ in range(processes)], ThreadPoolExecutor(processes)
    for process in everyone:
        idle.put(process)
    try:
        yield from pool.map(run, names)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in everyone:
            process.interrupt()
        pool.shutdown()
        for process in everyone:
            process.close()
