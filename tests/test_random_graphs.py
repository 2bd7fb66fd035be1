"""Random DAGs, shapes and strides keep their value through every pass, and as kernels."""

import os

import pytest
from hypothesis import HealthCheck, given, seed, settings
from random_graphs import PROBLEMS
from support import on_kernels, output_of, python

import fusewright as fw
from fusewright.driver.simulated import Simulated
from fusewright.ir.printer import format_ir
from fusewright.passes import PASSES, run_passes

SEEDS = int(os.environ.get("FUSEWRIGHT_TEST_SEEDS", 10))
NEEDED = {"simplify", "fuse", "split_reductions", "schedule", "plan_buffers"}

pytestmark = pytest.mark.filterwarnings("ignore:As in PyTorch, this makes a copy")


def seeded(count):
    options = {"derandomize": True, "database": None, "deadline": None}
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)


@seeded(2 * SEEDS)
@given(PROBLEMS)
def test_every_pass_keeps_the_result(problem):
    fused, seen, first = fw.fuse(problem.traced), set(), problem.calls[0]
    for call in problem.calls:
        problem.check(fused, call)
    for call in problem.calls[1:]:
        problem.check(Simulated(fused.lower(*call.arguments())), call)
    lowered = fused.lower(*first.arguments())
    for last in [name for name in PASSES if name not in NEEDED]:
        upto = list(PASSES)[: list(PASSES).index(last) + 1]
        names = [name for name in PASSES if name in upto or name in NEEDED]
        # Scheduling is the slow pass, so it only runs on Programs that differ.
        early, late = names[: names.index("schedule")], names[names.index("schedule") :]
        *_, (_, program) = run_passes(lowered._graph, lowered._context, early)
        if (text := format_ir(program)) not in seen:
            seen.add(text)
            *_, (_, lowered._program) = run_passes(program, lowered._context, late)
            problem.check(Simulated(lowered), first)


@pytest.mark.parametrize("share", range(max(1, SEEDS // 10)))
def test_on_sm90(share, record_property, one_variant):
    """In shares, so that many cores can compile."""

    @seed(share)
    @seeded(5)
    @given(PROBLEMS)
    def check(problem):
        record_property("graph", repr(problem))
        problem.check(lambda *args: on_kernels(problem.traced, *args), problem.calls[0])

    check()


LOWER_MANY = """
import hashlib, random, sys, warnings
sys.path.insert(0, "tests")
from random_graphs import KINDS, Call, Problem
import fusewright as fw
from fusewright.ir.printer import format_ir

warnings.simplefilter("ignore")
draw, call = random.Random(0), Call((2, 6, 64, 8), ("dense",) * 3)
for _ in range(int(sys.argv[1])):
    steps = [(draw.choice(KINDS), *(draw.randrange(n) for n in (2, 6, 6))) for _ in range(5)]
    problem = Problem([call], draw.choice(["plain", "batched", "grouped"]), steps, 3, False)
    lowered = fw.fuse(problem.traced).lower(*call.arguments())
    text = format_ir(lowered._program) + "".join(kernel.source for kernel in lowered.kernels)
    print(hashlib.sha256(text.encode()).hexdigest())
"""


def test_lowering_does_not_depend_on_the_hash_seed(monkeypatch):
    outputs = []
    for number in "12":
        monkeypatch.setenv("PYTHONHASHSEED", number)
        outputs.append(output_of(python(LOWER_MANY, SEEDS // 2 + 1)).split())
    assert outputs[0] == outputs[1]
    assert len(set(outputs[0])) > SEEDS // 4
