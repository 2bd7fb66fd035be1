"""Tuning records on disk. They are a stored format, so a change needs a new version.

They lie in the cache's folder, as `tuning/<kernel's key>/<GPU>-<sizes>.json`. Each is a file of
its own that is replaced whole, so processes need no lock.
"""

from __future__ import annotations

import json
import re
import warnings
from pathlib import Path
from typing import Any

import msgspec

from fusewright.ir.errors import FusewrightError
from fusewright.ir.regions import Region
from fusewright.runtime.cache import cache_folder, replace_file
from fusewright.runtime.manifest_schema import Header, Limits

FORMAT = "fusewright-tuning"
VERSION = 2


class _Record(Header, kw_only=True, forbid_unknown_fields=True):
    """The fields that every version has. Their names are those in the file."""

    format: str = FORMAT
    gpu: str
    schedule: dict[str, Any]
    packed: list[bool]
    """For each of the kernel's accesses, whether the variant assumes a layout for it."""
    function: str
    """The name of the tuned function. This and the times of its calls are only for people."""
    microseconds: float
    untuned_microseconds: float


class _RecordV1(_Record, kw_only=True):
    min_rows: int
    max_rows: int | None

    @property
    def region(self) -> Region:
        return Region(m=(self.min_rows, self.max_rows))


class TuningRecord(_Record, kw_only=True):
    version: int = VERSION
    limits: Limits = msgspec.field(name="region")

    @property
    def region(self) -> Region:
        return Region(**self.limits)


Record = _RecordV1 | TuningRecord
_TYPE_OF_VERSION: dict[int, type[Record]] = {1: _RecordV1, 2: TuningRecord}


def folder() -> Path:
    return cache_folder() / "tuning"


def _parse(path: Path) -> Record:
    data = json.loads(path.read_bytes())
    header = msgspec.convert(data, Header)
    if header.format != FORMAT:
        raise ValueError("it is not a tuning record")
    if header.version not in _TYPE_OF_VERSION:
        raise ValueError(f"it has version {header.version}, and this release reads up to {VERSION}")
    record: Record = msgspec.convert(data, _TYPE_OF_VERSION[header.version])
    return record


def read(key: str) -> list[Record]:
    """One kernel's records. One that cannot be read only costs speed, so it gets a warning."""
    records = []
    for path in sorted((folder() / key).glob("*.json")):
        try:
            records.append(_parse(path))
        except (OSError, ValueError, RecursionError) as problem:
            warnings.warn(f"Ignoring {path}: {problem}. Tune again to replace it.", stacklevel=2)
    return records


def write(key: str, record: TuningRecord) -> None:
    others = (f"{name} {last}" for name, (_, last) in record.limits.items() if name != "m")
    words = record.gpu, str(record.region.m[1] or "any"), *others
    name = re.sub(r"\W+", "-", " ".join(words)).lower()
    path = folder() / key / f"{name}.json"
    try:
        replace_file(path, msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")
    except OSError as problem:
        raise FusewrightError(
            f"Cannot write the tuning record {path}: {problem.strerror or problem}. "
            "Free some space, or set FUSEWRIGHT_CACHE to a folder that you can write to."
        ) from problem
