"""A prologue, as a function that gives one stage of an operand.

Its tile has a line for each row or column, and the operand's dense direction runs along the lines.
The last axes of that direction have dimensions of their own, so a byte of two nibbles or the scale
of a block is loaded once, and not once for each element.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.backends import prologues
from fusewright.backends.triton.lanes import Lanes
from fusewright.backends.triton.tile import Tile
from fusewright.backends.vectors import contiguous_along
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, GemmKernel, Layout, MemoryOp, Operand, extent_of
from fusewright.ir.sizes import Size

_ELEMENTS_IN_AN_ITEM = 1, 2, 4, 8
"""Any tile holds whole runs of these, so a packed load's lanes are its items in order."""


class Span(NamedTuple):
    """The part of a group of axes that one stage covers."""

    axes: Axes
    lanes: int
    start: str
    end: Size | str
    """As in `Tile.bind`, text means that `start` need not be a multiple of `lanes`."""


def layout_of(plan: Lanes, kernel: GemmKernel, operand: Operand, load: MemoryOp) -> Layout | None:
    """Vectors for the largest load of a prologue, if it is dense along the tile's lines."""
    if kernel.unpadded or load is not prologues.largest_load(kernel, operand):
        return None
    mn, k = kernel.operand_axes[operand.body]
    run = list(k if prologues.runs_along_k(kernel, operand) else mn)
    packed: Axes = ()
    while run and not kernel.varies_along(load, (run[-1],)):
        packed = (run.pop(), *packed)
    dense: Axes = ()
    while run and load.access.stride((run[-1], *dense)) == 1:
        dense = (run.pop(), *dense)
    if extent_of(packed) not in _ELEMENTS_IN_AN_ITEM:
        return None
    return plan.with_vectors(load, contiguous_along(kernel, load, dense))


def _split(run: Span) -> tuple[Axes, Axes, int]:
    """The leading axes, the trailing ones that a stage holds whole, and the lanes that are left."""
    count, lanes = len(run.axes), run.lanes
    while count > 1 and isinstance(n := run.axes[count - 1].extent, int) and lanes % n == 0:
        count, lanes = count - 1, lanes // n
    return run.axes[:count], run.axes[count:], lanes


def _bind_run(tile: Tile, run: Span) -> None:
    flat, whole, lanes = _split(run)
    start, end = f"{run.start} // {run.lanes // lanes}".removesuffix(" // 1"), run.end
    if whole:
        end = extent_of(flat)
    if flat[1:] and sizes.divide(flat[-1].extent, lanes) is not None:
        # The stage lies within one step of the outer axes, so those are scalars.
        tile.unravel(flat, f"({start})")
        flat, start, end = flat[-1:], flat[-1].name, flat[-1].extent
    tile.bind("run", flat, 1, lanes, start, end)
    tile.bind_blocks(whole, 2)


def _parameters(tile: Tile, kernel: GemmKernel, operand: Operand) -> list[str]:
    names = [axis.name for axis in kernel.batch if kernel.varies_along(operand.body, (axis,))]
    for load in operand.loads:
        name = tile.accesses[load]
        names += [name, *(f"{name}_{axis.name}" for axis in kernel.strided(load))]
    return [*names, *kernel.signature.symbols]


def call(outer: Tile, operand: Operand, mn: Span, k: Span, k_dim: int) -> str:
    """Add the function to the module, and spell a call. Its result has K along `k_dim`."""
    kernel = outer.kernel
    assert isinstance(kernel, GemmKernel)
    given = {"first": mn.start, "start": k.start}
    mn, k = mn._replace(start="first"), k._replace(start="start")
    if isinstance(mn.end, str):
        given["end"], mn = mn.end, mn._replace(end="end")
    along_k = prologues.runs_along_k(kernel, operand)
    lines, run = (mn, k) if along_k else (k, mn)

    tile = Tile(outer.plan, outer.variant, 2 + len(_split(run)[1]))
    tile.bind("lines", lines.axes, 0, lines.lanes, lines.start, lines.end)
    _bind_run(tile, run)
    value, shape = tile.value(operand.body), [dim.lanes for dim in tile.dims.values()]
    if inside := tile.dims["run" if along_k else "lines"].inside:
        # The other operand is 0 past the end of K, but this one might be NaN.
        value = f"ops.zero_outside({value}, {inside})"
    turned = along_k != (k_dim == 1)
    result = f"ops.as_matrix({value}, {tuple(shape)}, {turned})"

    names = _parameters(tile, kernel, operand)
    name = outer.define("prologue", [*given, *names], [*tile.lines, f"return {result}"])
    return f"{name}({', '.join([*given.values(), *names])})"
