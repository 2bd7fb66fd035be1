"""A prologue, as a function that gives one stage of an operand.

Its tile has a line for each row or column, and the operand's dense direction runs along the lines.
The last axes of that direction have dimensions of their own, so a byte of two nibbles or the scale
of a block is loaded once, and not once for each element.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, cast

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


def layout_of(plan: Lanes, operand: Operand, load: MemoryOp, along: Axes) -> Layout | None:
    """Vectors for the largest load of a prologue, if it is dense `along` the tile's lines."""
    kernel, run = cast(GemmKernel, plan.kernel), list(along)
    if kernel.unpadded or load is not prologues.largest_load(kernel, operand):
        return None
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


def call(
    outer: Tile,
    operand: Operand,
    lines: Span,
    run: Span,
    padded: Literal["lines", "run"] | None = None,
) -> str:
    """Add the function to the module, and spell a call. The result has a row for each line.

    Past the end of the `padded` span it is 0. The other operand is too, but this one might be NaN.
    """
    given = {"first_line": lines.start, "start": run.start}
    if isinstance(lines.end, str):
        given["end"], lines = lines.end, lines._replace(end="end")
    tile = Tile(outer.plan, outer.variant, 2 + len(_split(run)[1]))
    tile.bind("lines", lines.axes, 0, lines.lanes, "first_line", lines.end)
    _bind_run(tile, run._replace(start="start"))
    value, shape = tile.value(operand.body), [dim.lanes for dim in tile.dims.values()]
    if inside := padded and tile.dims[padded].inside:
        value = f"ops.zero_outside({value}, {inside})"
    code = [*tile.lines, f"return ops.as_matrix({value}, {tuple(shape)})"]

    names = _parameters(tile, cast(GemmKernel, outer.kernel), operand)
    name = outer.define("prologue", [*given, *names], code)
    return f"{name}({', '.join([*given.values(), *names])})"
