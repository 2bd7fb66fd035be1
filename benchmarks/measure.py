"""One workload on the GPU: checked, and then raced against its peers or against itself, tuned."""

from __future__ import annotations

import importlib
import itertools
import statistics
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import block, experts, fp8, gemm, rows
from benchmarks.report import OURS
from benchmarks.workload import Function, Peer, Workload
from fusewright.driver.fused import Fused
from fusewright.driver.trials import Trials
from fusewright.runtime.timing import race, sets_to_exceed_cache

WORKLOADS = [*gemm.WORKLOADS, *fp8.WORKLOADS, *experts.WORKLOADS, *block.WORKLOADS, *rows.WORKLOADS]
TRITON = "our Triton backend"
COPY = "copy of as many bytes"
ROUNDS = 21
_CALLS_PER_GRAPH, _CALLS_PER_LATENCY_GRAPH = 8, 200


def _check(
    name: str, run: Function, oracle: Function, args: Sequence[Any], workload: Workload
) -> float:
    exact = oracle(*(a.double() if a.is_floating_point() else a for a in args))
    error = float((workload.view(run(*args)).double() - exact).norm() / exact.norm())
    if not error < workload.tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}")
    return error


def on_triton(workload: Workload) -> Fused:
    importlib.import_module("triton")
    return Fused(workload.ours._fn, replace(workload.ours._options, backend="triton"))


def _copier(traffic: int, sets: int) -> Function:
    """Reads half of `traffic` and writes the rest, in buffers that rotate as the inputs do."""
    sources = itertools.cycle([torch.randn(traffic // 8, device="cuda") for _ in range(sets)])
    return lambda *_: next(sources).clone()


def _rotating(workload: Workload) -> list[Sequence[Any]]:
    """Enough sets of inputs that none is still in the L2 when its turn comes again."""
    first = workload.inputs("cuda")
    length = sum(value.nbytes for value in first if isinstance(value, torch.Tensor))
    count = max(2, sets_to_exceed_cache(length)) if workload.exceed_cache else 1
    return [first, *(workload.inputs("cuda") for _ in range(count - 1))]


def _race(
    contenders: Mapping[str, Function], inputs: list[Sequence[Any]]
) -> dict[str, list[float]]:
    least = _CALLS_PER_GRAPH if len(inputs) > 1 else _CALLS_PER_LATENCY_GRAPH
    return race(contenders, inputs * -(-least // len(inputs)), ROUNDS)


def gain_of_tuning(workload: Workload) -> float:
    """The untuned time over the tuned one, in a race of its own. It leaves no records."""
    inputs = _rotating(workload)
    tuner = workload.ours.lower(*inputs[0])._tuner()
    list(tuner.race(torch.cuda.get_device_name(), Trials(inputs[0], {})))
    contenders = {"untuned": tuner.op({}), "tuned": tuner.op(tuner.winners)}
    _check("the tuned function", contenders["tuned"], workload.oracle, inputs[0], workload)
    untuned, tuned = map(statistics.median, _race(contenders, inputs).values())
    return round(untuned / tuned, 3)


def _entry(times: Sequence[float], ours: Sequence[float]) -> dict[str, Any]:
    ratios = [theirs / own for theirs, own in zip(times, ours, strict=True)]
    low, _, high = statistics.quantiles(ratios)
    return {
        "us": round(statistics.median(times), 2),
        "ratio": round(statistics.median(times) / statistics.median(ours), 3),
        "quartiles": [round(low, 3), round(high, 3)],
    }


def measure(workload: Workload, skipped: Collection[str]) -> dict[str, Any]:
    inputs = _rotating(workload)
    contenders = {OURS: workload.ours}
    error = _check(OURS, workload.ours, workload.oracle, inputs[0], workload)
    others = {**workload.peers, TRITON: Peer(lambda: on_triton(workload))}
    for name, peer in others.items():
        if name in skipped:
            continue
        try:
            contenders[name] = peer.load()
        except ImportError as problem:
            print(f"{name} is missing: {problem}", file=sys.stderr)
            continue
        _check(name, contenders[name], peer.oracle or workload.oracle, inputs[0], workload)
    if workload.traffic:
        contenders[COPY] = _copier(workload.traffic, len(inputs))
    times = _race(contenders, inputs)
    peers = {
        name: _entry(times[name], times[OURS]) if name in times else None
        for name in dict.fromkeys([*others, *contenders])
        if name != OURS
    }
    return {
        "label": workload.label,
        "us": round(statistics.median(times[OURS]), 2),
        "error": float(f"{error:.2e}"),
        "peers": peers,
    }


def by_number(number: int, tune: bool, skipped: Collection[str]) -> Any:
    """Of one of `WORKLOADS`, which cannot themselves be passed to another process."""
    return gain_of_tuning(WORKLOADS[number]) if tune else measure(WORKLOADS[number], skipped)
