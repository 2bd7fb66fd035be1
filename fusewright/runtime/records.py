"""Tuning records on disk. This is a stored format: a change needs a new version and a migration.

They lie in the cache's folder, as `tuning/<kernel's key>/<card>-<sizes>.json`. Each is a file of
its own that is replaced whole, so processes need no lock.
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
from fusewright.ir.regions import Region
from fusewright.runtime.cache import cache_folder, make_folder

FORMAT = "fusewright-tuning"
VERSION = 2


@dataclass(frozen=True)
class TuningRecord:
    gpu: str
    region: Region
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
    if (version := fields.pop("version", None)) not in range(1, VERSION + 1):
        raise ValueError(f"it has version {version}, and this release reads up to {VERSION}")
    if version < 2:
        fields["region"] = {"m": (fields.pop("min_rows"), fields.pop("max_rows"))}
    fields["region"] = Region.from_limits(fields["region"])
    match record := TuningRecord(**fields):
        case TuningRecord(str(), _, dict(), list()):
            return record
    raise ValueError("a field has the wrong type")


def read(key: str) -> list[TuningRecord]:
    """The narrowest come first. One that cannot be read only costs speed, and gets a warning."""
    records = []
    for path in sorted((folder() / key).glob("*.json")):
        try:
            records.append(_parse(path))
        except (
            OSError,
            ValueError,
            LookupError,
            AttributeError,
            TypeError,
            RecursionError,
        ) as problem:
            warnings.warn(f"Ignoring {path}: {problem}. Tune again to replace it.", stacklevel=2)
    return sorted(records, key=lambda record: -len(record.region.limits))


def write(key: str, record: TuningRecord) -> None:
    limits = record.region.limits
    others = (f"{name} {last}" for name, (_, last) in limits.items() if name != "m")
    words = record.gpu, str(record.region.m[1] or "any"), *others
    name = re.sub(r"\W+", "-", " ".join(words)).lower()
    path = folder() / key / f"{name}.json"
    content = {"format": FORMAT, "version": VERSION, **asdict(record), "region": limits}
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
