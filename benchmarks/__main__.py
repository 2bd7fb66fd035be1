"""Check and time workloads beside their peers, and update their rows in the card's JSON file."""

from __future__ import annotations

import argparse
import datetime
import importlib.metadata
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import TRITON, WORKLOADS, by_number, on_triton
from benchmarks.report import RESULTS, VERSION, tables
from benchmarks.workload import Workload
from fusewright.conformance.isolation import NoResult, isolated
from fusewright.conformance.suite import gpu_target
from fusewright.ir.target import TARGETS

_UNPROVEN_SECONDS = 900
"""For each workload on a GPU where our kernels have never run, and so might hang."""
_ROWS = list(dict.fromkeys(workload.row for workload in WORKLOADS))
_PACKAGES = (
    "torch",
    "triton",
    "nvidia-cublas",
    "quack-kernels",
    "sgl-deep-gemm",
    "nvidia-cutlass-dsl",
)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS)
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--tune", action="store_true", help="measure what tuning gains instead")
    parser.add_argument("--build", action="store_true", help="only fill the cache; needs no GPU")
    parser.add_argument("--target", choices=TARGETS, help="for --build; default: the GPU, or sm90")
    parser.add_argument(
        "--timeout",
        type=float,
        help="seconds for each workload, in a process of its own; "
        f"default: {_UNPROVEN_SECONDS}, but on Hopper one process and no limit",
    )
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--commit", help="to record, where this is not a git checkout")
    return parser


def _build(chosen: Sequence[Workload], options: argparse.Namespace) -> None:
    target = options.target or gpu_target()
    for workload in chosen:
        lowered = workload.ours.lower(*workload.inputs("meta"), target=target)
        lowered.compile_candidates() if options.tune else lowered.compile()
    if not (options.build or options.tune or TRITON in options.skip) and _version("triton"):
        planned = [on_triton(w).lower(*w.inputs("meta"), target=target) for w in chosen]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: each.compile(), planned))


def _outcomes(workloads: Sequence[Workload], options: argparse.Namespace) -> dict[str, Any]:
    """By label, of those that finish."""
    proven = TARGETS[gpu_target() or "sm90"].proven
    seconds, found = options.timeout or (None if proven else _UNPROVEN_SECONDS), {}
    for workload in workloads:
        job = WORKLOADS.index(workload), options.tune, options.skip
        try:
            found[workload.label] = (
                isolated(seconds, by_number, *job) if seconds else by_number(*job)
            )
        except NoResult as problem:
            print(f"{workload.label}: {problem}", file=sys.stderr)
    return found


def main() -> None:
    options = _parser().parse_args()
    if not options.build and not torch.cuda.is_available():
        raise SystemExit("There is no GPU to time. `--build` compiles for a machine that has one.")
    chosen = [workload for workload in WORKLOADS if workload.row in options.rows]
    _build(chosen, options)
    if options.build:
        return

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
    unfinished = []
    for row, group in itertools.groupby(chosen, lambda workload: workload.row):
        print(row, file=sys.stderr, flush=True)
        workloads = list(group)
        if len(found := _outcomes(workloads, options)) < len(workloads):
            unfinished.append(row)
            continue
        table, measured = "rows", {**run, "workloads": list(found.values())}
        if options.tune:
            table, measured = "tuning", {**run, "gains": found}
        elif row == "gated":
            printed = _output(sys.executable, "-m", "benchmarks.latency")
            measured["latency"] = json.loads(printed.splitlines()[-1])
        known = {**results.get(table, {}), row: measured}
        results[table] = {name: known[name] for name in _ROWS if name in known}
        path.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results))
    if unfinished:
        raise SystemExit(
            f"These rows did not finish, and are not recorded: {', '.join(unfinished)}."
        )


if __name__ == "__main__":
    main()
