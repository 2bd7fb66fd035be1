"""Check and time workloads beside their peers, and update their rows in the card's JSON file."""

from __future__ import annotations

import argparse
import datetime
import importlib.metadata
import itertools
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import block, experts, fp8, gemm, rows
from benchmarks.report import OURS, RESULTS, VERSION, tables
from benchmarks.workload import Function, Peer, Workload
from fusewright.conformance.suite import gpu_target
from fusewright.driver.fused import Fused
from fusewright.driver.trials import Trials
from fusewright.runtime.timing import race, sets_to_exceed_cache

WORKLOADS = [*gemm.WORKLOADS, *fp8.WORKLOADS, *experts.WORKLOADS, *block.WORKLOADS, *rows.WORKLOADS]
TRITON = "our Triton backend"
COPY = "copy of as many bytes"
ROUNDS = 21
_CALLS_PER_GRAPH, _CALLS_PER_LATENCY_GRAPH = 8, 200
_PACKAGES = (
    "torch",
    "triton",
    "nvidia-cublas",
    "quack-kernels",
    "sgl-deep-gemm",
    "nvidia-cutlass-dsl",
)


def _check(
    name: str, run: Function, oracle: Function, args: Sequence[Any], workload: Workload
) -> float:
    exact = oracle(*(a.double() if a.is_floating_point() else a for a in args))
    error = float((workload.view(run(*args)).double() - exact).norm() / exact.norm())
    if not error < workload.tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}")
    return error


def _on_triton(workload: Workload) -> Fused:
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


def _gain_of_tuning(workload: Workload) -> float:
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


def _measure(workload: Workload, skipped: Collection[str]) -> dict[str, Any]:
    inputs = _rotating(workload)
    contenders = {OURS: workload.ours}
    error = _check(OURS, workload.ours, workload.oracle, inputs[0], workload)
    others = {**workload.peers, TRITON: Peer(lambda: _on_triton(workload))}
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


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main() -> None:
    names = list(dict.fromkeys(workload.row for workload in WORKLOADS))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--tune", action="store_true", help="measure what tuning gains instead")
    parser.add_argument("--build", action="store_true", help="only fill the cache; needs no GPU")
    parser.add_argument("--target", help="to build for; by default the local GPU, or else sm90")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--commit", help="to record, where this is not a git checkout")
    options = parser.parse_args()

    chosen = [workload for workload in WORKLOADS if workload.row in options.rows]
    if not options.build and not torch.cuda.is_available():
        raise SystemExit("There is no GPU to time. `--build` compiles for a machine that has one.")
    target = options.target or gpu_target()
    for workload in chosen:
        lowered = workload.ours.lower(*workload.inputs("meta"), target=target)
        lowered.compile_candidates() if options.tune else lowered.compile()
    if options.build:
        return
    if TRITON not in options.skip and _version("triton"):
        with ThreadPoolExecutor() as pool:
            planned = [_on_triton(w).lower(*w.inputs("meta"), target=target) for w in chosen]
            list(pool.map(lambda each: each.compile(), planned))

    card = torch.cuda.get_device_name()
    path = options.output / (re.sub(r"\W+", "-", card).lower() + ".json")
    options.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"version": VERSION, "card": card, "rows": {}}
    if path.exists():
        results = json.loads(path.read_bytes())
    run = {
        "commit": options.commit or _output("git", "describe", "--always", "--dirty"),
        "date": datetime.date.today().isoformat(),
        "packages": {name: version for name in _PACKAGES if (version := _version(name))},
    }
    for row, workloads in itertools.groupby(chosen, lambda workload: workload.row):
        print(row, file=sys.stderr, flush=True)
        if options.tune:
            gains = {w.label: _gain_of_tuning(w) for w in workloads}
            results.setdefault("tuning", {})[row] = {**run, "gains": gains}
        else:
            measured = {**run, "workloads": [_measure(w, options.skip) for w in workloads]}
            if row == "gated":
                printed = _output(sys.executable, "-m", "benchmarks.latency")
                measured["latency"] = json.loads(printed.splitlines()[-1])
            known = {**results["rows"], row: measured}
            results["rows"] = {name: known[name] for name in names if name in known}
        path.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results))


if __name__ == "__main__":
    main()
