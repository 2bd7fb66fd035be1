"""The prologues that Hopper's mainloop runs: the producer gathers A, and the consumers decode B."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import cached_property

from fusewright.backends import tiles
from fusewright.backends.cute.gemm.nibbles import Nibbles, find_nibbles
from fusewright.backends.hardware import STAGE_K_BYTES
from fusewright.backends.prologues import largest_load
from fusewright.backends.vectors import contiguous_along, position_varies
from fusewright.ir import sizes
from fusewright.ir.graph import SCALE_K, postorder
from fusewright.ir.kernels import (
    Axes,
    Const,
    GemmKernel,
    Layout,
    Load,
    MemoryOp,
    Operand,
    Product,
    Value,
    columns_sharing,
    extent_of,
    reachable,
)

_QUAD_BYTES = 16
"""The bytes along K that the four lanes of a quad hold of an MMA's operand, side by side."""
_SWIZZLES = 32, 64, 128
_PANELS = 1, 2, 4
_TINY = 2048
"""So few weights are still widened first, since the released cookbook counts that kernel."""
_DIRECT_LOAD = 8
"""The instructions for an element that a thread loads from global memory."""


def gathered_load(operand: Operand) -> Load | None:
    """The load of an operand that is a gather and nothing else."""
    body = operand.body
    while body.op == "bitcast":
        body = body.operands[0]
    return body if isinstance(body, Load) and body.indirect else None


def _gather_layout(kernel: GemmKernel, product: Product) -> Layout | None:
    """The layout of A's table, if threads can copy its rows in vectors."""
    load, k = gathered_load(product.a), product.k
    if load is None or not k or position_varies(kernel, load, k):
        return None
    layout = contiguous_along(kernel, load, k)
    return layout if layout.expected(load.access) else None


