"""The forward and the backward pass of one trace, as functions that autograd can call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusewright.driver.explain import saved_values
from fusewright.driver.traced import GraphFunction, Options
from fusewright.ir import sizes
from fusewright.ir.interface import Slot
from fusewright.ir.joint import Joint
from fusewright.passes.backward import Parted, parted
from fusewright.runtime.call import Call
from fusewright.runtime.dispatch import Runner
from fusewright.runtime.gradients import Passes
from fusewright.runtime.results import Builder

_USUAL_TOKENS = 512
"""A training step rarely has fewer."""


def _backward(
    parts: Parted, options: Options, outputs: Sequence[Slot], donates: bool = False
) -> tuple[GraphFunction, list[str]]:
    """Equal gradients are one tensor, and a cotangent that passes through is not copied."""
    graph, names = parts.backward(outputs)
    graph = parts.as_laid_out(graph) if donates else graph
    own = (x.attrs["name"] for x, slot in parts.saved.items() if slot in parts.private)
    donated = frozenset(own if donates else ())
    cotangents = set(graph.inputs[len(parts.saved) :])
    results = [node for node in dict.fromkeys(graph.results) if node not in cotangents]
    returns = [
        Slot("result", results.index(x)) if x in results else Slot("argument", x.attrs["name"])
        for x in graph.results
    ]
    return GraphFunction(replace(graph, results=tuple(results)), returns, options, donated), names


class Training:
    def __init__(self, joint: Joint, options: Options) -> None:
        options = replace(options, usual_rows=_USUAL_TOKENS)
        self.parts = parts = parted(joint)
        results = [Slot("result", number) for number in range(len(parts.forward.results))]
        self.forward = GraphFunction(parts.forward, results, options)
        self.backward = functools.cache(functools.partial(_backward, parts, options))
        """For the outputs that have a cotangent: a function, and the argument of each result."""
        self.passes = Passes(
            joint.forward.name,
            [node.attrs["name"] for node in joint.forward.inputs],
            len(joint.forward.results),
            self.forward,
            self.backward,
            list(parts.saved.values()),
            parts.private,
            {slot: sizes.evaluate(strides[-2], {}) for slot, strides in parts.padded.items()},
            list(parts.cotangents),
            joint.refusals,
        )

    def runner(self, call: Call, finish: Builder) -> Runner:
        apply, defaults = self.passes.apply, call.defaults
        positions = [call.positions[name] for name in self.passes.arguments]

        def run(values: Sequence[Any]) -> Any:
            values = (*values, *defaults)
            return finish(values, apply([values[at] for at in positions]))

        return run

    def explain(self, symbols: dict[str, int], target: str) -> str:
        """Both passes, for a cotangent of every output, and what the first saves for the second."""
        backward, _ = self.backward(tuple(self.parts.cotangents), True)
        first, second = (
            f.traced.lower(symbols, target).explain() for f in (self.forward, backward)
        )
        saved = saved_values(self.parts, self.passes.result_count, symbols)
        refused = [f"no gradient: {why}" for why in dict.fromkeys(self.passes.refusals.values())]
        return "\n\n".join([f"With gradients, {first}", saved, second, *refused])
