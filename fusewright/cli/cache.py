"""`fusewright cache`."""

from __future__ import annotations

import contextlib
import datetime
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from fusewright.driver.pool import batch
from fusewright.ir.errors import FusewrightError
from fusewright.runtime import cache, first_use, records


def _counted(count: int, what: str) -> str:
    return f"1 {what}" if count == 1 else f"{count} {what}s"


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        if isinstance(problem, BrokenPipeError):
            raise
        raise FusewrightError(
            f"Cannot read {problem.filename}: {problem.strerror}. Set FUSEWRIGHT_CACHE to a "
            "folder of your own."
        ) from None


def _entries() -> list[Path]:
    """A cache that cannot be read is an error, and must not pass for an empty one."""
    with contextlib.suppress(FileNotFoundError):
        os.listdir(cache.cache_folder())
    return cache.entries()


@_reading()
def summary() -> str:
    entries, tuned = _entries(), list(records.folder().glob("*/*.json"))
    return (
        f"{_counted(len(entries), 'kernel')} in {sum(map(_bytes_in, entries)) / 1e6:.1f} MB and "
        f"{_counted(len(tuned), 'tuning record')}, in {cache.cache_folder()}"
    )


@_reading()
def list_cache() -> int:
    for changed, entry in sorted((entry.stat().st_mtime, entry) for entry in _entries()):
        when = datetime.datetime.fromtimestamp(changed).isoformat(" ", "minutes")
        files = " ".join(sorted(path.name for path in entry.glob("kernel.*")))
        print(f"{entry.name}  {when}  {_bytes_in(entry) // 1000:5} kB  {files}")
    print(summary())
    return 0


@_reading()
def clear_cache(tuning: bool) -> int:
    entries = _entries()
    folders = [*entries, first_use.folder(), batch.folder()]
    if tuning:
        folders.append(records.folder())
    try:
        for folder in filter(Path.exists, folders):
            shutil.rmtree(folder)
    except OSError as problem:
        raise FusewrightError(
            f"Cannot remove {problem.filename}: {problem.strerror}. Clear it as its owner."
        ) from None
    print(f"removed {_counted(len(entries), 'kernel')}, which leaves {summary()}")
    return 0
