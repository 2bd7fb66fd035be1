"""`fusewright cache`."""

from __future__ import annotations

import datetime
import shutil
from pathlib import Path

from fusewright.ir.errors import FusewrightError
from fusewright.runtime import cache, records


def _counted(count: int, what: str) -> str:
    return f"{count} {what}{'s' * (count != 1)}"


def _length(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def summary() -> str:
    entries, tuned = cache.entries(), list(records.folder().glob("*/*.json"))
    return (
        f"{_counted(len(entries), 'kernel')} in {sum(map(_length, entries)) / 1e6:.1f} MB and "
        f"{_counted(len(tuned), 'tuning record')}, in {cache.cache_folder()}"
    )


def list_cache() -> int:
    for changed, entry in sorted((entry.stat().st_mtime, entry) for entry in cache.entries()):
        when = datetime.datetime.fromtimestamp(changed).isoformat(" ", "minutes")
        files = " ".join(sorted(path.name for path in entry.glob("kernel.*")))
        print(f"{entry.name}  {when}  {_length(entry) // 1000:5} kB  {files}")
    print(summary())
    return 0


def clear_cache(tuning: bool) -> int:
    entries, verdicts = cache.entries(), cache.cache_folder() / "checks"
    try:
        for folder in filter(Path.exists, [*entries, verdicts, *[records.folder()] * tuning]):
            shutil.rmtree(folder)
    except OSError as problem:
        raise FusewrightError(
            f"Cannot remove {problem.filename}: {problem.strerror}. Clear it as its owner."
        ) from None
    print(f"removed {_counted(len(entries), 'kernel')}, which leaves {summary()}")
    return 0
