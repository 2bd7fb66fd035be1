"""The trace that is running in this thread, for values that have no traced operand to ask."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar

from fusewright.frontend.aliasing import Choice
from fusewright.frontend.solver import Solver
from fusewright.ir.graph import Node

ACTIVE: ContextVar[ActiveTrace | None] = ContextVar("ACTIVE", default=None)


class ActiveTrace:
    def __init__(self, solver: Solver, is_training: bool = False) -> None:
        self.solver, self.is_training = solver, is_training
        self.records_gradients = True
        """False inside the function's own `torch.no_grad()`."""
        self.inverses: dict[Node, Node] = {}
        """For each index that is known to be a permutation, its inverse."""
        self.choices: list[Choice] = []
        self.offsets_have_start: dict[Hashable, bool] = {}
        """How the offsets of groups have been read, so that all their uses agree."""
        self.released_values: dict[Node, Node] = {}
        """For each value whose arithmetic has been corrected, what the release computed."""

    def __enter__(self) -> ActiveTrace:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *problem: object) -> None:
        ACTIVE.reset(self._token)


def active_solver() -> Solver:
    """Outside a trace only constants can be made, and they need no symbols."""
    active = ACTIVE.get()
    return active.solver if active else Solver()
