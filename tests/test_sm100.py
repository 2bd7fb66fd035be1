"""What is built for SM100, which we cannot run: its instructions, budgets and plans."""

import re

import pytest
import torch
from sm100_build import build
from sm100_twin import on_hopper
from sm100_twin.cases import CASES
from support import bf16, schedule_at

import fusewright as fw
from fusewright.backends.cute.gemm.sm100_resources import Sm100Resources
from fusewright.driver.simulated import Simulated
from fusewright.ir.kernels import Count

SHARED_MEMORY, TENSOR_COLUMNS = 227 * 1024, 512

IN_CI = {
    "swiglu-concatenated-n-major-cooperative",
    "groupwise-256x128",
    "block-scaled-nvfp4-256-by-2",
    "fp8-e5m2-by-e4m3",
    "gemm-to-nvfp4-swapped",
}
KNOWN_SPILLS = {
    "split-k-to-swizzled-mxfp8",
    "cross-entropy",
    "cross-entropy-one-hot-soft-capped",
    "cross-entropy-rounded-and-smoothed",
    "cross-entropy-mean-with-z-loss",
    "cross-entropy-and-argmax",
    "thin-64x128-qkv-halves",
    "thin-32x128-qkv-pairs",
    "float-ops",
    "layer-norm-1000003",
    "nan-and-zero-rows",
}
"""Faults that are still open. A case that stops spilling must leave this set."""
NAMES = [n if n in IN_CI else pytest.param(n, marks=pytest.mark.exhaustive) for n in CASES]


def expected_kind(kernel):
    codes = next((scales.codes for scales in kernel.products[0].scales), None)
    if codes == ("e2m1x2", "e4m3"):
        return "mxf4nvf4.block_scale.block16"
    if codes:
        return "mxf4.block_scale.block32" if "e2m1x2" in codes else "mxf8f6f4.block_scale"
    return {"bf16": "f16", "f16": "f16", "i8": "i8"}.get(kernel.operand_dtype.name, "f8f6f4")


def check_instructions(kernel, schedule, ptx):
    group, kind = f"cta_group::{schedule.cluster[0]}", expected_kind(kernel)
    assert set(re.findall(r"tcgen05\.mma\.(\S+)", ptx)) == {f"{group}.kind::{kind}"}
    assert set(re.findall(r"cta_group::\d", ptx)) == {group} and "wgmma" not in ptx
    for name in ("commit", "ld.sync.aligned.16x256b", "wait::ld", "relinquish_alloc_permit"):
        assert f"tcgen05.{name}" in ptx
    assert "fence::before_thread_sync" in ptx and "fence::after_thread_sync" in ptx
    assert ("tcgen05.cp" in ptx) == ("block_scale" in kind)
    assert ("multicast::cluster" in ptx) == (schedule.cluster[0] == 2)
    assert ("fma.rn.f32x2" in ptx) == Sm100Resources(kernel).promotes
    assert ("cvt.rn.satfinite.e2m1x2" in ptx) == any(v.op == "pack_e2m1" for v in kernel.body)
    assert schedule.threaded == "ab" or "cp.async.bulk.tensor" in ptx
    assert not schedule.threaded or "cp.async.mbarrier.arrive" in ptx
    (taken,), (freed,) = (
        re.findall(rf"tcgen05\.{name}\.[^;]*, (\d+);", ptx) for name in ("alloc", "dealloc")
    )
    assert taken == freed and int(taken) in (32, 64, 128, 256, 512)
    assert int(taken) >= Sm100Resources(kernel).tensor_columns(schedule)


def check_registers(built):
    """A warpgroup that asks for more than the others give up would wait for ever."""
    groups = int(re.search(r"\.reqntid (\d+)", built.ptx)[1]) // 128
    (more,), fewer = (
        list(map(int, re.findall(rf"setmaxnreg\.{way}\S+\s+(\d+)", built.ptx)))
        for way in ("inc", "dec")
    )
    assert len(fewer) == groups - 2 and 2 * more + sum(fewer) <= groups * built.registers <= 512


