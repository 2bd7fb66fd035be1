"""The primitives on torch tensors, as far as a Graph and a kernel share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fusewright.ir.dtypes import DTYPES, RAW, DType
from fusewright.ir.graph import Node
from fusewright.ir.kernels import Pointwise
from fusewright.ir.ops import identity
from fusewright.torch_types import TO_TORCH

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def held_as(dtype: DType) -> torch.dtype:
    """The PyTorch type that holds `dtype`. Types that are only moved are held as bytes."""
    return torch.uint8 if dtype.kind == "bits" else TO_TORCH[dtype]


def raw(x: torch.Tensor) -> torch.Tensor:
    return x.view(TO_TORCH[RAW[x.element_size()]])


def _or_zero(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A kernel cannot raise, so an integer division by zero is defined to give 0."""
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


def _pack_e2m1(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    def code(x: torch.Tensor) -> torch.Tensor:
        # A tie goes to the even code, so it passes only every other midpoint.
        size = x.abs()
        passed = [size >= at if number % 2 else size > at for number, at in enumerate(_MIDPOINTS)]
        return torch.stack(passed).sum(0) + 8 * (x.signbit() & ~x.isnan())

    return (code(low) + 16 * code(high)).to(torch.uint8)


_OPS: dict[str, Callable[..., torch.Tensor]] = {
    "exp": torch.exp,
    "exp2": torch.exp2,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "rcp": torch.reciprocal,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "roundeven": torch.round,
    "pow": torch.pow,
    "neg": torch.neg,
    "abs": torch.abs,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "div": torch.div,
    "floordiv": _or_zero(torch.floor_divide),
    "mod": _or_zero(torch.remainder),
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "invert": torch.bitwise_not,
    "bitand": torch.bitwise_and,
    "bitor": torch.bitwise_or,
    "bitxor": torch.bitwise_xor,
    "eq": torch.eq,
    "ne": torch.ne,
    "lt": torch.lt,
    "le": torch.le,
    "pack_e2m1": _pack_e2m1,
    "select": torch.where,
}

_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def _cast(x: torch.Tensor, source: DType, target: DType) -> torch.Tensor:
    x = x.to(TO_TORCH[source.wide])
    if target.kind == "float":
        x = x.float()
    elif target.kind == "int" and source.kind == "float":
        # As the hardware does: NaN gives 0 and the rest saturates.
        limits = torch.iinfo(TO_TORCH[target])
        x = (x.round() if target.limits else x.trunc()).nan_to_num(0).double()
        inside = x.clamp(limits.min, min(limits.max, 2**63 - 1024)).long()
        x = torch.where(x >= 2.0**63, limits.max, inside)
    if target.limits and source.kind != "bool":
        x = x.clamp(*target.limits)
    return x.to(TO_TORCH[target])


def pointwise(node: Node | Pointwise, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    if isinstance(node, Node) and node.op == "const":
        return torch.tensor(node.attrs["value"], dtype=TO_TORCH[node.dtype], device="cpu")
    if node.op == "cast":
        return _cast(operands[0], node.operand.dtype, node.dtype)
    if node.op == "bitcast":
        return operands[0].view(held_as(node.dtype))
    return _OPS[node.op](*operands)


def reduced(kind: str, dtype: DType, x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """Reduce `axes` of `x`, and keep them with size 1."""
    if any(x.shape[axis] == 0 for axis in axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.new_full(shape, identity(kind, dtype))
    return _REDUCTIONS[kind](x, tuple(axes), keepdim=True).to(x.dtype) if axes else x


def summable(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    """An operand of a matmul that gives `dtype`. Sums of int8 products are exact in float64."""
    return x.float() if dtype.kind == "float" else x.double()


def decoded(x: torch.Tensor, code: str) -> list[torch.Tensor]:
    """Bytes as the floats that they stand for. Packed FP4 gives the even and the odd ones."""
    if code != "e2m1x2":
        return [x.view(TO_TORCH[DTYPES[code]]).float()]
    table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device="cpu")
    return [table[raw(x).long() >> shift & 15] for shift in (0, 4)]


def swizzled(row: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Where a scale lies in the swizzled layout, among those of the same 128 rows."""
    return index // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + index % 4


def summed(product: torch.Tensor, dtype: DType) -> torch.Tensor:
    return product if dtype.kind == "float" else product.long().int()


def segments(offsets: Sequence[int], rows: int) -> list[tuple[int, range]]:
    """The rows before all groups, those of each, and those after, each with the nearest group."""
    marks = [0, *(min(max(offset, 0), rows) for offset in offsets), rows]
    groups = [0, *range(len(offsets) - 1), len(offsets) - 2]
    return [(group, range(*marks[i : i + 2])) for i, group in enumerate(groups)]
