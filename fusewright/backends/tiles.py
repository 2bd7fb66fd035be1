"""What the GEMM skeletons of all backends share: which epilogues fit a tile, layouts and scales."""

from __future__ import annotations

import math

from fusewright.ir import sizes
from fusewright.ir.dtypes import FP8
from fusewright.ir.kernels import (
    AttentionKernel,
    Axes,
    BlockReduce,
    Dot,
    GemmKernel,
    Layout,
    MemoryOp,
    Operand,
    Reduce,
    Scales,
    Scores,
    Unpair,
    extent_of,
    position,
)
from fusewright.ir.sizes import Size

BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128, 256)
"""The extents along M or N of the blocks that an epilogue may work on."""
_LONGEST_SIDE = 128
"""The limit along M, and along N unless a skeleton says that it holds wider blocks."""
QUAD_COLUMNS = 8
"""The columns of an MMA fragment that four neighbouring lanes hold between them."""
WIDEST_HEAD = 256
"""The features of the widest head that a tile holds."""
_MOST_PARTS = 4
_WIDEST_TILE = 256
_NARROWEST_SUBTILE = 32


def block_shape(kernel: GemmKernel, node: BlockReduce) -> tuple[int, int]:
    """M and N of a block. A side that no tile holds is 0."""

    def side(group: Axes) -> int:
        reduced = tuple(axis for axis in group if axis in node.over)
        extent, trails = extent_of(reduced), group[len(group) - len(reduced) :] == reduced
        return extent if trails and isinstance(extent, int) and extent in (1, *BLOCK_SIDES) else 0

    return side(kernel.m), side(kernel.n)


def _pair_widths(kernel: GemmKernel) -> list[Size]:
    """For each `Unpair` along N, the columns from the start of one part to the end of the other."""
    axes = {node.axis for node in kernel.find(Unpair)} - set(kernel.pair_axes)
    return [extent_of(kernel.n[kernel.n.index(a) :]) if a in kernel.n else 0 for a in axes]


def pairs_across_lanes(kernel: GemmKernel, lanes: int) -> bool:
    """Whether a pair spans threads, if so many lanes of a row take two columns each in turn."""
    return any(2 < sizes.estimate(width) <= 2 * lanes for width in _pair_widths(kernel))


def largest_block(kernel: GemmKernel) -> tuple[int, int]:
    """The least M and N of a tile that holds whole blocks and pairs."""
    shapes = [(1, 1), *(block_shape(kernel, node) for node in kernel.find(BlockReduce))]
    shapes += [(1, sizes.estimate(width)) for width in _pair_widths(kernel)]
    return max(m for m, _ in shapes), max(n for _, n in shapes)


def reductions_over_m(kernel: GemmKernel) -> list[Reduce]:
    return [node for node in kernel.find(Reduce) if kernel.reduces_over(node)[0]]


def declines_sum_of_products(kernel: GemmKernel) -> str | None:
    if kernel.is_sum_of_products:
        return "this backend's mainloop does not add several products in one set of accumulators"
    return None


def declines_segmented_b(kernel: GemmKernel) -> str | None:
    if kernel.has_segmented_b:
        return "this backend's mainloop does not switch weights between ranges of columns"
    return None


def segment_grain(kernel: GemmKernel) -> int:
    """The columns that a tile must divide, or 0 unless each segment has its own B."""
    return math.gcd(*(len(s.columns) for s in kernel.segments)) if kernel.has_segmented_b else 0


def declines_switching_b(kernel: GemmKernel, narrowest: int) -> str | None:
    """Why a mainloop cannot pick one segment's B for each tile, of `narrowest` columns or more."""
    if not kernel.has_segmented_b:
        return None
    if kernel.batch or any(b.scales or not b.is_bare for b in kernel.operands("b")):
        return "weights with a batch, block scales or a prologue cannot be switched between tiles"
    grain, inner = segment_grain(kernel), sizes.estimate(extent_of(kernel.n[1:]))
    own = all(dot.columns == s.columns for s in kernel.segments for dot in s.dots)
    alike = len({len(segment.dots) for segment in kernel.segments}) == 1
    if not (own and alike) or grain % narrowest or grain % inner:
        return "no tile divides the columns of each of its weights"
    return None


def dots_by_part(kernel: GemmKernel) -> list[tuple[Dot, ...]]:
    """For each part of a tile its dot, or its dot in each segment if those have their own B."""
    if not kernel.has_segmented_b:
        return [(dot,) for dot in kernel.dots]
    return list(zip(*(segment.dots for segment in kernel.segments), strict=True))