@pytest.mark.parametrize("name", NAMES)
def test_builds(name):
    spills = False
    for kernel, variant, built in build(CASES[name].lower("sm100")):
        assert ".target sm_100a" in built.ptx
        if kernel.skeleton == "gemm":
            check_instructions(kernel, variant.schedule, built.ptx)
            check_registers(built)
        # libdevice reduces a large angle in an array of seven words, which is not a spill.
        has_angles = any(value.op in ("sin", "cos") for value in kernel.body)
        spills |= built.stack not in ((0, 32) if has_angles else (0,))
    assert spills == (name in KNOWN_SPILLS)
    if spills:
        pytest.xfail("it spills registers")


@pytest.mark.parametrize("name", NAMES)
def test_every_offered_schedule_fits(name):
    lowered = CASES[name].lower("sm100")
    context = lowered._context
    for kernel in (k for k in lowered._program.kernels if k.skeleton == "gemm"):
        needs = Sm100Resources(kernel)
        for variant in context.template(kernel).candidates():
            schedule = variant.schedule
            assert needs.shared_bytes(variant) <= SHARED_MEMORY and schedule.stages >= 2
            assert needs.tensor_columns(schedule) <= TENSOR_COLUMNS
            assert needs.accumulators(schedule) >= (1 if schedule.swap_ab or needs.words else 2)
            assert not schedule.threaded or schedule.cluster == (1, 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_program_is_right(name):
    CASES[name].check(Simulated(CASES[name].lower("sm100")), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_hopper(name):
    CASES[name].check(on_hopper(CASES[name].lower("sm100")), "cuda")


def test_one_build_serves_both_kinds_of_fp8(tmp_path):
    pairs = {"e5m2-by-e4m3": 1, "e4m3-by-e5m2": 2, "e5m2-by-e5m2": 3}
    libraries = set()
    for name, formats in pairs.items():
        lowered = CASES[f"fp8-{name}"].lower("sm100")
        next(build(lowered))
        lowered.compile().save(tmp_path / name)
        (launch,) = fw.load(tmp_path / name)._plan.launches
        (choice,) = launch.choices
        assert choice.counts == (Count(launch.symbols[-1], formats, 1),)
        libraries.add(choice.library)
    assert len(libraries) == 1


def test_a_row_kernel_does_not_spill_to_fit_more_blocks():
    """Left to itself, ptxas gives this one 40 registers and two words of stack."""
    for *_, built in build(CASES["e5m2-1x48-to-the-bit"].lower("sm100")):
        assert built.stack == 0


def test_arithmetic_is_packed():
    ((*_, built),) = build(CASES["swiglu-concatenated-n-major-cooperative"].lower("sm100"))
    assert "mul.f32x2" in built.ptx


def test_a_long_body_is_packed_in_part():
    def chain(x, w):
        y = x @ w.T
        for step in range(100):
            y = y * y + step
        return y

    source = fw.fuse(chain).lower(bf16(8, 64), bf16(64, 64), target="sm100").kernels[0].source
    assert source.count("at.packed") == 64


@pytest.mark.parametrize("target", ["sm100", "sm103"])
def test_large_products_share_their_mmas(target):
    x, w = (torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta") for _ in range(2))
    (kernel,) = fw.fuse(lambda x, w: x @ w.T).lower(x, w, target=target)._program.kernels
    many, few = schedule_at(kernel, 8192), schedule_at(kernel, 8)
    assert (many.tile, many.cluster) == ((128, 256), (2, 1)) and few.swap_ab


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(IN_CI))
def test_builds_for_sm103(name):
    for kernel, variant, built in build(CASES[name].lower("sm103")):
        assert ".target sm_103a" in built.ptx
        check_instructions(kernel, variant.schedule, built.ptx)


def test_sm103_refuses_int8():
    with pytest.raises(fw.FusewrightError, match="bfloat16"):
        CASES["int8-per-row"].lower("sm103")
