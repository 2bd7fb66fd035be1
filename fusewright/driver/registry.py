"""Finding the backend for a target."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from fusewright.backends.cute import CuteBackend
from fusewright.ir.backend import Backend, JitBackend, NativeBackend
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import TARGETS, Target

REFERENCE = "reference"

_GROUP = "fusewright.backends"
_BUILT_IN: dict[str, Backend] = {"cute": CuteBackend()}


def _of_this_checkout() -> list[EntryPoint]:
    """The entry points in pyproject.toml, since a source tree may be run without an install."""
    try:
        text = (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
        project = tomllib.loads(text)["project"]
        declared = project["entry-points"][_GROUP] if project["name"] == "fusewright" else {}
    except (OSError, ValueError, KeyError):
        return []
    return [EntryPoint(name, value, _GROUP) for name, value in declared.items()]


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    """Reading entry points takes longer than loading a cached kernel, so it is done on demand."""
    return {point.name: point for point in (*entry_points(group=_GROUP), *_of_this_checkout())}


def find_backend(name: str) -> Backend:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in _installed():
        known = ", ".join(sorted({REFERENCE, *_BUILT_IN, *_installed()}))
        raise FusewrightError(f"There is no backend {name!r}. Choose one of {known}.")
    point = _installed()[name]
    try:
        backend: Backend = point.load()()
    except (ImportError, AttributeError) as problem:
        raise FusewrightError(
            f"The backend {name!r} cannot be loaded from {point.value} ({problem}). "
            "Install its package again."
        ) from problem
    return backend


def device_of(backend: Backend) -> str:
    """The type of device whose tensors the backend's kernels take."""
    return backend.device() if isinstance(backend, JitBackend) else "cuda"


def _defaults() -> Iterator[Backend]:
    """Our own backends, the native ones first. Another package's is only used by name."""
    yield from _BUILT_IN.values()
    ours = (name for name, point in _installed().items() if point.module.startswith(f"{_GROUP}."))
    yield from sorted(map(find_backend, ours), key=lambda b: not isinstance(b, NativeBackend))


def backend_for(target: Target, name: str | None = None) -> Backend:
    if name == REFERENCE:
        raise FusewrightError("The reference backend makes no kernels. Leave `backend=` out.")
    tried = []
    for backend in [find_backend(name)] if name else _defaults():
        if backend.serves(target):
            return backend
        tried.append(backend)
    served = ", ".join(t.name for t in TARGETS.values() if any(b.serves(t) for b in tried))
    who = f"The backend {name!r} does not serve" if name else "No backend serves"
    raise FusewrightError(f"{who} {target.name}. Use a GPU or a target among: {served}.")
