"""Each workload's outcome, saved as soon as it is timed, so that a run that stops can go on."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.suite import Job


class Journal:
    """A file with a line for each outcome. Only runs with equal `conditions` share outcomes."""

    def __init__(self, path: Path, conditions: Mapping[str, Any]) -> None:
        self._path, self._conditions = path, conditions

    def add(self, job: Job, outcome: Any) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([self._conditions, job, outcome]) + "\n")

    def outcomes(self, jobs: Iterable[Job]) -> dict[Job, Any]:
        """The latest outcome of each of `jobs` that has one."""
        lines = map(json.loads, self._path.read_bytes().splitlines() if self._path.exists() else [])
        known = {Job(*job): outcome for own, job, outcome in lines if own == self._conditions}
        return {job: known[job] for job in jobs if job in known}
