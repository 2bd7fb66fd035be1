"""Matmuls of plain and quantised operands. Only 4-bit integers in groups are rounded.

These are the type rules of `@`, the same on every target and on the CPU. Whether a target's MMA
decodes an operand itself is decided later, by the pass `scale_in_mma`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.frontend import build
from fusewright.frontend.mutation import viewed
from fusewright.frontend.offsets import boundaries
from fusewright.frontend.solver import Priority, Solver
from fusewright.ir.dtypes import BF16, F16, F32, FP8, I8, I32, DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import SCALE_K, Node, multipliable
from fusewright.ir.ops import VIEWS


@dataclass(frozen=True)
class Factor:
    """An operand as it is stored: elements, and if it is quantised a scale for each block."""

    elements: Node
    scales: Node | None = None
    block: tuple[int, int] = (1, 1)
    transposed: bool = False
    exact_in: tuple[DType, ...] = ()
    """The 16-bit types that hold each element times its scale."""
    composite: Node | None = None
    """The same operand as a `dequantize`, if its format is one that an MMA may decode."""
    rounds: bool = False
    """True if each element times its scale is to be rounded to the elements' 16-bit type."""

    def as_matrix(self) -> Factor:
        """A vector as one row."""

        def row(x: Node) -> Node:
            return build.node("reshape", [x], x.dtype, (1, *x.shape))

        if composite := self.composite:
            data, scales = composite.operands
            operands = row(data), scales if "swizzled" in composite.attrs else row(scales)
            composite = replace(composite, operands=operands, shape=(1, *composite.shape))
        elements = row(self.elements)
        return replace(
            self, elements=elements, scales=self.scales and row(self.scales), composite=composite
        )

    def is_fine(self, k_axis: int) -> bool:
        """Whether its scales change along K, and cannot be applied to partial sums."""
        axis = -3 - k_axis if self.transposed else k_axis
        varies = self.scales is not None and self.scales.shape[axis] != 1
        return varies and (self.rounds or self.block[axis] % SCALE_K != 0)

    def oriented(self, x: Node) -> Node:
        return build.builder().transpose(x) if self.transposed else x

    def operand(self, k_axis: int, dtype: DType | None) -> Node:
        """With its elements in `dtype`, or else as they are."""
        x, scales, block = self.elements, self.scales, self.block
        if scales is None:
            return self.oriented(build.cast(x, dtype or x.dtype))
        if not self.is_fine(k_axis):
            x, scales = self.oriented(build.cast(x, dtype or x.dtype)), self.oriented(scales)
            block = block[::-1] if self.transposed else block
            return build.node("scaled", [x, scales], F32, x.shape, block=block)
        if dtype is None or not (self.rounds or dtype in self.exact_in):
            fix = "Make the other operand bfloat16, or round" if self.exact_in else "Round"
            raise FusewrightError(
                f"The scales of an operand of `@` do not each cover a multiple of {SCALE_K} "
                f"of K, and applying them first would round. {fix} it yourself, with "
                f"`.dequantize().to(torch.{(dtype or BF16).torch_name})`."
            )
        if self.composite:
            return self.oriented(replace(self.composite, dtype=dtype))
        return self.oriented(build.node("scaled", [x, scales], dtype, x.shape, block=block))


def _narrowed(x: Node) -> Node:
    """The 16-bit value of which `x` is a widened copy, through any views. Otherwise `x`."""
    views, source = [], x
    while source.op in VIEWS:
        views.append(source)
        source = source.operand
    widened = source.op == "cast" and source.dtype == F32 and source.operand.dtype in (F16, BF16)
    return viewed(source.operand, views[::-1]) if widened else x


