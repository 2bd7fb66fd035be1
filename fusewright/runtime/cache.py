"""Built kernels on disk, shared between processes and portable between machines.

An entry is a folder named by its key. Its record is written last and holds the library's hash, so
a half-written or damaged entry is never taken for a good one.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from fusewright.ir.errors import FusewrightError

_VERSION = 1
_ENTRY = re.compile(r"[0-9a-f]{32}")
_SCRATCH = "tmp"
_ROOM_FOR_A_BUILD = 1 << 20

Busy = Timeout
"""Raised for an entry that another process or thread is building, if we do not wait."""


@dataclass(frozen=True)
class Recipe:
    source: str
    suffix: str
    fingerprint: str
    toolchain: str | None
    """The compiler's version. It is not in the key, so a machine without one finds the entry."""
    build: Callable[[Path, Path], None]

    @property
    def key(self) -> str:
        return digest(f"{_VERSION}\n{self.fingerprint}\n{self.source}".encode())[:32]


class _EntryRecord(msgspec.Struct):
    sha256: str
    """The hash of the library."""
    toolchain: str | None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def cache_folder() -> Path:
    try:
        if chosen := os.environ.get("FUSEWRIGHT_CACHE"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusewright"
    except RuntimeError:
        raise FusewrightError(
            "The kernel cache is in a home directory that cannot be found. Set FUSEWRIGHT_CACHE to "
            "the full path of a folder that you can write to."
        ) from None


def make_folder(folder: Path) -> None:
    """Make a folder inside the cache, whose root only its owner may enter."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def replace_file(path: Path, data: bytes) -> None:
    """Write a file inside the cache, so that a reader sees either the old or the new one whole."""
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, path.name).write_bytes(data)
        Path(scratch, path.name).replace(path)


def exposure() -> str | None:
    """A warning, if other users could put code into the cache."""
    root = cache_folder()
    status = root.stat()
    if status.st_mode & stat.S_IWOTH or status.st_uid not in (0, os.getuid()):
        return (
            f"Other users can write to the kernel cache in {root}, and so run their code in this "
            "process. Make it yours with mode 700, or set FUSEWRIGHT_CACHE to a folder that is."
        )
    return None


def _is_full(root: Path) -> bool:
    return root.is_dir() and shutil.disk_usage(root).free < _ROOM_FOR_A_BUILD


def _usable(entry: Path, toolchain: str | None) -> bool:
    try:
        record = msgspec.json.decode((entry / "entry.json").read_bytes(), type=_EntryRecord)
        intact = record.sha256 == digest((entry / "kernel.so").read_bytes())
        return intact and toolchain in (None, record.toolchain)
    except (OSError, ValueError):
        return False


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make a folder in the cache, and explain any failure to write that the block meets."""
    root = cache_folder()
    try:
        make_folder(folder)
        yield
    except Busy:
        raise
    except Exception as problem:
        # A compiler that runs out of space says so in its own way, if at all.
        if not isinstance(problem, OSError) and not _is_full(root):
            raise
        if _ENTRY.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
        why = problem.strerror or problem if isinstance(problem, OSError) else "the disk is full"
        raise FusewrightError(
            f"Cannot write to the kernel cache in {root}: {why}. "
            "Free some space, or set FUSEWRIGHT_CACHE to a folder that you can write to."
        ) from problem


def has(recipe: Recipe) -> bool:
    return _usable(cache_folder() / recipe.key, recipe.toolchain)


@contextmanager
def filling(recipe: Recipe, wait: bool = True) -> Iterator[tuple[Path, Path] | None]:
    """Lock an entry, and give its source and the library to make, or None if it is built by now.

    The library is published when the block ends without an exception.
    """
    entry = cache_folder() / recipe.key
    with writing(entry), FileLock(entry / "lock").acquire(blocking=wait):
        if has(recipe):
            yield None
            return
        for abandoned in entry.glob(f"{_SCRATCH}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A compiler that is being killed may still be writing while the folder is removed.
        with tempfile.TemporaryDirectory("", _SCRATCH, entry, ignore_cleanup_errors=True) as folder:
            source, library, record = (
                Path(folder, name) for name in (f"kernel{recipe.suffix}", "kernel.so", "entry.json")
            )
            source.write_text(recipe.source, encoding="utf-8")
            yield source.replace(entry / source.name), library
            facts = _EntryRecord(digest(library.read_bytes()), recipe.toolchain)
            record.write_bytes(msgspec.json.encode(facts))
            library.replace(entry / library.name)
            record.replace(entry / record.name)


def library_of(recipe: Recipe) -> Path:
    """The library of an entry that is already built."""
    if danger := exposure():
        warnings.warn(danger, stacklevel=1)
    return cache_folder() / recipe.key / "kernel.so"


def fetch(recipe: Recipe) -> Path:
    """The library for `recipe`, built in this process if none has built it yet."""
    if not has(recipe):
        with filling(recipe) as files:
            if files:
                recipe.build(*files)
    return library_of(recipe)


def entries() -> list[Path]:
    """The entries that we made. The cache's folder may hold other things too."""
    found = (path for path in cache_folder().glob("*") if _ENTRY.fullmatch(path.name))
    return sorted(path for path in found if (path / "lock").exists() or any(path.glob("kernel.*")))
