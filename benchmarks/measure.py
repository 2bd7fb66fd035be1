"""One workload on the GPU: checked, and then raced against its peers or against itself, tuned."""

from __future__ import annotations

import gc
import itertools
import math
import statistics
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from benchmarks.check import errors, result_of
from benchmarks.programs import Program
from benchmarks.report import OURS
from benchmarks.scores import COPIED_FROM
from benchmarks.shapes import Case
from benchmarks.suite import Job, estimated_seconds, lowered, with_passes_built
from benchmarks.workload import Function, Peer, Workload, with_gradients
from fusewright.driver.benchmark_inputs import BenchmarkInputs
from fusewright.runtime.timing import race, sets_to_exceed_cache

DEVICE = "cuda"
COPY = "copy of as many bytes"
ROUNDS, _FEWEST_ROUNDS = 21, 5
_CALLS_PER_GRAPH, _CALLS_PER_LATENCY_GRAPH = 8, 200
_MOST_SETS = 256

_GRAPH_SECONDS, _CONTENDER_SECONDS = 1e-3, 0.1
"""In a drawn row, the least that a graph should take, and the most that all its rounds should."""
_LAUNCH_SECONDS, _FLOPS, _BYTES_PER_SECOND = 2e-6, 7e14, 3e12
"""Roughly an H100's. They only decide how many calls are timed."""


class WrongResult(Exception):
    """Of ours."""


class PeerFault(Exception):
    """The peer that is its argument broke the CUDA context, so this process can time no more."""


def _require_right(error: float, workload: Workload) -> None:
    if not error < workload.tolerance:
        raise WrongResult(f"OUR RESULT IS WRONG: its relative error is {error:.2e}")


