"""What each node of Inductor's graph is to us. No test here adds a guard on a symbolic size."""

from __future__ import annotations

import enum
import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fusewright.frontend.aten import table
from fusewright.frontend.aten.structured import are_row_scales
from fusewright.pytrees import leaves
from fusewright.runtime.custom_op import meta_example
from fusewright.torch_types import TO_TORCH

aten, prims = torch.ops.aten, torch.ops.prims

CONVERT = prims.convert_element_type.default
HALVES = torch.float16, torch.bfloat16

_TYPES = {theirs for ours, theirs in TO_TORCH.items() if ours.kind != "bits"}
MATMULS = aten.mm.default, aten.addmm.default, aten._int_mm.default
_STATISTICS = aten.mean.dim, aten.var.correction, aten.var_mean.correction
_REDUCTIONS = aten.sum, aten.mean, aten.amax, aten.amin, aten.any
_FREE = aten.clone, aten.full, aten.scalar_tensor, prims.iota
_DIVISIONS = aten.remainder, aten.fmod, aten.floor_divide


class Role(enum.Enum):
    SEED = "A matmul, a norm's statistic, a column sum or a quantiser, around which a region grows."
    WORK = "A computation that may join a region."
    FREE = "A view or a constant. Each region that uses it has a copy of its own."


def value(node: Any) -> Any:
    """The fake tensor or the symbolic size that a node stands for. A constant stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def device_of(node: Node) -> torch.device:
    device: torch.device = leaves(value(node))[0].device
    return device


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Its results, with a hint in the place of each symbolic size."""
    return [meta_example(x) for x in leaves(value(node)) if isinstance(x, torch.Tensor)]


def element_count(node: Node) -> int:
    """Of its largest tensor."""
    return max((x.numel() for x in tensors_of(node)), default=0)


def byte_count(node: Node) -> int:
    return sum(x.nbytes for x in tensors_of(node))


def before_writes(graph: Graph) -> list[Node]:
    """Writes to arguments come last. Nothing may move past one."""

    def is_pure(node: Node) -> bool:
        op = node.target
        return not (isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable)

    return list(itertools.takewhile(is_pure, graph.nodes))


def _is_narrow(dtype: torch.dtype) -> bool:
    """Whether casts to it saturate here, and arithmetic in it does not wrap."""
    return dtype != torch.bool and dtype.itemsize < (2 if dtype.is_floating_point else 4)


def _misfit(node: Any) -> str | None:
    """Why no kernel can take the node's operands and results."""
    values = leaves([value(x) for x in (node, *node.all_input_nodes)])
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if not tensors or not all(isinstance(x, torch.Tensor | torch.SymInt | int) for x in values):
        return "it computes with symbolic numbers"
    if free_unbacked_symbols(values):
        return "a size depends on data"
    if foreign := [x.dtype for x in tensors if x.dtype not in _TYPES]:
        return f"kernels cannot hold {foreign[0]}"
    # With `dynamic=True`, a float such as a norm's `eps` is a scalar on the CPU.
    takes_scalars = tensors[0].dtype == torch.float32 and torch.Tag.pointwise in node.target.tags
    devices = {x.device for x in tensors if x is tensors[0] or x.ndim or not takes_scalars}
    if len(devices) > 1 or tensors[0].device.type not in ("cpu", "cuda"):
        return "its tensors are not all on one GPU"
    if any(x.layout != torch.strided or not meta_example(x).numel() for x in tensors):
        return "a tensor is sparse or empty"
    return None


