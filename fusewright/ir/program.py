"""The Program: an ordered list of kernels and the buffers between them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fusewright.ir import kernels as ir
from fusewright.ir.sizes import Size


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    arguments: tuple[ir.Buffer, ...]
    results: tuple[ir.Buffer, ...]
    kernels: tuple[ir.Kernel, ...]
    guards: tuple[Size, ...] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)
    """For each buffer that links two kernels, why they are not fused."""
    slots: Mapping[str, int] = field(default_factory=dict)
    """The part of the workspace that each temporary lives in."""

    @property
    def temporaries(self) -> list[ir.Buffer]:
        """Those that need room in the workspace, which a donated argument does not."""
        written = ir.buffers_of(store for kernel in self.kernels for store in kernel.stores)
        return [x for x in written if x.role == "temporary" and x not in self.arguments]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Backends of the first protocol import its kernels and schedules from this module."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("fusewright.backends.released"), name)