def _common_type(a: Factor, b: Factor) -> DType | None:
    """None if both can be multiplied as they are. A 16-bit type holds any narrower element."""
    left, right = a.elements.dtype, b.elements.dtype
    wide = next((dtype for dtype in (left, right) if dtype in (F16, BF16)), BF16)
    for side, factor in (("left", a), ("right", b)):
        if factor.scales is None and factor.elements.dtype not in (F16, BF16, I8, *FP8):
            raise FusewrightError(
                f"The {side} operand of `@` is {factor.elements.dtype.torch_name}, and a matmul "
                "takes 16-bit floats, FP8, int8 or a `fw.Quantized`. Round it first, with "
                f"`.to(torch.{wide.torch_name})`."
            )
    if multipliable(left, right) and not (a.is_fine(-1) or b.is_fine(-2)):
        return None
    if a.scales is None and b.scales is None:
        raise FusewrightError(
            f"The operands of `@` are {left.torch_name} and {right.torch_name}. Give them one "
            f"type, with `.to(torch.{wide.torch_name})`."
        )
    return wide


def _operands(solver: Solver, left: Factor, right: Factor) -> tuple[Node, Node, DType]:
    if left.elements.dtype == right.elements.dtype == F32:
        # Products of 16-bit values are exact in fp32, and are summed in it either way.
        a, b = _narrowed(left.elements), _narrowed(right.elements)
        if a.dtype == b.dtype and left.scales is None and right.scales is None:
            left, right = replace(left, elements=a), replace(right, elements=b)
    common = _common_type(left, right)
    a, b = left.operand(-1, common), right.operand(-2, common)
    if not solver.unify(a.shape[-1], b.shape[-2]):
        transposed = solver.hint(a.shape[-1]) == solver.hint(b.shape[-1])
        raise FusewrightError(
            f"Shapes {build.describe(solver, a.shape)} and {build.describe(solver, b.shape)} "
            f"cannot be multiplied: {solver.hint(a.shape[-1])} columns meet "
            f"{solver.hint(b.shape[-2])} rows. "
            + ("Transpose the right operand, with `.mT`." if transposed else "Make those equal.")
        )
    # A weight's N and K are fixed. A K that counts tokens, as in `dy.T @ x`, is no weight's.
    # Nor is the N of a batch that has changed between calls, as attention's keys do.
    is_weight = len(b.shape) == 2 or len(a.shape) == 2
    (solver.specialise if is_weight else solver.prefer_fixed)(b.shape[-1], up_to=Priority.DEFAULT)
    solver.prefer_fixed(b.shape[-2], up_to=Priority.DEFAULT)
    return a, b, I32 if a.dtype == b.dtype == I8 else F32


def matmul(solver: Solver, left: Factor, right: Factor) -> Node:
    ranks = len(left.elements.shape), len(right.elements.shape)
    if not all(ranks):
        raise FusewrightError("`@` takes vectors or matrices. To scale by a number, use `*`.")
    left = left.as_matrix() if ranks[0] == 1 else left
    right = replace(right.as_matrix(), transposed=True) if ranks[1] == 1 else right
    a, b, dtype = _operands(solver, left, right)
    batch = build.broadcast_shape(solver, [a.shape[:-2], b.shape[:-2]])
    m_and_n = a.shape[-2], b.shape[-1]
    product = build.node("matmul", [a, b], dtype, (*batch, *m_and_n))
    kept = [size for size, rank in zip(m_and_n, ranks, strict=True) if rank > 1]
    return build.node("reshape", [product], dtype, (*batch, *kept)) if 1 in ranks else product


def grouped_matmul(solver: Solver, left: Factor, right: Factor, offsets: Node) -> Node:
    rows, weights = left.elements.shape, right.elements.shape
    if (len(rows), len(weights)) != (2, 3):
        raise FusewrightError(
            f"`grouped_matmul` got the shapes {build.describe(solver, rows)} and "
            f"{build.describe(solver, weights)}. Give (M, K) rows and (G, K, N) weights."
        )
    offsets = boundaries(solver, offsets, weights[0])
    a, b, dtype = _operands(solver, left, right)
    return build.node("matmul", [a, b, offsets], dtype, (a.shape[0], b.shape[-1]))
