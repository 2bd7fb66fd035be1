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

import msgspec

from fusewright.ir.errors import FusewrightError
from fusewright.runtime.cache import digest
from fusewright.runtime.manifest import read_plan, write_plan
from fusewright.runtime.manifest_schema import FORMAT, VERSION, Header, Manifest
from fusewright.runtime.plan import Plan
from fusewright.runtime.self_test import SelfTest, read_self_tests, write_self_tests

_MALFORMED = ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError
_MANIFEST = "manifest.json"
_LIBRARY = re.compile(r"[0-9a-f]{64}\.(so|json)")
_SCRATCH = re.compile(r"tmp\w{8}")


def _checksum(plan: Mapping[str, Any], libraries: Mapping[str, str]) -> str:
    """Hash the content and not the file, so that reformatting a manifest does not damage it."""
    return digest(json.dumps({"plan": plan, "libraries": libraries}, sort_keys=True).encode())


def _is_bundle(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, *_MALFORMED):
        return False


def _is_scratch(path: Path) -> bool:
    """Whether `path` is the temporary folder of a `write` that was killed."""
    if not _SCRATCH.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    return all(file.name == _MANIFEST or _LIBRARY.fullmatch(file.name) for file in path.iterdir())


def _may_replace(folder: Path) -> bool:
    """Whether `folder` holds a bundle, nothing, or only what a killed `write` left."""
    if _is_bundle(folder):
        return True
    rest = [path for path in folder.iterdir() if not _LIBRARY.fullmatch(path.name)]
    return all(map(_is_scratch, rest)) if rest else not any(folder.iterdir())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Exclude other writers, so that any temporary folder that we find is a dead one's."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _files(
    plan: Plan, libraries: Mapping[str, Path], self_tests: Mapping[str, SelfTest]
) -> dict[str, bytes]:
    """A bundle's files by name, with the manifest last."""
    code = {name: path.read_bytes() for name, path in libraries.items()}
    names = {name: f"{digest(data)}.so" for name, data in code.items()}
    files = {names[name]: data for name, data in code.items()}
    stored_plan = write_plan(plan)
    manifest = Manifest(FORMAT, VERSION, _checksum(stored_plan, names), stored_plan, names)
    if self_tests:
        checks = write_self_tests(self_tests)
        manifest.checks = f"{digest(checks)}.json"
        files[manifest.checks] = checks
    text = json.dumps(msgspec.to_builtins(manifest), indent=1) + "\n"
    return {**files, _MANIFEST: text.encode()}


def write(
    folder: Path, plan: Plan, libraries: Mapping[str, Path], self_tests: Mapping[str, SelfTest]
) -> None:
    """The manifest is replaced last, so an older bundle in `folder` stays whole until then."""
    taken = FusewrightError(f"{folder} exists and is not a bundle. Choose another path.")
    try:
        files = _files(plan, libraries, self_tests)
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


def _damaged(folder: Path, what: str) -> FusewrightError:
    return FusewrightError(f"The bundle {folder} is damaged: {what}. Copy or build it again.")


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / _MANIFEST).is_file():
        raise FusewrightError(
            f"{folder} is not a bundle: it has no {_MANIFEST}. Give the folder that `save` or "
            "`fusewright build` wrote."
        )
    data = json.loads((folder / _MANIFEST).read_bytes())
    header = msgspec.convert(data, Header)
    if header.format != FORMAT:
        raise _damaged(folder, f"{_MANIFEST} belongs to something else")
    if header.version not in range(1, VERSION + 1):
        raise FusewrightError(
            f"The bundle {folder} has format version {header.version}, and this release "
            f"reads up to {VERSION}. Upgrade Fusewright, or build the bundle with this one."
        )
    manifest = msgspec.convert(data, Manifest)
    if manifest.sha256 != _checksum(manifest.plan, manifest.libraries):
        raise _damaged(folder, f"{_MANIFEST} does not match its checksum")
    return manifest


def _verified(folder: Path, name: str) -> Path:
    """The path of a file that is named by its hash, if the file still has that hash."""
    path = (folder / name).absolute()
    if not path.is_file() or digest(path.read_bytes()) != path.stem:
        raise _damaged(folder, f"{path.name} is missing or has changed")
    return path


def read(folder: Path) -> tuple[Plan, dict[str, Path], dict[str, Callable[[], SelfTest]]]:
    try:
        manifest = _read_manifest(folder)
        libraries = {name: _verified(folder, file) for name, file in manifest.libraries.items()}
        self_tests = {}
        if manifest.checks is not None:
            self_tests = read_self_tests(_verified(folder, manifest.checks).read_bytes())
        return read_plan(manifest.plan, manifest.version), libraries, self_tests
    except PermissionError as problem:
        raise FusewrightError(
            f"Cannot read {problem.filename}: {problem.strerror}. Make the bundle readable."
        ) from problem
    except (OSError, *_MALFORMED) as problem:
        why = f"{problem} is missing or unknown" if isinstance(problem, KeyError) else problem
        raise _damaged(folder, f"{_MANIFEST} cannot be read ({why})") from problem
