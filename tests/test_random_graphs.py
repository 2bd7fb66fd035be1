"""Random DAGs, shapes and strides keep their value through every pass, and as kernels."""

import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support import on_kernels

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.driver.simulated import Simulated
from fusewright.ir.printer import format_ir
from fusewright.passes import PASSES, run_passes

SEEDS = int(os.environ.get("FUSEWRIGHT_TEST_SEEDS", 10))
NEEDED = {"simplify", "partition", "split_reductions", "schedule", "plan_buffers"}

LAYOUTS = {
    "dense": lambda t: t.clone(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "misaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "padded": lambda t: torch.cat([t, t[..., :3]], -1)[..., : t.shape[-1]],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


def size(n):
    """In this call, without fixing it."""
    return int(repr(n).split()[0])


def elements(x):
    return torch.Size(map(size, x.shape)).numel()


def apply(kind, x, others, axis, choice, lib):
    """One step. Where it does not suit `x`, it mixes in an earlier value."""
    rank, length, width = x.ndim, size(x.shape[axis]), size(x.shape[-1])
    if kind == "transpose":
        return x.transpose(axis, choice % rank)
    if kind == "flatten":
        return x.flatten(axis) if choice % 2 else x.flatten(0, axis)
    if kind == "unflatten" and length % 2 == 0:
        return x.unflatten(axis, (2, -1) if choice % 2 else (-1, 2))
    if kind == "slice" and length > 1:
        return x[(slice(None),) * axis + (slice(choice % 2, None, 1 + choice % 3),)]
    if kind == "gate" and width % 2 == 0:
        a, b = x.chunk(2, -1) if choice % 2 else (x[..., ::2], x[..., 1::2])
        return lib.maximum(a, b + 1)
    if kind == "reduce":
        return (x.sum if choice % 3 else x.amax)(axis, keepdim=choice % 2 == 0) * 1
    if kind == "centre":
        return x - x.amin(axis, keepdim=True)
    if kind == "blocks" and width % (block := 2 ** (1 + choice)) == 0:
        blocks = x.unflatten(-1, (-1, block))
        return (blocks - blocks.amax(-1, keepdim=True)).flatten(-2)
    if kind == "turn" and width % (head := 4 << choice) == 0:
        a, b = x.unflatten(-1, (-1, head)).chunk(2, -1)
        return lib.cat([a - b, a + 2 * b], -1).flatten(-2)
    if kind == "ranges" and width > (seam := 32 << choice % 3):
        return lib.cat([x[..., :seam] * 2, x[..., seam:] + lib.arange(width - seam)], -1)
    if kind == "join" and rank < 4 and elements(x) < 50_000:
        return (lib.cat if choice % 2 else lib.stack)([x * 1, -x], axis)
    if kind == "gather":
        return x[(lib.arange(3) * choice) % x.shape[0]]
    if kind == "matmul" and rank >= 2 and elements(x) * size(x.shape[-2]) < 50_000 * width:
        narrow = x.clamp(-3, 3).to(torch.bfloat16 if lib is fw else torch.float64)
        return narrow @ narrow.mT
    alike = [y for y in others if [*map(size, y.shape)] == [*map(size, x.shape)]]
    return x + 2 * alike[choice % len(alike)] + lib.arange(x.shape[-1])


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int, int]
    layouts: tuple[str, str, str]
    steps: list[tuple[str, int, int, int]]
    second: int
    writes: bool

    def arguments(self):
        """Whole numbers keep every step exact."""
        batch, m, n, k = self.shape
        torch.manual_seed(0)
        x, w, out = (torch.randint(-2, 3, s) for s in ((batch, m, k), (n, k), (batch, m, n)))
        tensors = x.bfloat16(), w.bfloat16(), out.float()
        return [LAYOUTS[name](t) for name, t in zip(self.layouts, tensors, strict=True)]

    def compute(self, x, w, out, lib):
        values = [out * 1, x @ w.T]
        for kind, back, axis, choice in self.steps:
            x = values[-1 - back % len(values)]
            values.append(apply(kind, x, values, axis % x.ndim, choice, lib) if x.ndim else -x)
        if self.writes:
            out.copy_(values[1] + values[-1].amax())
        return values[-1], values[self.second % len(values)]

    def traced(self, x, w, out):
        return self.compute(x, w, out, fw)

    def check(self, run):
        args, exact = self.arguments(), [t.double() for t in self.arguments()]
        with poisoned():
            results = run(*args)
        expected = self.compute(*exact, torch)
        for got, want in zip((*results, *args), (*expected, *exact), strict=True):
            assert_close(got, want)


KINDS = [
    "transpose",
    "flatten",
    "unflatten",
    "slice",
    "gate",
    "reduce",
    "centre",
    "blocks",
    "turn",
    "ranges",
    "join",
    "gather",
    "matmul",
    "mix",
]
SMALL = st.integers(0, 5)
PROBLEMS = st.builds(
    Problem,
    st.tuples(*map(st.sampled_from, ([2, 1], [6, 1, 37, 130], [12, 1, 7, 64, 192], [8, 1, 67]))),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    st.lists(
        st.tuples(st.sampled_from(KINDS), st.integers(0, 2), SMALL, SMALL), min_size=2, max_size=8
    ),
    st.integers(0, 9),
    st.booleans(),
)


def seeded(count):
    options = {"derandomize": True, "database": None, "deadline": None}
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)


@seeded(8 * SEEDS)
@given(PROBLEMS)
def test_every_pass_keeps_the_result(problem):
    fused, seen = fw.fuse(problem.traced), set()
    problem.check(fused)
    lowered = fused.lower(*problem.arguments())
    for last in [name for name in PASSES if name not in NEEDED]:
        upto = list(PASSES)[: list(PASSES).index(last) + 1]
        names = [name for name in PASSES if name in upto or name in NEEDED]
        *_, (_, lowered._program) = run_passes(lowered._graph, lowered._context, names)
        if (text := format_ir(lowered._program)) not in seen:
            seen.add(text)
            problem.check(Simulated(lowered))


@pytest.mark.parametrize("share", range(max(1, SEEDS // 10)))
def test_on_sm90(share, record_property):
    """In shares, so that many cores can compile."""

    @seed(share)
    @seeded(5)
    @given(PROBLEMS)
    def check(problem):
        record_property("graph", repr(problem))
        problem.check(lambda *args: on_kernels(problem.traced, *args))

    check()
