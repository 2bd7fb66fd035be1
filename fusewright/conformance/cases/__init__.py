"""Every case, by name."""

from fusewright.conformance.cases import (
    attention,
    backward,
    block_scaled,
    blocks,
    checkpoints,
    column_reductions,
    corners,
    cross_entropy,
    decode,
    epilogues,
    extremes,
    formats,
    gating,
    groups,
    heads,
    leading_axes,
    mainloops,
    mappings,
    norms,
    primitives,
    projections,
    prologues,
    reductions,
    routing,
    rows,
    scaled,
    scatter_add,
    softmaxes,
    splits,
    swap_ab,
    top_k,
    unaligned,
    weights,
)

_GEMMS = mainloops, epilogues, gating, reductions, scaled, blocks, heads, decode, groups, unaligned
_ROWS = rows, norms, formats, extremes, softmaxes

CASES = {
    case.name: case
    for module in (
        *_GEMMS,
        projections,
        swap_ab,
        block_scaled,
        *_ROWS,
        corners,
        checkpoints,
        splits,
        cross_entropy,
        primitives,
        leading_axes,
        top_k,
        mappings,
        column_reductions,
        scatter_add,
        routing,
        weights,
        prologues,
        backward,
        attention,
    )
    for case in module.CASES
}
