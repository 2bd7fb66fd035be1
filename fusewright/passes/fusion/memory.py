"""The values that pass from one kernel to another through memory, and the reason for each."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, Node, merges_axes
from fusewright.ir.kernels import Buffer, argument_buffer
from fusewright.ir.ops import VIEWS


class Refusal(Exception):
    """Some work cannot join a kernel. Storing `nodes` would help, if the refusal names any."""

    def __init__(self, reason: str, *nodes: Node) -> None:
        super().__init__(reason)
        self.reason = reason
        self.nodes = nodes


class Readers(enum.Enum):
    """The users that load a stored value. The others compute it themselves."""

    ALL = enum.auto()
    LATER_STAGES = enum.auto()
    """Work of the value's own stage computes it, and so need not wait for another kernel."""
    UNLIKE_WORK = enum.auto()
    """Reductions of one shape compute each other, so a mean and a variance share a kernel."""


class Stored(NamedTuple):
    reason: str
    readers: Readers


def result_buffers(graph: Graph) -> list[Buffer]:
    return [
        Buffer(f"out.{number}", node.dtype, node.shape, "result", pitches=node.attrs.get("strides"))
        for number, node in enumerate(graph.results)
    ]


def is_view(node: Node) -> bool:
    """Whether `node` follows from its operand with no arithmetic: a view or a widening cast."""
    return node.op in VIEWS or (node.op == "cast" and node.dtype == node.operand.dtype.wide)


class Memory:
    """Fusion only ever adds to `stored`, so no decision is taken back."""

    def __init__(self, graph: Graph) -> None:
        self.arguments = {node: argument_buffer(node) for node in graph.inputs}
        self.results = result_buffers(graph)
        self.stored: dict[Node, Stored] = {}
        self.buffers = dict(self.arguments)
        """A result is its own buffer, unless it joins axes: those are stored flat."""
        for node, buffer in zip(graph.results, self.results, strict=True):
            if len(node.shape) == 1 or not merges_axes(node):
                self.buffers.setdefault(node, buffer)
        self.contents: dict[Buffer, Node] = {}
        """The value in each temporary."""
        self.reasons: dict[str, str] = {}
        """The reason for each buffer that links kernels, by its name."""
        self.revision = 0
        """Counts the changes to `stored`."""
        self._count = 0

    def copy(self) -> Memory:
        """For a trial, whose decisions may be thrown away."""
        other = copy.copy(self)
        other.stored, other.buffers = dict(self.stored), dict(self.buffers)
        other.contents, other.reasons = dict(self.contents), dict(self.reasons)
        return other

    def holds(self, node: Node) -> bool:
        return node in self.arguments or node in self.stored

    def readers(self, node: Node) -> Readers | None:
        if node in self.arguments:
            return Readers.ALL
        return self.stored[node].readers if node in self.stored else None

    def store(self, node: Node, reason: str, readers: Readers = Readers.ALL) -> None:
        before = self.readers(node)
        if before is None or (readers is Readers.ALL and before is not Readers.ALL):
            self.stored[node] = Stored(reason, readers)
            self.revision += 1

    def close(self, nodes: Iterable[Node], reason: str) -> bool:
        """Have all users of `nodes` load them. Returns False if they all did already."""
        still_open = [node for node in nodes if self.readers(node) is not Readers.ALL]
        for node in still_open:
            self.store(node, reason)
        return bool(still_open)

    def base(self, node: Node) -> Node:
        """The value of which `node` is a view."""
        while node.op in VIEWS and node not in self.stored:
            node = node.operand
        return node

    def temporary(self, dtype: DType, shape: sizes.Shape) -> Buffer:
        self._count += 1
        return Buffer(f"tmp.{self._count - 1}", dtype, shape, "temporary")

    def buffer(self, node: Node, *, may_be_result: bool = True) -> Buffer:
        """Where `node` is, or will be once it is stored."""
        known = self.buffers.get(node)
        if known is None or (known.role == "result" and not may_be_result):
            shape = (sizes.product(node.shape),) if merges_axes(node) else node.shape
            self.buffers[node] = self.temporary(node.dtype, shape)
            self.contents[self.buffers[node]] = node
        return self.buffers[node]

    def explained(self) -> dict[str, str]:
        """The text that `explain` prints for each buffer that links kernels."""
        texts = {}
        for node, (why, _) in self.stored.items():
            if node in self.buffers:
                where = f" at {node.origin}" if node.origin else ""
                texts[self.buffers[node].name] = f"{node.op}{where}: {why}"
        return texts | self.reasons
