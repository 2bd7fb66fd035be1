"""What a pass may know besides its IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fusewright.ir.backend import Backend, Template, Templates, UndeclaredOp
from fusewright.ir.graph import Graph
from fusewright.ir.kernels import Kernel
from fusewright.ir.ops import OPTIONAL
from fusewright.ir.target import Target


@dataclass(frozen=True)
class Context:
    backend: Backend
    target: Target
    templates: Templates
    batch_invariant: bool = False
    pinned: Mapping[str, object] = field(default_factory=dict)
    """Schedule fields to hold fixed, so that tests and benchmarks can reach every schedule."""
    reassociate: bool = False
    donated: frozenset[str] = frozenset()
    """The arguments that may be overwritten. Each is dense and aligned."""
    usual_rows: int = 0
    """Calls with fewer rows are rare, and so get few of a kernel's variants."""

    def template(self, kernel: Kernel) -> Template[Any]:
        return self.templates[type(kernel)](kernel, self.target)

    def check_ops(self, graph: Graph) -> None:
        """Raise at the user's line if `graph` has an op that the backend may not be given."""
        missing = OPTIONAL.difference(getattr(self.backend, "optional_ops", ()))
        for node in graph.nodes:
            if node.op in missing:
                raise UndeclaredOp(
                    f"The {self.backend.name} backend does not list `{node.op}` in its "
                    "`optional_ops`. Use another backend, or compute this outside the function.",
                    node.origin,
                )

    def declines(self, kernel: Kernel) -> str | None:
        """Why the backend cannot run `kernel` on the target, or None if it can."""
        if type(kernel) not in self.templates:
            return f"the {self.backend.name} backend has no {kernel.skeleton} skeleton"
        template = self.template(kernel)
        if missing := " or ".join(sorted(kernel.features - template.features)):
            return f"the {self.backend.name} backend has no {missing} on {self.target.name}"
        return template.declines()