def _bounds(node: Any) -> tuple[float, float, bool]:
    """The least and the greatest value that clamps leave `node`, and whether it is whole."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in (aten.clamp_min, aten.clamp_max) and node.target is not CONVERT:
        whole = node.target in (aten.round.default, aten.floor.default, aten.ceil.default)
        return -torch.inf, torch.inf, whole or not value(node).is_floating_point()
    (low, high, whole), limit = _bounds(node.args[0]), node.args[1]
    if node.target is CONVERT and limit.is_floating_point:
        # The bounds of interest have so few bits that no rounding passes them.
        return (low, high, whole) if limit.itemsize > 1 else (-torch.inf, torch.inf, False)
    if not isinstance(limit, int | float):
        return -torch.inf, torch.inf, False
    keep = max if packet is aten.clamp_min else min
    return keep(low, limit), keep(high, limit), whole and limit % 1 == 0


def _of_narrowing(node: Node) -> Role | str:
    """Our casts round and saturate, and PyTorch's do not. They agree after a round and a clamp."""
    dtype = value(node).dtype
    low, high, whole = _bounds(node.args[0])
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    exact = limits.min <= low and high <= limits.max and (whole or dtype.is_floating_point)
    if exact and dtype.itemsize == 1:
        return Role.SEED
    return f"its operand is not rounded and clamped to the range of {dtype}"


def _is_last_axis(node: Node, dims: Any) -> bool:
    rank = value(node.all_input_nodes[0]).ndim
    return rank > 0 and [dim % rank for dim in leaves(dims or ())] == [rank - 1]


def _are_leading_axes(node: Node, dims: Any) -> bool:
    """Whether `dims` are all axes but the last, as in the gradient of a bias or a gain."""
    rank = value(node.all_input_nodes[0]).ndim
    return rank > 1 and sorted(dim % rank for dim in leaves(dims or ())) == [*range(rank - 1)]


def widens(node: Node) -> bool:
    """Whether it is a cast from 16 to 32 bits, which is cheaper to repeat than to store."""
    if node.target is not CONVERT:
        return False
    return value(node.args[0]).dtype in HALVES and value(node).dtype == torch.float32


def _of_scaled_mm(node: Node) -> Role | str:
    if not are_row_scales(*(meta_example(value(scale)).shape for scale in node.args[2:4])):
        return "its scales are in blocks"
    return "its result is FP8" if _is_narrow(value(node).dtype) else Role.SEED


def _of_operator(node: Node, op: Any) -> Role | str:
    packet, second = op.overloadpacket, node.args[1] if node.args[1:] else None
    if op in MATMULS:
        dtype = value(node.args[-1]).dtype
        return Role.SEED if dtype in (*HALVES, torch.int8) else f"its operands are {dtype}"
    if op is aten._scaled_mm.default:
        return _of_scaled_mm(node)
    if op in _STATISTICS and _is_last_axis(node, second):
        return Role.SEED
    sums_floats = op is aten.sum.dim_IntList and value(node).is_floating_point()
    if sums_floats and _are_leading_axes(node, second):
        return Role.SEED
    if op is aten.view.dtype or packet in _DIVISIONS or node.kwargs.get("rounding_mode"):
        return "only some of its forms have a primitive"
    if packet in _FREE or table.find(op, table.VIEWS):
        return Role.FREE
    if op is CONVERT and _is_narrow(value(node).dtype):
        return _of_narrowing(node)
    if op is aten.cat.default:
        return Role.WORK if _is_last_axis(node, second) else "it joins rows, as a cache does"
    if packet in _REDUCTIONS or table.find(op, table.POINTWISE):
        return "narrow types wrap in PyTorch" if _is_narrow(value(node).dtype) else Role.WORK
    return "it is no matmul, norm or elementwise operation"


def role(node: Node) -> Role | str:
    """The node's role, or the reason why it stays with Inductor."""
    if node.target is operator.getitem:
        whole = role(node.all_input_nodes[0])
        return Role.WORK if whole is Role.SEED else whole
    if not isinstance(node.target, torch._ops.OpOverload):
        return "it is no ATen operator"
    return _misfit(node) or _of_operator(node, node.target)


def reduces(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _REDUCTIONS


def is_elementwise(node: Node) -> bool:
    kind, tags = role(node), getattr(node.target, "tags", ())
    return kind is Role.FREE or (kind is Role.WORK and torch.Tag.pointwise in tags)
