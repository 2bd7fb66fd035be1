"""Bundles on disk: a folder with `manifest.json` and the libraries, each named by its hash."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Mapping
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


def _checksum(content: Mapping[str, Any]) -> str:
    """Of the content, not of its spelling: a manifest survives reformatting and line endings."""
    return digest(json.dumps(content, sort_keys=True).encode())


def _is_bundle(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write(
    folder: Path, plan: Plan, libraries: Mapping[str, Path], probes: Mapping[str, Probe]
) -> None:
    """The manifest is replaced last, so an older bundle in `folder` stays whole until then."""
    try:
        if (
            folder.exists()
            and not _is_bundle(folder)
            and (folder.is_file() or any(folder.iterdir()))
        ):
            raise FusewrightError(f"{folder} exists and is not a bundle. Choose another path.")
        code = {name: path.read_bytes() for name, path in libraries.items()}
        files = {name: f"{digest(data)}.so" for name, data in code.items()}
        content = {"plan": write_plan(plan), "libraries": files}
        manifest = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), **content}
        written = {files[name]: data for name, data in code.items()}
        if probes:
            checks = write_probes(probes)
            manifest["checks"] = f"{digest(checks)}.json"
            written[f"{digest(checks)}.json"] = checks
        written[_MANIFEST] = (json.dumps(manifest, indent=1) + "\n").encode()

        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, data in written.items():
                Path(scratch, name).write_bytes(data)
            for name in written:
                Path(scratch, name).replace(folder / name)
        for stale in folder.iterdir():
            if _LIBRARY.fullmatch(stale.name) and stale.name not in written:
                stale.unlink()
    except OSError as problem:
        raise FusewrightError(
            f"Cannot write the bundle {folder}: {problem}. Choose a folder that you can write to."
        ) from problem


def read(folder: Path) -> tuple[Plan, dict[str, Path], dict[str, Callable[[], Probe]]]:
    def damaged(what: str) -> FusewrightError:
        return FusewrightError(f"The bundle {folder} is damaged: {what}. Copy or build it again.")

    if not (folder / _MANIFEST).is_file():
        raise FusewrightError(
            f"{folder} is not a bundle: it has no {_MANIFEST}. Give the folder that `save` or "
            "`fusewright build` wrote."
        )
    try:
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
    except (OSError, *_MALFORMED) as problem:
        raise damaged(f"{_MANIFEST} cannot be read ({problem!r})") from problem
