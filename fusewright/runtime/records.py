"""Tuning records on disk. This is a stored format: a change needs a new version and a migration.

They lie in the cache's folder, as `tuning/<kernel's key>/<card>-<rows>.json`. Each is a file of its
own that is replaced whole, so processes need no lock.
"""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fusewright.ir.errors import FusewrightError
from fusewright.runtime.cache import cache_folder, make_folder

FORMAT = "fusewright-tuning"
VERSION = 1


@dataclass(frozen=True)
class TuningRecord:
    gpu: str
    min_rows: int
    max_rows: int | None
    schedule: dict[str, Any]
    packed: list[bool]
    """For each of the kernel's edges, whether it moves in bulk."""
    function: str
    """This and the times of its calls are only for the reader."""
    microseconds: float
    untuned_microseconds: float


def folder() -> Path:
    return cache_folder() / "tuning"


def _parse(path: Path) -> TuningRecord:
    fields = json.loads(path.read_bytes())
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise ValueError("it is not a tuning record")
    if (version := fields.pop("version", None)) != VERSION:
        raise ValueError(f"it has version {version}, and this release reads {VERSION}")
    match record := TuningRecord(**fields):
        case TuningRecord(str(), int(), int() | None, dict(), list()):
            return record
    raise ValueError("a field has the wrong type")


def read(key: str) -> list[TuningRecord]:
    """A record that cannot be read only costs speed, so it is passed over with a warning."""
    records = []
    for path in sorted((folder() / key).glob("*.json")):
        try:
            records.append(_parse(path))
        except (OSError, ValueError, TypeError, RecursionError) as problem:
            warnings.warn(f"Ignoring {path}: {problem}. Tune again to replace it.", stacklevel=2)
    return records


def write(key: str, record: TuningRecord) -> None:
    name = re.sub(r"\W+", "-", f"{record.gpu} {record.max_rows or 'any'}").lower()
    path = folder() / key / f"{name}.json"
    content = {"format": FORMAT, "version": VERSION, **asdict(record)}
    try:
        make_folder(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            Path(scratch, name).replace(path)
    except OSError as problem:
        raise FusewrightError(
            f"Cannot write the tuning record {path}: {problem.strerror or problem}. "
            "Free some space, or set FUSEWRIGHT_CACHE to a folder that you can write to."
        ) from problem
