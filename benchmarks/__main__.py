"""Check and time workloads beside their peers, and update their rows in the card's JSON file."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import math
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import scores
from benchmarks.journal import Journal
from benchmarks.measure import PeerFault, gain_of_tuning, measure
from benchmarks.report import RESULTS, VERSION, as_json, tables
from benchmarks.suite import DRAWN_ROWS, LISTED_ROWS, ROWS, Job, workloads
from benchmarks.timing_process import TimingProcess
from benchmarks.warm_up import (
    CORES,
    compile_model,
    lower_all,
    share_cores,
    warm_models,
    warm_ours,
    warm_peers,
)
from fusewright.conformance.suite import gpu_target
from fusewright.ir.target import TARGETS

_DRAWN_SECONDS, _LISTED_SECONDS = 60, 900
"""The time limits of a workload. QuACK tunes itself for minutes in some listed rows."""
_FAILURES_TO_GIVE_UP = 3
_MOST_MODELS = 11
"""So many fit the memory of an H100 together."""
_PACKAGES = (
    "torch",
    "triton",
    "nvidia-cublas",
    "quack-kernels",
    "sgl-deep-gemm",
    "flash-attn-4",
    "humming-kernels",
    "liger-kernel",
    "transformers",
    "nvidia-cutlass-dsl",
)
_START = time.monotonic()


def _say(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="default: all")
    parser.add_argument("--seed", type=int, help="that draws the cases; default: a new one")
    parser.add_argument(
        "--cases", type=int, metavar="N", help="only the first N of each row, saved under partial/"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the cases that an equal run has timed"
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--tune", action="store_true", help="measure what tuning gains instead")
    parser.add_argument("--build", action="store_true", help="only fill the cache; needs no GPU")
    parser.add_argument("--target", choices=TARGETS, help="for --build; default: the GPU, or sm90")
    parser.add_argument(
        "--timeout",
        type=float,
        help=f"seconds for each workload; default: {_DRAWN_SECONDS} for a drawn forward "
        f"function, or else {_LISTED_SECONDS}",
    )
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--commit", help="to record, where this is not a git checkout")
    options = parser.parse_args(argv)
    options.rows = options.rows or (LISTED_ROWS if options.tune else ROWS)
    if options.tune and not set(options.rows) <= set(LISTED_ROWS):
        parser.error(f"--tune takes only the listed rows: {', '.join(LISTED_ROWS)}")
    if options.cases is not None and options.cases < 1:
        parser.error("--cases must be at least 1")
    if options.seed is None:
        if options.resume:
            parser.error("--resume needs the --seed that the earlier run printed")
        options.seed = random.randrange(1_000_000)
    return options


def _outcome(job: Job, process: TimingProcess, options: argparse.Namespace) -> Any:
    is_quick = job.workload.case and job.workload.lowers_ahead
    seconds = options.timeout or (_DRAWN_SECONDS if is_quick else _LISTED_SECONDS)
    if options.tune:
        return process.call(seconds, gain_of_tuning, job)
    skipped = list(options.skip)
    while True:
        try:
            return process.call(seconds, measure, job, skipped)
        except PeerFault as fault:
            skipped += fault.args


def _with_own_processes(
    jobs: Sequence[Job], options: argparse.Namespace
) -> Iterator[tuple[Job, TimingProcess]]:
    """Dynamo traces models side by side, each in the process that then times it alone."""
    waves = math.ceil(len(jobs) / min(CORES, _MOST_MODELS))
    for wave in range(waves):
        own = {job: TimingProcess() for job in jobs[wave::waves]}
        with contextlib.ExitStack() as stack:
            with ThreadPoolExecutor(len(own)) as threads:
                for job, process in own.items():
                    stack.callback(process.close)
                    threads.submit(process.call, _LISTED_SECONDS, compile_model, job, options.skip)
            for job, process in own.items():
                yield job, process
                process.close()


def _outcomes(
    jobs: Sequence[Job], process: TimingProcess, options: argparse.Namespace
) -> Iterator[tuple[Job, Any]]:
    """Of the jobs that finish."""
    failures = 0
    are_models = any(job.workload.is_model for job in jobs)
    for job, own in (
        _with_own_processes(jobs, options) if are_models else ((x, process) for x in jobs)
    ):
        try:
            yield job, _outcome(job, own, options)
        except Exception as problem:
            _say(f"FAILED: {job.row}, {job.workload.label}: {problem!r}")
            failures += 1
            if failures == _FAILURES_TO_GIVE_UP:
                break


def _figures(row: str, found: dict[Job, Any], options: argparse.Namespace) -> tuple[str, Any]:
    """The row's table in the results, and what it holds there."""
    if options.tune:
        return "tuning", {"gains": {job.workload.label: gain for job, gain in found.items()}}
    if row in DRAWN_ROWS:
        return "drawn", {"seed": options.seed, "cases": list(found.values())}
    for workload in found.values():
        workload["peers"] = {p: e for p, e in workload["peers"].items() if p not in options.skip}
    figures: dict[str, Any] = {"workloads": list(found.values())}
    if row == "gated" and not options.cases:
        try:
            printed = _output(sys.executable, "-m", "benchmarks.latency")
            figures["latency"] = json.loads(printed.splitlines()[-1])
        except subprocess.CalledProcessError as problem:
            _say(f"FAILED: the host's times: {problem}")
    return "rows", figures


