"""Every case, by name."""

from fusewright.conformance.cases import epilogues, gating, mainloops, reductions, rows

CASES = {
    case.name: case
    for module in (mainloops, epilogues, gating, reductions, rows)
    for case in module.CASES
}
