"""No conformance case may take more kernels, or move more bytes, than its recorded budget.

After a gain, or for a new case, run this file as a script to record the budgets again.
"""

import inspect
import json
from collections import defaultdict
from pathlib import Path

import pytest

from fusewright.backends.released import templates_of
from fusewright.conformance.cases import CASES
from fusewright.driver.registry import backend_for
from fusewright.ir.target import TARGETS
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context
from fusewright.runtime.call import Call

FIXTURE = Path(__file__).with_name("fixtures") / "fusion-budget.json"
BUDGETS = json.loads(FIXTURE.read_text("utf-8"))
"""[kernels, bytes] for each case on sm90, and on each other target where that differs."""

OTHER_TARGETS = "sm89", "sm100", "sm120"
UNSCHEDULED = list(PASSES)[: list(PASSES).index("schedule")]


def measure(case, targets):
    """The kernels and the bytes on each target. A reduction's partials count as one tile's."""
    call = Call(case.name, inspect.signature(case.fn), case.examples(), {})
    trace, known = case.fused()._trace(call)
    symbols, measured = defaultdict(lambda: 1, known), {}
    for name in targets:
        backend = backend_for(TARGETS[name])
        context = Context(backend, TARGETS[name], templates_of(backend, TARGETS[name]))
        *_, (_, program) = run_passes(trace.graph, context, UNSCHEDULED)
        moved = sum(kernel.bytes_moved(symbols) for kernel in program.kernels)
        measured[name] = [len(program.kernels), moved]
    return measured


def check(name, targets):
    for target, (kernels, moved) in measure(CASES[name], targets).items():
        most_kernels, most_bytes = BUDGETS[name].get(target, BUDGETS[name]["sm90"])
        assert kernels <= most_kernels, f"on {target}"
        assert moved <= most_bytes, f"on {target}"


@pytest.mark.parametrize("name", CASES)
def test_a_case_stays_within_its_budget(name):
    check(name, BUDGETS[name])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BUDGETS)
def test_a_case_stays_within_its_budget_on_other_targets(name):
    check(name, OTHER_TARGETS)


if __name__ == "__main__":
    lines = []
    for name, case in CASES.items():
        found = measure(case, ("sm90", *OTHER_TARGETS))
        kept = {t: budget for t, budget in found.items() if t == "sm90" or budget != found["sm90"]}
        lines.append(f"  {json.dumps(name)}: {json.dumps(kept)}")
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
