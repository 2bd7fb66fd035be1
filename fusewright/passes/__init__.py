"""The passes, in order: Graph -> Graph -> Program -> scheduled Program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.invalid import InvalidIR
from fusewright.ir.program import Program
from fusewright.ir.verify import verify
from fusewright.passes.absorb_scales import absorb_scales
from fusewright.passes.canonicalize import canonicalize
from fusewright.passes.context import Context
from fusewright.passes.defer_row_scale import defer_row_scale
from fusewright.passes.fusion import fuse
from fusewright.passes.map_axes import map_axes
from fusewright.passes.pair_columns import pair_columns
from fusewright.passes.plan_buffers import plan_buffers
from fusewright.passes.respell_softmax import respell_softmax
from fusewright.passes.reuse_donated import reuse_donated
from fusewright.passes.scale_in_mma import scale_in_mma
from fusewright.passes.schedule import schedule
from fusewright.passes.share_tiles import share_tiles
from fusewright.passes.simplify import simplify
from fusewright.passes.split_exponentials import split_exponentials
from fusewright.passes.split_reductions import split_reductions

PASSES: dict[str, tuple[type, Callable[[Any, Context], Graph | Program]]] = {
    "simplify": (Graph, simplify),
    "absorb_scales": (Graph, absorb_scales),
    "scale_in_mma": (Graph, scale_in_mma),
    "canonicalize": (Graph, canonicalize),
    "defer_row_scale": (Graph, defer_row_scale),
    "respell_softmax": (Graph, respell_softmax),
    "split_exponentials": (Graph, split_exponentials),
    "share_tiles": (Graph, share_tiles),
    "fuse": (Graph, fuse),
    "reuse_donated": (Program, reuse_donated),
    "pair_columns": (Program, pair_columns),
    "split_reductions": (Program, split_reductions),
    "map_axes": (Program, map_axes),
    "schedule": (Program, schedule),
    "plan_buffers": (Program, plan_buffers),
}
"""Each pass with the IR that it takes."""


def run_passes(
    graph: Graph, context: Context, names: Sequence[str] = tuple(PASSES)
) -> Iterator[tuple[str, Graph | Program]]:
    """Yield the verified IR after each of the passes."""
    ir: Graph | Program = graph
    for name in names:
        if name not in PASSES:
            raise FusewrightError(f"There is no pass {name!r}. Choose from {', '.join(PASSES)}.")
        takes, run = PASSES[name]
        if not isinstance(ir, takes):
            raise FusewrightError(
                f"{name} takes a {takes.__name__}, and would get a {type(ir).__name__}. "
                f"Keep the passes in this order: {', '.join(PASSES)}."
            )
        ir = run(ir, context)
        try:
            verify(ir)
        except InvalidIR as problem:
            problem.add_note(f"The pass {name} made invalid IR. This is a bug in Fusewright.")
            raise
        yield name, ir
