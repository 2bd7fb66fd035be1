"""A function's Graph together with its gradients, before they are parted into two Graphs."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from fusewright.ir.graph import Graph, Node, rebuild
from fusewright.ir.interface import Slot


@dataclass(frozen=True, eq=False)
class Joint:
    """An output is a result, or an argument that the function writes."""

    forward: Graph
    cotangents: Mapping[Slot, Node]
    """For each output that is differentiable, the input that stands for its gradient."""
    gradients: Mapping[str, Node]
    """For each argument that gets one, its gradient, which is linear in the cotangents."""
    refusals: Mapping[Slot, str]
    """For each output through which a backward pass is an error, the reason."""

    def rewritten(self, rule: Callable[[Node], Node]) -> Joint:
        roots = (*self.forward.roots, *self.cotangents.values(), *self.gradients.values())
        new = dict(zip(roots, rebuild(roots, rule), strict=True))
        return Joint(
            self.forward.with_roots(new),
            {output: new[node] for output, node in self.cotangents.items()},
            {name: new[node] for name, node in self.gradients.items()},
            self.refusals,
        )


def unused_name(stem: str, taken: Container[str]) -> str:
    while stem in taken:
        stem += "_"
    return stem
