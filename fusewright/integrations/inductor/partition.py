"""Group a graph's nodes into regions, each of which becomes one fused function.

Each node gets a stage: how often a path to it leaves our regions and comes back. A region is the
seeds of one stage, the work that follows from them in that stage, and the work that only they use.
So no path leads out of a region and into it again. In a transformer, a region is all that lies
between one attention and the next, and equal layers give equal regions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TypeAlias

import networkx as nx
import torch
from torch.fx import Graph, Node

from fusewright.integrations.inductor import attention
from fusewright.integrations.inductor.nodes import (
    MATMULS,
    Role,
    aten,
    before_writes,
    byte_count,
    device_of,
    element_count,
    is_elementwise,
    reduces,
    role,
    widens,
)

_Home: TypeAlias = tuple[int, torch.device]

_MOVEMENTS = (
    aten.embedding.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.constant_pad_nd.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


class Partition:
    def __init__(self, graph: Graph, gathered: Collection[Node]) -> None:
        nodes = before_writes(graph)
        self.roles = {
            node: "a gather needs few of its elements" if node in gathered else role(node)
            for node in nodes
        }
        self._homes: dict[Node, _Home] = {}
        self._grow_from_seeds(nodes)
        self._take_attention(nodes)
        self._leave_work_on_moved_elements(nodes)
        self._leave_lone_reductions(nodes)
        self._sink_into_users(nodes)
        self._leave_copies_of_work_that_is_left(nodes)

    def _grow_from_seeds(self, nodes: list[Node]) -> None:
        stage: dict[Node, int] = {}
        inside: set[Node] = set()
        """The members of regions, and their views."""
        for node in nodes:
            sources = node.all_input_nodes
            stage[node] = max((stage[x] for x in sources), default=0)
            follows = any(x in inside and stage[x] == stage[node] for x in sources)
            if follows and self.roles[node] is Role.WORK and self._expands(node):
                self.roles[node] = "its result is larger than its operands"
            kind = self.roles[node]
            if isinstance(kind, str):
                stage[node] += follows
            elif follows or kind is Role.SEED:
                inside.add(node)
                if kind is not Role.FREE:
                    self._homes[node] = stage[node], device_of(node)

    def _take_attention(self, nodes: list[Node]) -> None:
        """Each is a region of its own, so that the regions around it stay equal in all layers."""
        for number, node in enumerate(x for x in nodes if x.target in attention.KERNELS):
            if objection := attention.objection(node):
                self.roles[node] = objection
            else:
                self._homes |= dict.fromkeys((node, *node.users), (-1 - number, device_of(node)))

    def _leave_work_on_moved_elements(self, nodes: list[Node]) -> None:
        """Inductor's kernel for a gather or a padding does the work that follows it for free."""
        unstored: set[Node] = set()
        for node in (node for node in nodes if node not in self._homes):
            sources = unstored.intersection(node.all_input_nodes)
            fuses = any(byte_count(node) <= byte_count(x) for x in sources) and is_elementwise(node)
            if fuses and (self.roles[node] is Role.WORK or node.target is aten.clone.default):
                self.roles[node] = "Inductor fuses it with the gather or the padding before it"
            if (fuses or node.target in _MOVEMENTS) and len(node.users) == 1:
                unstored.add(node)

    def _leave_lone_reductions(self, nodes: list[Node]) -> None:
        """Work that shares no tensor with a region would be a kernel of its own there too.

        The gradient of logits is such work. A region would hold its inputs to the last kernel.
        """
        shares: nx.Graph[Node] = nx.Graph()
        for node in nodes:
            if isinstance(self.roles[node], Role) and node.target not in MATMULS:
                sources = (x for x in node.all_input_nodes if element_count(x) > 1)
                shares.add_edges_from((node, x) for x in sources)
        for group in nx.connected_components(shares):
            work = [node for node in group if self.roles[node] is Role.WORK]
            if group.isdisjoint(self._homes) and any(map(reduces, work)):
                self.roles |= dict.fromkeys(work, "no matmul or norm could share its kernel")

    @staticmethod
    def _expands(node: Node) -> bool:
        """An outer product is better computed where it is used."""
        return element_count(node) > sum(map(element_count, node.all_input_nodes))

    def _sink_into_users(self, nodes: list[Node]) -> None:
        wanted: dict[Node, set[_Home | None]] = {}
        """The regions that use each value, with None for Inductor."""
        measured = set(attention.shared_masks(self._homes).values())
        for node in reversed(nodes):
            users = {home for user in node.users for home in wanted.get(user, {None})}
            users |= {None} if node in measured else set()
            if self.roles[node] is Role.WORK and node not in self._homes:
                if len(users) == 1 and (home := next(iter(users))):
                    self._homes[node] = home
                elif len(users) > 1 and widens(node):
                    self.roles[node] = Role.FREE
            wanted[node] = users if self.roles[node] is Role.FREE else {self._homes.get(node)}

    def _leave_copies_of_work_that_is_left(self, nodes: list[Node]) -> None:
        """Inductor's kernel stores in the copy's layout, where a GEMM would have to repack."""
        unstored: set[Node] = set()
        for node in (node for node in nodes if node not in self._homes):
            sources = unstored.intersection(node.all_input_nodes)
            is_view = self.roles[node] is Role.FREE and any(
                byte_count(node) == byte_count(x) for x in sources
            )
            if is_view and node.target is aten.clone.default:
                self.roles[node] = "Inductor fuses it with the work before it"
            elif (is_view or role(node) is Role.WORK) and len(node.users) == 1:
                unstored.add(node)

    def is_free(self, node: Node) -> bool:
        """Whether each region that uses it has a copy."""
        return (self.roles.get(node) or role(node)) is Role.FREE

    def regions(self) -> list[list[Node]]:
        """The members of each region, in the graph's order. Views and constants are not listed."""
        found = defaultdict(list)
        for node in self.roles:
            if node in self._homes:
                found[self._homes[node]].append(node)
        return list(found.values())

    def left(self) -> dict[Node, str]:
        """Why each computation outside the regions is there."""
        return {
            node: kind if isinstance(kind, str) else "it serves no single matmul, norm or quantiser"
            for node, kind in self.roles.items()
            if node not in self._homes and kind is not Role.FREE
        }
