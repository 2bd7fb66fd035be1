"""How many builds may run at once: in this process, and among all that share its cache."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from fusewright.ir.errors import FusewrightError

VARIABLE = "FUSEWRIGHT_BUILD_JOBS"
_BYTES_FOR_A_BUILD = 1 << 30
_ROOT = Path("/")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in either version of cgroups."""
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_ROOT / "sys/fs/cgroup" / controllers / g for g in (own, *own.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(*files: Path) -> list[int]:
    """A missing file, and the "max" or -1 that stands for no limit, give none."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                yield math.ceil(quota / period)


def _free_bytes() -> Iterator[int]:
    for kilobytes in re.findall(r"MemAvailable: *(\d+)", _text(_ROOT / "proc/meminfo")):
        yield int(kilobytes) * 1024
    for group in _cgroups("memory"):
        names = "max", "current", "limit_in_bytes", "usage_in_bytes"
        match _numbers(*(group / f"memory.{name}" for name in names)):
            case [limit, used]:
                # Usage counts cached files, which the kernel gives up on demand.
                stat = dict(re.findall(r"(\w+) (\d+)", _text(group / "memory.stat")))
                kinds = "active_file", "inactive_file"
                cached = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)
                yield limit - used + cached


def job_limit() -> int:
    """Zero means that the caller builds in its own process."""
    if chosen := os.environ.get(VARIABLE):
        if not chosen.isdecimal():
            raise FusewrightError(
                f"{VARIABLE} is {chosen!r}. Set it to the number of kernels to build at once, or "
                "to 0 to build them in this process."
            )
        return int(chosen)
    by_memory = (free // _BYTES_FOR_A_BUILD for free in _free_bytes())
    return max(1, min([len(os.sched_getaffinity(0)), *_cpu_quotas(), *by_memory]))


class Slots:
    """A lock file for each build that may run.

    They are named after cores, so processes that are pinned apart do not wait for each other.
    """

    def __init__(self, folder: Path, count: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        numbers = cores[:count] if count <= len(cores) else range(count)
        self._locks = [FileLock(folder / f"{platform.node()}-{n}.lock") for n in numbers]

    def take(self) -> BaseFileLock | None:
        """One that the caller now holds and must release, or None if all are in use."""
        for lock in self._locks:
            if not lock.is_locked:
                with contextlib.suppress(Timeout):
                    lock.acquire(blocking=False)
                    return lock
        return None

    def release(self) -> None:
        for lock in self._locks:
            lock.release()
