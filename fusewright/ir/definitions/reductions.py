"""The ops that combine many elements: reductions, and matmuls with their scales and groups."""

from __future__ import annotations

from typing import Any

from fusewright.ir import sizes
from fusewright.ir.builder import Builder, broadcast_shape
from fusewright.ir.definitions.base import Op, constant_like, defines, is_tuple_of
from fusewright.ir.dtypes import BF16, E2M1X2, E4M3, E5M2, E8M0, F16, F32, I8, I32, I64
from fusewright.ir.graph import SCALE_K, Node, elements_of, multipliable
from fusewright.ir.invalid import require
from fusewright.ir.ops import REDUCTIONS, identity

BLOCK_SCALED_CODES = [
    (element.name, scale.name) for element in (E2M1X2, E4M3, E5M2) for scale in (E4M3, E8M0)
]
"""The types of elements and of scales that a block-scaled operand can be stored in."""


@defines("reduce")
class Reduce(Op):
    """The sum, maximum or minimum over `axes`, which the result lacks. NaN propagates."""

    keeps_type = True

    def check(self, node: Node, x: Node, *, kind: Any, axes: Any) -> None:
        require(kind in REDUCTIONS, f"`kind` must be one of {list(REDUCTIONS)}", node)
        require(x.dtype in (F32, I32, I64), "takes f32, i32 or i64", node)
        require(is_tuple_of(int, axes), "`axes` must be a tuple of integers", node)
        known = tuple(axis for axis in range(len(x.shape)) if axis in axes)
        require(axes == known, "`axes` must be rising axes of the operand", node)
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        require(node.shape == kept, f"the shape must be {list(kept)}", node)

    def fold(self, node: Node) -> Node | None:
        count = sizes.product(node.operand.shape[axis] for axis in node.attrs["axes"])
        if count == 0:
            return constant_like(node, identity(node.attrs["kind"], node.dtype))
        return Builder(node.origin).reshape(node.operand, node.shape) if count == 1 else None


def check_codes(node: Node, elements: Node, scales: Node, codes: Any) -> None:
    known = codes in BLOCK_SCALED_CODES
    require(known, "`codes` must name the types of the elements and of the scales", node)
    require(elements.dtype.size == scales.dtype.size == 1, "takes bytes", node)


@defines("scaled")
class Scaled(Op):
    """x times a scale for each `block` of its last two axes. A scale axis of 1 covers all.

    In f32 this is only an operand of a matmul. In a 16-bit type it is rounded, like any value.
    With `codes`, both operands are bytes that stand for those types, and the MMA decodes them.
    `swizzled` scales then have one row for each row of tiles in the swizzled layout.
    """

    def check(
        self,
        node: Node,
        x: Node,
        scales: Node,
        *,
        block: Any,
        codes: Any = None,
        swizzled: Any = False,
    ) -> None:
        valid = is_tuple_of(int, block) and len(block) == 2 and min(block) > 0
        require(valid, "`block` must be two positive integers", node)
        matrices = len(x.shape) == len(scales.shape) >= 2
        require(matrices and node.shape == x.shape, "keeps a shape", node)
        if codes or swizzled:
            check_codes(node, x, scales, codes)
            require(node.dtype == F32, "with `codes` gives f32", node)
            return
        require(node.dtype in (F32, BF16, F16) and scales.dtype == F32, "takes f32 scales", node)
        require(x.dtype.kind in ("int", "float"), "takes numbers", node)
        lengths = (*[1] * (len(x.shape) - 2), *block)
        for size, count, length in zip(x.shape, scales.shape, lengths, strict=True):
            require(count in (1, sizes.blocks(size, length)), "needs a scale for each block", node)


def _check_offsets(node: Node, offsets: Node) -> None:
    valid = offsets.dtype == I32 and len(offsets.shape) == 1
    require(valid and not sizes.at_most(offsets.shape[0], 1), "takes i32[G + 1] offsets", node)


@defines("matmul")
class Matmul(Op):
    """(..., M, K) by (..., K, N), summed in f32, or for plain i8 in i32. Leading axes broadcast.

    With offsets it is (M, K) by (G, K, N): rows from offsets[g] up to offsets[g + 1] meet b[g],
    and all others give zeros. With `ragged="k"` it is (M, K) by (K, N) instead, and gives a matrix
    for each group, from that range of K alone. `online` says that A is the rounded exponentials of
    a softmax, and that a kernel may round them around a running maximum.
    """

    def check(
        self,
        node: Node,
        a: Node,
        b: Node,
        offsets: Node | None = None,
        *,
        online: Any = True,
        ragged: Any = None,
    ) -> None:
        require(
            ragged is None or (ragged == "k" and bool(offsets)),
            '`ragged` is "k", with offsets',
            node,
        )
        require(online is True, "`online` is either True or left out", node)
        require(min(len(a.shape), len(b.shape)) >= 2, "takes matrices", node)
        require(a.shape[-1] == b.shape[-2], "the inner sizes must match", node)
        self._check_types(node, a, b)
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        if offsets is not None:
            _check_offsets(node, offsets)
            groups = (offsets.shape[0] - 1,)
            of_b, batch = ((), groups) if ragged else (groups, ())
            grouped = len(a.shape) == 2 and b.shape[:-2] == of_b
            require(
                grouped,
                f"with G + 1 offsets takes (M, K) and ({'' if ragged else 'G, '}K, N)",
                node,
            )
            require(not ragged or a.dtype in (BF16, F16), "with a ragged K takes 16 bits", node)
        dtype = I32 if a.dtype == b.dtype == I8 else F32
        shaped = batch is not None and node.shape == (*batch, a.shape[-2], b.shape[-1])
        require(shaped and node.dtype == dtype, f"gives {dtype}[..., M, N]", node)

    def _check_types(self, node: Node, a: Node, b: Node) -> None:
        coded = [x for x in (a, b) if elements_of(x) is not x and "codes" in x.attrs]
        if coded:
            packed = [x.attrs["codes"][0] == E2M1X2.name for x in coded]
            alike = len(coded) == 2 and packed[0] == packed[1]
            require(alike, "with `codes` takes two FP4 or two FP8 operands", node)
            return
        fit = multipliable(elements_of(a).dtype, elements_of(b).dtype)
        require(fit, "takes two f16, two bf16, two i8 or two 8-bit floats", node)
        for x, k_axis in ((a, -1), (b, -2)):
            if elements_of(x) is not x and x.operands[1].shape[k_axis] != 1:
                coarse = x.attrs["block"][k_axis] % SCALE_K == 0
                require(coarse, f"takes f32 scales for multiples of {SCALE_K} of K", node)

    def fold(self, node: Node) -> Node | None:
        return constant_like(node, 0) if node.operands[0].shape[-1] == 0 else None

    def first_version(self, node: Node) -> int:
        return 3 if node.attrs else 1


@defines("group_of_row")
class GroupOfRow(Op):
    """For rows 0, 1, 2, ...: how many offsets, leaving out the first and last, are at most it."""

    def check(self, node: Node, offsets: Node) -> None:
        _check_offsets(node, offsets)
        require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)

    def fold(self, node: Node) -> Node | None:
        return constant_like(node, 0) if node.operand.shape == (2,) else None
