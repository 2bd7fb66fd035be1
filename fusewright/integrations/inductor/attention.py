"""Which calls of PyTorch's attention kernels we take, and their arguments in one form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from torch.nn.functional import scaled_dot_product_attention

from fusewright.integrations.inductor.nodes import HALVES, aten, value
from fusewright.runtime.custom_op import meta_example, size_hint

KERNELS = [
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
]
_FEW_QUERIES = 16


def is_among(nodes: Iterable[Node]) -> bool:
    return any(node.target in KERNELS for node in nodes)


def spread_masks_over_keys(graph: GraphModule) -> None:
    """In Dynamo's graph, copy each mask that repeats one element for all keys.

    PyTorch's fused kernels refuse such a mask, and its fallback stores the scores in fp32. Some
    versions of `transformers` make one for encoders, and only while they are being compiled.
    """
    for node in graph.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        mask = node.kwargs.get("attn_mask") or next(iter(node.args[3:]), None)
        example = mask.meta.get("example_value") if mask else None
        if example is not None and example.ndim and statically_known_true(example.stride(-1) == 0):
            with graph.graph.inserting_before(node):
                node.replace_input_with(mask, graph.graph.call_method("contiguous", (mask,)))
    graph.recompile()


class Call(NamedTuple):
    query: Node
    key: Node
    value: Node
    mask: Node | None
    dropout_p: float
    is_causal: bool
    scale: float | None

    @classmethod
    def of(cls, node: Any) -> Call:
        names = (argument.name for argument in node.target._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        mask = given.get("attn_bias") or given.get("attn_mask")
        rest = given.get("dropout_p", 0.0), given.get("is_causal", False), given.get("scale")
        return cls(given["query"], given["key"], given["value"], mask, *rest)

    @property
    def shares_heads(self) -> bool:
        return bool(value(self.query).shape[1] != value(self.key).shape[1])

    @property
    def has_bias(self) -> bool:
        """Whether its mask is other than a row of keys for each query, the same in all heads."""
        if self.mask is None:
            return False
        mask = meta_example(value(self.mask))
        by_head = mask.ndim > 2 and mask.shape[-3] > 1 and mask.stride(-3) != 0
        return by_head or mask.shape[-1:] != (size_hint(value(self.key).shape[2]),)


def shared_masks(nodes: Iterable[Node]) -> dict[Node, Node]:
    """The mask of each call among `nodes` whose heads have the same one."""
    calls = {node: Call.of(node) for node in nodes if node.target in KERNELS}
    return {node: call.mask for node, call in calls.items() if call.mask and not call.has_bias}


def objection(node: Node) -> str | None:
    """Why a call of one of the `KERNELS` stays with PyTorch."""
    call = Call.of(node)
    q, k, v = map(value, call[:3])
    if call.dropout_p or [user.args[1] for user in node.users] != [0]:
        return "this attention is part of training"
    if q.dtype not in HALVES or not isinstance(call.scale, float | None):
        return "this attention is not in 16 bits with a constant scale"
    if not all(is_concrete_int(x.shape[axis]) for x in (q, k, v) for axis in (1, 3)):
        return "the heads of this attention have symbolic sizes"
    if call.is_causal and not statically_known_true(q.shape[2] == k.shape[2]):
        return "PyTorch's kernels differ on causal masks that are not square"
    if call.has_bias and size_hint(q.shape[2]) > _FEW_QUERIES:
        return "with many queries and a bias for each head, our attention is no faster"
    return None
