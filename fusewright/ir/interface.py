"""How a Python call maps to a Graph's inputs, and its outputs back to a return value."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fusewright.ir.kernels import Buffer
from fusewright.ir.sizes import Size


@dataclass(frozen=True)
class Slot:
    """A placeholder, in a return value, for a leaf that differs from call to call."""

    kind: Literal["result", "argument", "size"]
    key: Any
    """The result's number, the argument's name, or the size."""


@dataclass(frozen=True, eq=False)
class Interface:
    """Describes the calls that one trace of a function serves."""

    name: str
    signature: inspect.Signature
    constants: Mapping[str, object]
    """The compile-time arguments."""
    arguments: tuple[Buffer, ...]
    guards: tuple[Size, ...]
    """Sizes that must not be negative in a call."""
    written: frozenset[str]
    """The names of the arguments that the function writes in place."""
    returns: Any
    """The function's return value, with a `Slot` for each leaf that is not constant."""
    donated: frozenset[str] = frozenset()
    """The names of the arguments that a call may overwrite or free."""
