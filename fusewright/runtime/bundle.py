"""Bundles on disk: a folder with `manifest.json` and the libraries, each named by its hash."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fusewright.ir.errors import FusewrightError
from fusewright.runtime.cache import digest
from fusewright.runtime.manifest import FORMAT, VERSION, migrated, read_plan, write_plan
from fusewright.runtime.plan import Plan
from fusewright.runtime.probe import Probe, read_probes, write_probes

_MALFORMED = ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError
_MANIFEST = "manifest.json"
_LIBRARY = re.compile(r"[0-9a-f]{64}\.(so|json)")
_SCRATCH = re.compile(r"tmp\w{8}")


def _checksum(content: Mapping[str, Any]) -> str:
    """Of the content, not of its spelling: a manifest survives reformatting and line endings."""
    return digest(json.dumps(content, sort_keys=True).encode())


def _is_bundle(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_scratch(path: Path) -> bool:
    """True of the temporary folder of a `write` that was killed."""
    if not _SCRATCH.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    return all(file.name == _MANIFEST or _LIBRARY.fullmatch(file.name) for file in path.iterdir())


def _may_replace(folder: Path) -> bool:
    """Whether it holds a bundle, nothing, or only what a killed `write` left."""
    if _is_bundle(folder):
        return True
    rest = [path for path in folder.iterdir() if not _LIBRARY.fullmatch(path.name)]
    return all(map(_is_scratch, rest)) if rest else not any(folder.iterdir())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Writers take turns, so a temporary folder that one finds belongs to no living process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _files(
    plan: Plan, libraries: Mapping[str, Path], probes: Mapping[str, Probe]
) -> dict[str, bytes]:
    """A bundle's files by name, with the manifest last."""
    code = {name: path.read_bytes() for name, path in libraries.items()}
    names = {name: f"{digest(data)}.so" for name, data in code.items()}
    content = {"plan": write_plan(plan), "libraries": names}
    manifest = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), **content}
    files = {names[name]: data for name, data in code.items()}
    if probes:
        checks = write_probes(probes)
        manifest["checks"] = f"{digest(checks)}.json"
        files[f"{digest(checks)}.json"] = checks
    return {**files, _MANIFEST: (json.dumps(manifest, indent=1) + "\n").encode()}


def write(
    folder: Path, plan: Plan, libraries: Mapping[str, Path], probes: Mapping[str, Probe]
) -> None:
    """The manifest is replaced last, so an older bundle in `folder` stays whole until then."""
    taken = FusewrightError(f"{folder} exists and is not a bundle. Choose another path.")
    try:
        files = _files(plan, libraries, probes)
        if folder.is_file():
            raise taken
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if not _may_replace(folder):
                raise taken
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                for name, data in files.items():
                    Path(scratch, name).write_bytes(data)
                for name in files:
                    Path(scratch, name).replace(folder / name)
            for path in folder.iterdir():
                if _is_scratch(path):
                    shutil.rmtree(path)
                elif _LIBRARY.fullmatch(path.name) and path.name not in files:
                    path.unlink()
    except OSError as problem:
        raise FusewrightError(
            f"Cannot write the bundle {folder}: {problem}. Choose a folder that you can write to."
        ) from problem


def read(folder: Path) -> tuple[Plan, dict[str, Path], dict[str, Callable[[], Probe]]]:
    def damaged(what: str) -> FusewrightError:
        return FusewrightError(f"The bundle {folder} is damaged: {what}. Copy or build it again.")

    try:
        if not (folder / _MANIFEST).is_file():
            raise FusewrightError(
                f"{folder} is not a bundle: it has no {_MANIFEST}. Give the folder that `save` or "
                "`fusewright build` wrote."
            )
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise damaged(f"{_MANIFEST} belongs to something else")
        if manifest["version"] not in range(1, VERSION + 1):
            raise FusewrightError(
                f"The bundle {folder} has format version {manifest['version']}, and this release "
                f"reads up to {VERSION}. Upgrade Fusewright, or build the bundle with this one."
            )
        if manifest["sha256"] != _checksum({key: manifest[key] for key in ("plan", "libraries")}):
            raise damaged(f"{_MANIFEST} does not match its checksum")
        libraries = {
            name: (folder / file).absolute() for name, file in manifest["libraries"].items()
        }
        checks = [folder / manifest["checks"]] if "checks" in manifest else []
        for path in (*libraries.values(), *checks):
            if not path.is_file() or digest(path.read_bytes()) != path.stem:
                raise damaged(f"{path.name} is missing or has changed")
        probes = read_probes(checks[0].read_bytes()) if checks else {}
        return read_plan(migrated(manifest["plan"], manifest["version"])), libraries, probes
    except PermissionError as problem:
        raise FusewrightError(
            f"Cannot read {problem.filename}: {problem.strerror}. Make the bundle readable."
        ) from problem
    except (OSError, *_MALFORMED) as problem:
        raise damaged(f"{_MANIFEST} cannot be read ({problem!r})") from problem