def _file_of(card: str, folder: Path, suffix: str) -> Path:
    return folder / (re.sub(r"\W+", "-", card).lower() + suffix)


def _record(folder: Path, card: str, table: str, row: str, measured: Any) -> None:
    path = _file_of(card, folder, ".json")
    results: dict[str, Any] = {"version": VERSION, "card": card, "rows": {}}
    if path.exists():
        results = json.loads(path.read_bytes())
    known = {**results.get(table, {}), row: measured}
    results[table] = {name: known[name] for name in ROWS if name in known}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(as_json(results))


def _warm_up(jobs: Sequence[Job], process: TimingProcess, options: argparse.Namespace) -> None:
    share_cores()
    process.begin(lower_all, jobs)
    warm_ours(jobs, options.tune)
    _say("built our kernels")
    if not options.tune:
        warm_peers(jobs, options.skip)
        warm_models(jobs, options.skip)
        _say("built the peers' kernels")


def _run(rows: dict[str, list[Job]], process: TimingProcess, options: argparse.Namespace) -> None:
    card, partial = torch.cuda.get_device_name(), options.output / "partial"
    run = {
        "commit": options.commit or _output("git", "describe", "--always", "--dirty"),
        "date": datetime.date.today().isoformat(),
        "packages": {name: version for name in _PACKAGES if (version := _version(name))},
    }
    conditions = {**run, "date": None, "skip": sorted(options.skip), "tune": options.tune}
    journal = Journal(_file_of(card, partial, ".jsonl"), conditions)
    everything = [job for jobs in rows.values() for job in jobs]
    timed = journal.outcomes(everything) if options.resume else {}
    if options.resume:
        _say(f"kept {len(timed)} of {len(everything)} cases from earlier runs")
    _warm_up([job for job in everything if job not in timed], process, options)

    shown: dict[str, Any] = {"card": card, "rows": {}}
    unfinished = []
    for row, jobs in rows.items():
        for job, outcome in _outcomes([job for job in jobs if job not in timed], process, options):
            journal.add(job, outcome)
            timed[job] = outcome
        found = {job: timed[job] for job in jobs if job in timed}
        if len(found) < len(jobs):
            unfinished.append(row)
        if not found:
            continue
        table, figures = _figures(row, found, options)
        measured = shown.setdefault(table, {})[row] = {**run, **figures}
        is_whole = not options.cases and row not in unfinished
        _record(options.output if is_whole else partial, card, table, row, measured)
        score = scores.score(figures.get("cases", ()))
        _say(
            f"timed {row}" + (f": mean {score.mean:.3f}, worst {score.worst:.3f}" if score else "")
        )
    print(tables(shown))
    if unfinished:
        raise SystemExit(
            f"These rows did not finish, and are not recorded: {', '.join(unfinished)}. "
            f"Add `--resume --seed {options.seed}` to time only the cases that are missing."
        )


def main(argv: Sequence[str] | None = None) -> None:
    options = _options(argv)
    if not options.build and not torch.cuda.is_available():
        raise SystemExit("There is no GPU to time. `--build` compiles for a machine that has one.")
    target, seed = options.target or gpu_target(), options.seed
    rows = {
        row: [Job(row, seed, n, target) for n in range(len(workloads(row, seed)[: options.cases]))]
        for row in options.rows
    }
    _say(f"seed {seed}")
    if not options.build:
        with contextlib.closing(TimingProcess()) as process:
            _run(rows, process, options)
    elif failures := warm_ours([job for jobs in rows.values() for job in jobs], options.tune):
        raise SystemExit(f"{failures} workloads could not be built.")


if __name__ == "__main__":
    main()
