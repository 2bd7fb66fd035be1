"""What a caller and its build server say to each other. None of it needs the compiler to read."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from fusewright.ir.target import Target


@dataclass(frozen=True)
class Imports:
    """Decides what a server has imported. Builds that agree on it can share one."""

    backend: str
    """As `module:class`."""
    path: tuple[str, ...]
    blocked: frozenset[str]
    """Modules that the caller has made unimportable, with a None in `sys.modules`."""


@dataclass(frozen=True)
class Setup:
    imports: Imports
    folder: Path
    cores: int


@dataclass(frozen=True)
class Request:
    source: Path
    library: Path
    target: Target
    fingerprint: str
    environment: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Reply:
    """From the worker."""

    error: str | OSError | None
    warnings: list[tuple[str, type[Warning]]]


@dataclass(frozen=True)
class Exit:
    """From the server, once the worker has ended. It is the only answer of a worker that dies."""

    code: int