def declines_epilogue(kernel: GemmKernel, widest: int = _LONGEST_SIDE) -> str | None:
    """Why no tile holds what the epilogue needs at once."""
    dots = kernel.segments[0].dots if kernel.segments else kernel.dots
    if len(dots) > _MOST_PARTS:
        return f"its user combines {len(dots)} ranges of columns, and a tile holds {_MOST_PARTS}"
    weights = (b.load for dot in kernel.dots for _, b, _ in dot.products if b.is_bare)
    if len(dots) > 1 and any(b.access.stride(kernel.n) is None for b in weights):
        return "its user combines columns within blocks, which cannot be loaded into one tile"
    m, n = largest_block(kernel)
    odd = any(0 in block_shape(kernel, node) for node in kernel.find(BlockReduce))
    large = m > _LONGEST_SIDE or n > widest or n * kernel.parts > _WIDEST_TILE
    if odd or large or set(_pair_widths(kernel)) - set(BLOCK_SIDES):
        return "its user's blocks do not each lie in one tile"
    if m > 1 and kernel.offsets:
        return "its user's blocks span rows, which may be of different groups"
    return None


def declines_fragments(kernel: GemmKernel, widest: int = _LONGEST_SIDE) -> str | None:
    """Why the epilogue cannot run on MMA fragments, one subtile at a time."""
    if objection := declines_epilogue(kernel, widest):
        return objection
    if pairs_across_lanes(kernel, QUAD_COLUMNS // 2):
        return "its user pairs columns that different threads hold"
    m, n = largest_block(kernel)
    if m > 1 and reductions_over_m(kernel):
        return "its user's blocks span rows, which a reduction of this GEMM divides in another way"
    if n > _LONGEST_SIDE and reductions_over_m(kernel):
        # A warpgroup stores a subtile's partials, one column for each of its threads.
        return f"its user's blocks are over {_LONGEST_SIDE} wide, and this GEMM reduces its columns"
    ranges = set(filter(None, (store.access.columns for store in kernel.stores)))
    subtile = max(_NARROWEST_SUBTILE, n)
    if any(end % subtile or any(end in each[1:] for each in ranges) for end in kernel.boundaries):
        return "its users' ranges of columns overlap, or do not start where a subtile does"
    return None


def declines_heads(kernel: AttentionKernel) -> str | None:
    widths = (kernel.n_extent, *(extent_of(scores.binds) for scores in kernel.find(Scores)))
    if not all(isinstance(width, int) and 0 < width <= WIDEST_HEAD for width in widths):
        return f"the attention skeleton takes heads of a fixed size, up to {WIDEST_HEAD}"
    return None


def has_scaled_mma(elements: tuple[str, str], scale: str, block: int) -> bool:
    """Whether Blackwell's tensor cores take those types of A and B, with such scales."""
    if elements == ("e2m1x2", "e2m1x2"):
        return (scale, block) in (("e4m3", 16), ("e8m0", 32))
    return "e2m1x2" not in elements and (scale, block) == ("e8m0", 32)


def has_plain_scales(kernel: GemmKernel) -> bool:
    """Whether the GEMM has block scales of a kind that no MMA applies."""
    return any(scales.codes is None for scales in kernel.find(Scales))


def promotes(kernel: GemmKernel) -> bool:
    """Whether sums leave the tensor cores every stage: to be scaled, or as FP8 sums lose bits."""
    return kernel.operand_dtype in FP8 or bool(kernel.find(Scales))


def batch_groups(kernel: GemmKernel, op: MemoryOp) -> tuple[Axes, ...]:
    return (kernel.batch,) if set(kernel.batch) & set(kernel.strided(op)) else ()


def operand_layout(kernel: GemmKernel, load: MemoryOp, *, k_major: bool = False) -> Layout:
    """The layout of A or B: K-major, unless the operand is MN-major and the MMA can take that."""
    mn, k = kernel.operand_axes[load]
    is_a = any(load is product.a.body for product in kernel.products)
    # The parts of a tile share one MMA, and so one major order.
    weights = (b for dot in kernel.dots for _, b, own in dot.products if own == k)
    parts = [Operand(load)] if is_a else weights
    mn_major = all(x.is_bare and x.load.access.stride(mn) == 1 for x in parts)
    # A range of K may start unaligned.
    mn_major = mn_major or bool(kernel.k_range)
    # The tensor cores transpose only 16-bit elements, and a group's rows may start unaligned.
    if k_major or load.dtype.size != 2 or (is_a and kernel.offsets):
        mn_major = False
    return Layout((*((mn, k) if mn_major else (k, mn)), *batch_groups(kernel, load)))


def is_k_major(kernel: GemmKernel, load: MemoryOp, layout: Layout) -> bool:
    return layout.groups[0] == kernel.operand_axes[load][1]


def scale_grain(kernel: GemmKernel, operand: Operand, run: int) -> int:
    """The longest divisor of `run` such that aligned runs of that many M or N share a scale."""
    scales, (mn, _) = operand.scales, kernel.operand_axes[operand.body]
    assert scales is not None
    if scales.access.among(mn):
        return 1
    if scales.mn is None:
        return run
    start = sizes.substitute(scales.mn, {axis.name: 0 for axis in mn})
    step = sizes.coefficient(scales.mn, mn[-1].name) if mn else 1
    if not isinstance(start, int) or not isinstance(step, int) or not step:
        return 1
    if scales.mn != start + step * position(mn) or scales.block[0] % step:
        return 1
    return math.gcd(run, scales.block[0] // step, start // step)