def _copier(traffic: int, sets: int) -> Function:
    """Reads half of `traffic` and writes the rest, in buffers that rotate as the inputs do."""
    sources = itertools.cycle([torch.randn(traffic // 8, device=DEVICE) for _ in range(sets)])
    return lambda *_: next(sources).clone()


def _length(args: Sequence[torch.Tensor]) -> int:
    return sum(value.nbytes for value in args)


def _rotating(workload: Workload) -> list[Sequence[Any]]:
    """Enough sets of inputs that none is still in the L2 when its turn comes again."""
    first = workload.inputs(DEVICE)
    if workload.is_model:  # Its weights are larger than the L2.
        return [first]
    count = min(sets_to_exceed_cache(_length(first)), _MOST_SETS)
    if not workload.case:
        count = max(2, count) if workload.exceed_cache else 1
    return [first, *(workload.inputs(DEVICE) for _ in range(count - 1))]


def _race(
    workload: Workload,
    contenders: Mapping[str, Function],
    inputs: list[Sequence[Any]],
    estimate: float | None = None,
) -> dict[str, list[float]]:
    """`estimate` is our expected time, so that a case far above its floor gets fewer rounds."""
    if workload.is_model:
        return race(contenders, inputs, ROUNDS)
    if not (case := workload.case):
        least = _CALLS_PER_GRAPH if len(inputs) > 1 else _CALLS_PER_LATENCY_GRAPH
        return race(contenders, inputs * math.ceil(least / len(inputs)), ROUNDS)
    arithmetic = 2 * case.m * case.n * case.k / _FLOPS if isinstance(case, Case) else 0
    seconds = max(_LAUNCH_SECONDS, arithmetic, _length(inputs[0]) / _BYTES_PER_SECOND)
    calls = inputs * math.ceil(_GRAPH_SECONDS / (seconds * len(inputs)))
    affordable = int(_CONTENDER_SECONDS / (max(seconds, estimate or 0) * len(calls)))
    return race(contenders, calls, min(max(affordable, _FEWEST_ROUNDS), ROUNDS))


def _without_a_graph(run: Function, inputs: list[Sequence[Any]]) -> list[float]:
    """Microseconds for a call in each round, with the host's time."""
    times = []
    for _ in range(_FEWEST_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for args in inputs * _CALLS_PER_GRAPH:
            run(*args)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / (len(inputs) * _CALLS_PER_GRAPH))
    return times


def gain_of_tuning(job: Job) -> float:
    """The untuned time over the tuned one, in a race of its own. It leaves no records."""
    workload = job.workload
    inputs = _rotating(workload)
    tuner = workload.ours.lower(*inputs[0])._tuner()
    list(tuner.measure(torch.cuda.get_device_name(), BenchmarkInputs(inputs[0], {})))
    contenders = {"untuned": tuner.op({}), "tuned": tuner.op(tuner.winners)}
    result = {OURS: contenders["tuned"](*inputs[0])}
    _require_right(errors(workload, inputs[0], workload.oracle, result)[OURS], workload)
    untuned, tuned = map(statistics.median, _race(workload, contenders, inputs).values())
    return round(untuned / tuned, 3)


def _missing(name: str, workload: Workload, why: object) -> None:
    print(f"{workload.label}: {name} is missing: {why}", file=sys.stderr)


def _checked(
    workload: Workload, ours: Function, peers: Mapping[str, Peer], args: Sequence[Any]
) -> tuple[dict[str, Function], float]:
    """Ours with the peers that run and are right, and our error."""
    contenders = {OURS: ours}
    by_oracle = {workload.oracle: {OURS: result_of(ours, workload, args)}}
    torch.cuda.synchronize()
    for name, peer in peers.items():
        try:
            run = peer.load()
            result = result_of(run, workload, args)
            torch.cuda.synchronize()
        except Exception as problem:
            _missing(name, workload, f"{type(problem).__name__}: {problem}")
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise PeerFault(name) from None
        else:
            contenders[name] = run
            by_oracle.setdefault(peer.oracle or workload.oracle, {})[name] = result

    found: dict[str, float] = {}
    for oracle, results in by_oracle.items():
        found |= errors(workload, args, oracle, results)
    _require_right(error := found.pop(OURS), workload)
    for name, theirs in found.items():
        if not theirs < (peers[name].tolerance or workload.tolerance):
            _missing(name, workload, f"its relative error is {theirs:.2e}")
            del contenders[name]
    return contenders, error


def _entry(times: Sequence[float], ours: Sequence[float]) -> dict[str, Any]:
    ratios = [theirs / own for theirs, own in zip(times, ours, strict=True)]
    low, _, high = statistics.quantiles(ratios)
    return {
        "us": round(statistics.median(times), 2),
        "ratio": round(statistics.median(times) / statistics.median(ours), 3),
        "quartiles": [round(low, 3), round(high, 3)],
    }


def _drawn_entry(
    workload: Workload, medians: Mapping[str, float], estimate: float | None
) -> dict[str, Any]:
    """What a case was, and what was timed for it besides the contenders."""
    if isinstance(case := workload.case, Case):
        shape = [case.m, case.n, case.k]
        return {"shape": shape, "epilogue": case.epilogue, "layer": str(case.layer)}
    assert case is not None
    return {
        "label": workload.label,
        "kind": case.kind,
        "bytes": workload.traffic,
        "copy_us": medians.get(COPY),
        "model_us": None if estimate is None else round(estimate * 1e6, 3),
    }


def _peak_bytes(contenders: Mapping[str, Function], args: Sequence[Any]) -> dict[str, int]:
    """The most that each allocates during a call, its results included."""
    peaks, results = {}, []
    for name, run in contenders.items():
        # What is freed during the call would hide some of its memory. So garbage goes first, and
        # earlier results stay, since autograd's thread may let go of them at any time.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results.append(run(*args))
        peaks[name] = torch.cuda.max_memory_allocated() - before
    return peaks


def _ours(job: Job) -> Any:
    workload = job.workload
    if workload.lowers_ahead:
        return lowered(job).compile()
    return workload.ours.load() if workload.is_model else with_gradients(with_passes_built(job))


def measure(job: Job, skipped: Collection[str]) -> dict[str, Any]:
    """The workload's entry in the results. A peer that is skipped, fails or is wrong has None."""
    workload, peers = job.workload, job.peers()
    inputs = _rotating(workload)
    wanted = {name: peer for name, peer in peers.items() if name not in skipped}
    contenders, error = _checked(workload, _ours(job), wanted, inputs[0])
    for name, args in itertools.product(contenders.keys() & peers, inputs):
        if peers[name].repacks:
            contenders[name](*args)
    is_program = isinstance(workload.case, Program)
    if workload.traffic and (workload.traffic > COPIED_FROM or not is_program):
        contenders[COPY] = _copier(workload.traffic, len(inputs))
    estimate = estimated_seconds(job) if is_program else None
    apart = {name for name in contenders.keys() & peers if peers[name].synchronises}
    graphed = {name: run for name, run in contenders.items() if name not in apart}
    times = _race(workload, graphed, inputs, estimate)
    times |= {name: _without_a_graph(contenders[name], inputs) for name in apart}
    error = float(f"{error:.2e}")
    if workload.case:
        medians = {name: round(statistics.median(each), 3) for name, each in times.items()}
        return {
            **_drawn_entry(workload, medians, estimate),
            "us": medians[OURS],
            "error": error,
            "peers": {name: medians.get(name) for name in peers},
            **({} if workload.lowers_ahead else {"peak_bytes": _peak_bytes(contenders, inputs[0])}),
        }
    others = [name for name in dict.fromkeys([*peers, *contenders]) if name != OURS]
    return {
        "label": workload.label,
        "us": round(statistics.median(times[OURS]), 2),
        "error": error,
        "peers": {
            name: _entry(times[name], times[OURS]) if name in times else None for name in others
        },
    }
