"""Reductions that are split across CTAs, with a second kernel to finish."""

import dataclasses

import pytest
import torch
from support import bf16, on_triton

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.conformance.cases import CASES
from fusewright.driver.simulated import Simulated
from fusewright.runtime.manifest import read_plan, write_plan

TARGETS = ["sm89", "sm120"]


def linear(x, w):
    return x @ w.T


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def ranges_at(lowered, rows):
    (kernel,) = lowered._program.kernels
    split = kernel.untuned(kernel.extents_at(dict.fromkeys(lowered._symbols, rows))).split
    return split.ranges if split else 1


@pytest.mark.parametrize("target", TARGETS)
def test_k_is_split_only_where_there_are_few_tiles(target):
    narrow, wide = (
        fw.fuse(linear).lower(meta(8, 7168), meta(n, 7168), target=target) for n in (256, 18432)
    )
    assert ranges_at(narrow, 8) >= 4 and ranges_at(narrow, 16384) == ranges_at(wide, 8) == 1
    assert "ranges that a second kernel adds" in narrow.explain()


@pytest.mark.parametrize("target", TARGETS)
def test_a_few_very_long_rows_are_split(target):
    lowered = fw.fuse(lambda x: fw.rms_norm(x)).lower(meta(2, 1 << 20), target=target)
    assert ranges_at(lowered, 2) > 1 and ranges_at(lowered, 8192) == 1


def test_cute_splits_a_long_leading_axis_the_more_the_fewer_columns_it_has():
    fused = fw.fuse(lambda x: x.sum(0))
    narrow, wide = (fused.lower(meta(8, n), target="sm90") for n in (256, 16384))
    assert ranges_at(narrow, 8) == ranges_at(wide, 8) == 1
    assert ranges_at(narrow, 262144) > ranges_at(wide, 262144)


def test_batch_invariance_splits_nothing():
    fused = fw.fuse(linear, batch_invariant=True)
    assert ranges_at(fused.lower(meta(8, 7168), meta(256, 7168), target="sm120"), 8) == 1


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("split-")])
@pytest.mark.parametrize(("target", "backend"), [("sm120", None), ("sm89", "triton")])
def test_the_conformance_cases_are_split(name, target, backend):
    kernels = CASES[name].lower(target, backend)._program.kernels
    assert any(all(variant.split for variant in kernel.variants) for kernel in kernels)


def test_a_stored_plan_runs_either_the_split_or_the_whole():
    w = bf16(8, 4096)
    op, ran = Simulated(fw.fuse(linear).lower(bf16(2, 4096), w, target="sm120")), []
    op.plan = dataclasses.replace(read_plan(write_plan(op.plan)), interface=op.plan.interface)
    for name, run in op.functions.items():
        op.functions[name] = lambda *a, run=run: (ran.append(run.kernel.skeleton), run(*a))
    for rows, launches in ((2, ["gemm", "row"]), (0, []), (600, ["gemm"])):
        x = bf16(rows, 4096)
        with poisoned():
            assert_close(op(x, w), x.double() @ w.double().T)
        assert ran == launches
        ran.clear()


def test_triton_splits_operands_that_it_must_copy_first():
    x, w = bf16(3, 4097)[:, 1:], bf16(4096, 8).T
    assert ranges_at(fw.fuse(linear, backend="triton").lower(x, w), 3) > 1
    assert_close(on_triton(linear, x, w), x.double() @ w.double().T)
