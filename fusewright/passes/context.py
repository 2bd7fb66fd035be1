"""What a pass may know besides its IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fusewright.ir.backend import Backend, CostModel
from fusewright.ir.program import Kernel
from fusewright.ir.target import Target


@dataclass(frozen=True)
class Context:
    backend: Backend
    target: Target
    cost_model: Callable[[Kernel, Target], CostModel]
    batch_invariant: bool = False
    pinned: Mapping[str, object] = field(default_factory=dict)
    """Schedule fields to hold fixed, so that tests and benchmarks can reach every schedule."""
    reassociate: bool = False
