"""The keys that a mask in memory leaves each query, which Inductor measures once for all layers.

Our attention walks only that range of keys. Where the mask is zero all through it, as causal masks,
windows and padding are, the kernel does not read the mask at all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusewright.integrations.inductor import attention
from fusewright.integrations.inductor.nodes import Role, aten, role, value

_HIDING = 2.0**15
"""A key that the mask puts so far below another weighs nothing. The lowest float16 does that."""
_PREPARATIONS = aten.where.self, aten.constant_pad_nd.default
"""With views and constants, what PyTorch does to a mask in each call."""


class KeyRange(NamedTuple):
    """Each has one element for each row of the mask."""

    first: Node
    end: Node
    is_plain: Node
    """Whether the mask is zero from `first` up to `end`."""


def merge_masks(graph: Graph) -> None:
    """Give one node to the calls that each prepare the same mask."""
    found: dict[Any, Node] = {}

    def shared(node: Node) -> Node:
        if node.target not in _PREPARATIONS and role(node) is not Role.FREE:
            return node
        return found.setdefault((node.target, map_arg((node.args, node.kwargs), shared)), node)

    for node in graph.nodes:
        if node.target in attention.KERNELS and (mask := attention.Call.of(node).mask):
            node.replace_input_with(mask, shared(mask))


def _measured(mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A NaN hides nothing, so that it reaches the result."""
    rows = (mask[..., :1, :, :] if mask.ndim > 2 else mask).float()
    hidden = (rows - rows.amax(-1, keepdim=True) <= -_HIDING) | (rows == -math.inf)
    key = torch.arange(rows.shape[-1], dtype=torch.int32, device=rows.device)
    first = torch.where(hidden, torch.iinfo(key.dtype).max, key).amin(-1, keepdim=True)
    end = torch.where(hidden, 0, key + 1).amax(-1, keepdim=True)
    zeros = (~hidden & (rows == 0)).sum(-1, keepdim=True)
    return first, end, zeros >= end - first


def _key_range(mask: Node, user: Node) -> KeyRange:
    with value(mask).fake_mode:
        work = fwd_only(_measured, [value(mask)]).graph
    inputs = dict.fromkeys(work.find_nodes(op="placeholder"), mask)
    with mask.graph.inserting_before(user):
        nodes: Any = mask.graph.graph_copy(work, inputs)
    return KeyRange(*nodes)


def key_ranges(nodes: Iterable[Node]) -> dict[Node, KeyRange]:
    """For each call of attention among `nodes` whose heads share a mask."""
    masks = attention.shared_masks(nodes)
    first_users = {mask: node for node, mask in reversed(masks.items())}
    ranges = {mask: _key_range(mask, user) for mask, user in first_users.items()}
    return {node: ranges[mask] for node, mask in masks.items()}
