"""Part a Joint into a forward Graph that saves some values, and a backward one that takes them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.definitions.base import constant_like
from fusewright.ir.graph import Graph, Node, dependants, reachable
from fusewright.ir.interface import Slot
from fusewright.ir.joint import Joint, unused_name
from fusewright.ir.kernels import Buffer
from fusewright.passes.backward.saving import values_to_save


@dataclass(frozen=True, eq=False)
class Parted:
    forward: Graph
    """Its results are the function's own, and then those that only the backward pass needs."""
    saved: Mapping[Node, Slot]
    """For each input of the backward pass but the cotangents, where the forward pass has it.

    The first is empty, and its shape has the value of each symbol.
    """
    private: frozenset[Slot]
    """The results that the caller never sees, and that are only one input of the backward pass."""
    cotangents: Mapping[Slot, Node]
    gradients: Mapping[str, Node]

    @property
    def padded(self) -> dict[Slot, sizes.Shape]:
        """The strides of the private results whose rows are padded."""
        results = ((slot, self.forward.results[int(slot.key)]) for slot in self.private)
        return {slot: x.attrs["strides"] for slot, x in results if x.op == "strided"}

    def as_laid_out(self, backward: Graph) -> Graph:
        """`backward`, for the calls in which padded values still have their strides."""
        padded = self.padded
        return backward.substituted(
            {
                x: replace(x, attrs={**x.attrs, "strides": padded[slot]})
                for x, slot in self.saved.items()
                if slot in padded
            }
        )

    def backward(self, outputs: Collection[Slot]) -> tuple[Graph, list[str]]:
        """The Graph for cotangents of only those outputs, and the argument of each of its results.

        What is linear in the missing cotangents alone is zero, and is left out.
        """
        nodes = reachable(self.gradients.values())
        given = [self.cotangents[output] for output in outputs]
        reached = dependants(given, nodes)
        zero = dependants(self.cotangents.values(), nodes) - reached

        def without_zeros(node: Node) -> Node:
            kept = [x for x in node.operands if x not in zero]
            if node.op == "add" and len(kept) == 1:
                return Builder(node.origin).broadcast(kept[0], node.shape)
            return replace(
                node, operands=tuple(x if x in kept else _zeros(x) for x in node.operands)
            )

        names = [name for name, node in self.gradients.items() if node not in zero]
        results = tuple(self.gradients[name] for name in names)
        graph = Graph(f"{self.forward.name}_backward", (*self.saved, *given), results)
        mixed = (node for node in reached if not zero.isdisjoint(node.operands))
        return graph.substituted({node: without_zeros(node) for node in mixed}), names


def _zeros(like: Node) -> Node:
    wide = constant_like(replace(like, dtype=like.dtype.wide), 0)
    return Builder(like.origin).cast(wide, like.dtype)


def _sizes_of(graph: Graph) -> Node:
    names = sizes.symbols(*(size for node in graph.inputs for size in node.shape))
    build = Builder(None)
    return build.broadcast(build.const(0), (0, *map(sizes.symbol, sorted(names))))


def _with_aligned_rows(product: Node) -> Node:
    """Laid out as a temporary is, so that TMA can store it and a gradient can replace it."""
    strides = Buffer("", product.dtype, product.shape, "temporary").strides
    if strides == Buffer("", product.dtype, product.shape, "result").strides:
        return product
    build = Builder(product.origin)
    return build.node("strided", [product], product.dtype, product.shape, strides=strides)


def parted(joint: Joint) -> Parted:
    joint = joint.rewritten(folded)
    forward, roots = joint.forward, list(joint.gradients.values())
    nodes = reachable(roots)
    linear = dependants(joint.cotangents.values(), nodes)
    used = itertools.chain(roots, *(node.operands for node in nodes if node in linear))
    needed = list(dict.fromkeys(node for node in used if node not in linear))

    results, saved, restored = list(forward.results), {}, {}
    numbers = {node.key(): number for number, node in enumerate(results)}
    taken = {node.attrs["name"] for node in (*forward.inputs, *joint.cotangents.values())}
    carrier = _sizes_of(forward)
    for node, dtype in {carrier: carrier.dtype, **values_to_save(forward, needed)}.items():
        build = Builder(node.origin)
        if node in forward.inputs and node not in forward.written:
            saved[node] = Slot("argument", node.attrs["name"])
            continue
        stored = build.cast(node, dtype)
        if dtype != node.dtype and stored.key() not in numbers:
            stored = _with_aligned_rows(stored)
        if (number := numbers.setdefault(stored.key(), len(results))) == len(results):
            results.append(stored)
        name = unused_name(f"saved{len(saved)}", taken)
        given = build.node("input", (), dtype, node.shape, name=name)
        saved[given], restored[node] = Slot("result", number), build.cast(given, node.dtype)

    inputs = (*saved, *joint.cotangents.values())
    backward = Graph(forward.name, inputs, tuple(roots)).substituted(restored)
    uses = Counter(saved.values())
    own = (Slot("result", number) for number in range(len(forward.results), len(results)))
    return Parted(
        replace(forward, results=tuple(results)),
        dict(zip(backward.inputs, saved.values(), strict=False)),
        frozenset(slot for slot in own if uses[slot] == 1),
        dict(zip(joint.cotangents, backward.inputs[len(saved) :], strict=True)),
        dict(zip(joint.gradients, backward.results, strict=True)),
    )