class Decoder:
    """The prologue of one product's B. It is written for the first part, and serves all parts."""

    def __init__(self, kernel: GemmKernel, number: int) -> None:
        self.kernel, self.product = kernel, kernel.products[number]
        self.root, self.k = self.product.b.body, self.product.k
        self.bodies = [reachable([dot.products[number].b.body]) for dot in kernel.dots]
        self.parts = {each[0]: each for each in zip(*self.bodies, strict=False)}
        """For each value of the first part, that value in every part."""
        self.largest = largest_load(kernel, self.product.b)

    def _outline(self, body: list[Value]) -> Iterator[Hashable]:
        """All of a body but its addresses and indices, which may differ between parts."""
        numbers = {node: number for number, node in enumerate(body)}
        for node in body:
            yield node.op, node.dtype, self.kernel.varies[node], *map(numbers.get, node.operands)
            if isinstance(node, Const):
                yield node.key()
            if isinstance(node, Load):
                yield self.kernel.strided(node), node.by_value

    def declines(self) -> str | None:
        kernel, largest = self.kernel, self.largest
        if largest is None or gathered_load(self.product.b):
            return "Hopper's mainloop only computes a right operand that it widens"
        if sizes.at_most(kernel.n_extent * kernel.k_extent * kernel.parts, _TINY):
            return "these weights are too few to decode in Hopper's mainloop"
        if len({tuple(self._outline(body)) for body in self.bodies}) > 1:
            return "the weights of one tile are decoded in different ways"
        if tiles.largest_block(kernel)[0] > 1:
            return "its user's blocks span rows, which Hopper's decoding mainloop does not hold"
        if (
            self.bodies[1:]
            and largest.access.among(kernel.n) == kernel.n
            and largest.access.stride(kernel.n) is None
        ):
            return "its user combines columns within blocks, which cannot be loaded into one tile"
        direct = [x for x in self.product.b.loads if not (x.indirect or self._spans_a_quad(x))]
        if direct[1:] and kernel.n and not kernel.varies_along(largest, kernel.n[-1:]):
            return "Hopper's mainloop decodes along K, and these weights are in blocks along N"
        return None

    def sharing(self, node: Value) -> int:
        """The neighbours along K that share a value, or 0 if all do."""
        varies = self.kernel.varies_along(node, self.k)
        return columns_sharing(self.k, self.kernel.varies[node]) if varies else 0

    def _spans_a_quad(self, node: Value) -> bool:
        return self.sharing(node) * self.root.dtype.size % _QUAD_BYTES == 0

    @cached_property
    def _within(self) -> Axes:
        """The last axes of K, which count the elements in one item of the largest load."""
        assert self.largest is not None
        moving = self.largest.access.among(self.k)
        return self.k[self.k.index(moving[-1]) + 1 :] if moving else self.k

    def _layout_of(self, load: Load) -> Layout | None:
        kernel, items = self.kernel, self.k[: len(self.k) - len(self._within)]
        batch = tiles.batch_groups(kernel, load)
        axes = {axis for group in (items, kernel.n, *batch) for axis in group}
        if load.indirect or not items or load.dtype.size > 4 or axes != set(kernel.strided(load)):
            return None
        layouts = (Layout((*groups, *batch)) for groups in ((items, kernel.n), (kernel.n, items)))
        return next((x for x in layouts if x.groups[0] and x.expected(load.access)), None)

    def step(self, panels: int) -> int:
        """The elements along K that one stage holds."""
        return STAGE_K_BYTES * panels // self.root.dtype.size

    def _line_bytes(self, panels: int) -> float:
        assert self.largest is not None
        items = self.step(panels) / sizes.estimate(extent_of(self._within))
        return items * self.largest.dtype.size

    @cached_property
    def _possible_panels(self) -> list[int]:
        """Products share their stages, an M-major A has one panel, and a step has one scale."""
        kernel, a = self.kernel, self.product.a
        m_major = a.is_bare and tiles.operand_layout(kernel, a.load).groups[0] != self.k
        if kernel.products[1:] or m_major:
            return [1]
        most = SCALE_K * self.root.dtype.size if tiles.promotes(kernel) else math.inf
        return [panels for panels in _PANELS if panels * STAGE_K_BYTES <= most]

    @cached_property
    def layout(self) -> Layout | None:
        """That of the largest load, if TMA can bring it through the pipeline."""
        layouts = set(map(self._layout_of, self.largest_loads))
        if len(layouts) > 1 or not isinstance(extent_of(self._within), int):
            return None
        fits = any(self._line_bytes(panels) in _SWIZZLES for panels in self._possible_panels)
        return layouts.pop() if self.narrowing < 1 and fits else None

    @property
    def largest_loads(self) -> list[Load]:
        """One for each part."""
        assert self.largest is not None
        return [load for load in self.parts[self.largest] if isinstance(load, Load)]

    @property
    def staged(self) -> Load | None:
        return self.largest if self.layout else None

    @property
    def per_item(self) -> int:
        return sizes.estimate(extent_of(self._within)) if self.staged else 0

    @property
    def panels(self) -> list[int]:
        """The choices of `Schedule.panels`."""
        if not self.staged:
            return self._possible_panels[:2]
        return [n for n in self._possible_panels if self._line_bytes(n) in _SWIZZLES]

    @property
    def narrowing(self) -> float:
        """The bytes of the largest load for each byte of the operand."""
        return self._line_bytes(1) / STAGE_K_BYTES

    def staged_bytes(self, panels: int) -> int:
        """The bytes of one column in a stage."""
        return int(self._line_bytes(panels)) if self.staged else 0

    @cached_property
    def by_group(self) -> dict[Value, None]:
        """The values that follow from small loads, and that all lanes of a quad share."""
        loaded: dict[Value, set[Value]] = {}
        for node in self.bodies[0]:
            own = {node} if isinstance(node, Load) and not node.by_value else set()
            loaded[node] = own.union(*(loaded[operand] for operand in node.operands))
        small = (node for node, loads in loaded.items() if loads and self.staged not in loads)
        return dict.fromkeys(filter(self._spans_a_quad, small))

    def group(self, panels: int) -> int:
        """The longest run along K within a step on which all of `by_group` is constant."""
        return math.gcd(self.step(panels), *map(self.sharing, self.by_group))

    def group_loads(self, panels: int) -> int:
        """The loads that a thread does for one line in each step."""
        groups = self.step(panels) // self.group(panels)
        return sum(isinstance(x, Load) for x in self.by_group) * sizes.ceil_div(groups, 4)

    @cached_property
    def nibbles(self) -> Nibbles | None:
        if self.staged is None or self.per_item != 2 * self.staged.dtype.size:
            return None
        return find_nibbles(self.root, self.staged, self._within, self.by_group)

    def needs(self, node: Value) -> tuple[Value, ...]:
        """The operands of a value, as the mainloop computes it."""
        nibbles = self.nibbles
        return tuple(nibbles.inputs) if nibbles and node is nibbles.node else node.operands

    @cached_property
    def instructions(self) -> float:
        """An estimate for each element."""

        def cost(node: Value) -> float:
            if self.nibbles and node is self.nibbles.node:
                return self.nibbles.instructions / 2 + (node is not self.root)
            if isinstance(node, Load) and node is not self.staged:
                return _DIRECT_LOAD / max(self.sharing(node), 1)
            return 0 if node.widens or not self.kernel.varies_along(node, self.kernel.n) else 1

        live = postorder([self.root], self.needs)
        return sum(cost(node) for node in live if node not in self.by_group)


def decoders(kernel: GemmKernel) -> dict[int, Decoder]:
    """By the number of its product, each B that has a prologue in some part."""
    computed = (
        number
        for number in range(len(kernel.products))
        if not all(dot.products[number].b.is_bare for dot in kernel.dots)
    )
    return {number: Decoder(kernel, number) for number in computed}


def declines_prologues(kernel: GemmKernel) -> str | None:
    if not all(x.a.is_bare or _gather_layout(kernel, x) for x in kernel.products):
        return (
            "Hopper's mainloop takes its left operand as it is stored, or as aligned rows of that"
        )
    return next(filter(None, (decoder.declines() for decoder in decoders(kernel).values())), None)


def prologue_layouts(kernel: GemmKernel) -> dict[MemoryOp, Layout | None]:
    """The layouts of the loads that go through the pipeline, in the operands with a prologue."""
    layouts: dict[MemoryOp, Layout | None] = {
        load: _gather_layout(kernel, x) for x in kernel.products if (load := gathered_load(x.a))
    }
    staged = ((x.largest_loads, x.layout) for x in decoders(kernel).values())
    return {**layouts, **{load: layout for loads, layout in staged for load in loads}}
