"""Finding the backend for a target."""

from __future__ import annotations

import functools
import importlib.metadata

from fusewright.backends.cute import CuteBackend
from fusewright.backends.cutlass_cpp import CutlassBackend
from fusewright.ir.backend import Backend
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import TARGETS, Target

REFERENCE = "reference"

_BUILT_IN: dict[str, Backend] = {"cute": CuteBackend(), "cutlass_cpp": CutlassBackend()}


@functools.cache
def _installed() -> dict[str, importlib.metadata.EntryPoint]:
    """Reading entry points takes longer than loading a cached kernel, so it is done on demand."""
    return {
        point.name: point for point in importlib.metadata.entry_points(group="fusewright.backends")
    }


def find_backend(name: str) -> Backend:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in _installed():
        known = ", ".join(sorted({REFERENCE, *_BUILT_IN, *_installed()}))
        raise FusewrightError(f"There is no backend {name!r}. Choose one of {known}.")
    backend: Backend = _installed()[name].load()()
    return backend


def backend_for(target: Target, name: str | None = None) -> Backend:
    if name == REFERENCE:
        raise FusewrightError("The reference backend makes no kernels. Leave `backend=` out.")
    choices = [find_backend(name)] if name else list(_BUILT_IN.values())
    for backend in choices:
        if backend.serves(target):
            return backend
    served = ", ".join(t.name for t in TARGETS.values() if any(b.serves(t) for b in choices))
    who = f"The backend {name!r} does not serve" if name else "No backend serves"
    raise FusewrightError(f"{who} {target.name}. Use a GPU or a target among: {served}.")
