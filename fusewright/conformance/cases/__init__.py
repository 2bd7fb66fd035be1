"""Every case, by name."""

from fusewright.conformance.cases import (
    attention,
    block_scaled,
    blocks,
    corners,
    decode,
    epilogues,
    formats,
    gating,
    groups,
    heads,
    mainloops,
    norms,
    reductions,
    rows,
    scaled,
    swap_ab,
    unaligned,
)

_GEMMS = mainloops, epilogues, gating, reductions, scaled, blocks, heads, decode, groups, unaligned

CASES = {
    case.name: case
    for module in (*_GEMMS, swap_ab, block_scaled, rows, norms, formats, attention, corners)
    for case in module.CASES
}
