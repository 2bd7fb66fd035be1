"""Built kernels on disk, shared between processes and portable between machines.

An entry is a folder named by its key. Its record is written last and holds the library's hash, so
a half-written or damaged entry is never taken for a good one.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fusewright.ir.errors import FusewrightError

_VERSION = 1


@dataclass(frozen=True)
class Recipe:
    source: str
    suffix: str
    fingerprint: str
    toolchain: str | None
    """Not part of the key, so that a machine without a compiler finds the same entries."""
    build: Callable[[Path, Path], None]

    @property
    def key(self) -> str:
        return digest(f"{_VERSION}\n{self.fingerprint}\n{self.source}".encode())[:32]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSEWRIGHT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusewright"


def _usable(entry: Path, toolchain: str | None) -> bool:
    try:
        record = json.loads((entry / "entry.json").read_bytes())
        intact = record["sha256"] == digest((entry / "kernel.so").read_bytes())
        return bool(intact and toolchain in (None, record["toolchain"]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _fill(entry: Path, recipe: Recipe) -> None:
    with tempfile.TemporaryDirectory(dir=entry) as scratch:
        source, library, record = (
            Path(scratch, name) for name in (f"kernel{recipe.suffix}", "kernel.so", "entry.json")
        )
        source.write_text(recipe.source, encoding="utf-8")
        recipe.build(source.replace(entry / source.name), library)
        facts = {"sha256": digest(library.read_bytes()), "toolchain": recipe.toolchain}
        record.write_text(json.dumps(facts))
        library.replace(entry / library.name)
        record.replace(entry / record.name)


def fetch(recipe: Recipe) -> Path:
    """The library for `recipe`, built now if no process has built it yet."""
    root = cache_folder()
    entry = root / recipe.key
    if not _usable(entry, recipe.toolchain):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.mkdir(exist_ok=True)
            with FileLock(entry / "lock"):
                if not _usable(entry, recipe.toolchain):
                    _fill(entry, recipe)
        except OSError as problem:
            raise FusewrightError(
                f"Cannot write to the kernel cache in {root}: {problem.strerror or problem}. "
                "Free some space, or set FUSEWRIGHT_CACHE to a folder that you can write to."
            ) from problem
    return entry / "kernel.so"
