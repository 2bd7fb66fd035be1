"""Every case, by name."""

from fusewright.conformance.cases import (
    attention,
    epilogues,
    formats,
    gating,
    mainloops,
    norms,
    reductions,
    rows,
)

CASES = {
    case.name: case
    for module in (mainloops, epilogues, gating, reductions, rows, norms, formats, attention)
    for case in module.CASES
}
