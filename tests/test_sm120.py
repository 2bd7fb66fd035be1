"""What is built for SM120, which we cannot run: its instructions, budgets and plans."""

import itertools
import re
import warnings

import pytest
import torch
from emulator import holds
from support import bf16, swiglu
from test_fusion_budget import BUDGETS

import fusewright as fw
from fusewright.backends.reference import run_graph
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.conformance.suite import Job, run_case
from fusewright.driver.simulated import Simulated
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph
from fusewright.passes import run_passes

SHARED_MEMORY = 101_376

PLAIN = {
    "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "i8": "m16n8k32.row.col.s32.s8.s8.s32",
}
FP4 = "kind::mxf4nvf4.block_scale.scale_vec::{}X.m16n8k64.row.col.f32.e2m1.e2m1.f32.{}"
MXFP8 = "kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.{}.{}.f32.ue8m0"

IN_CI = {
    "every-load-pingpong": PLAIN["bf16"],
    "groupwise-128x256": "kind::f8f6f4.m16n8k32.row.col.f32.e4m3.e4m3.f32",
    "block-scaled-nvfp4": FP4.format(4, "ue4m3"),
    "block-scaled-mxfp4": FP4.format(2, "ue8m0"),
    "block-scaled-mxfp8": MXFP8.format("e4m3", "e4m3"),
}


def built(lowered):
    """Each kernel and variant's PTX, and ptxas's report on it."""
    by_source = {
        path.with_suffix(".cu").read_text(): path for path in lowered.compile()._libraries.values()
    }
    for kernel in lowered._program.kernels:
        for variant in kernel.variants:
            path = by_source[lowered._source(kernel, variant)]
            yield kernel, *(path.with_suffix(suffix).read_text() for suffix in (".ptx", ".log"))


def mmas(ptx):
    return set(re.findall(r"mma\.sync\.aligned\.(\S+)", ptx))


def expected_mma(kernel):
    (product,) = kernel.products
    a, b = product.a.dtype.name, product.b.dtype.name
    if codes := [scales.codes for scales in product.scales if scales.codes]:
        (a, scale), (b, _) = codes
        fp4 = FP4.format(4, "ue4m3") if scale == "e4m3" else FP4.format(2, "ue8m0")
        return fp4 if a == "e2m1x2" else MXFP8.format(a, b)
    return PLAIN.get(a, f"kind::f8f6f4.m16n8k32.row.col.f32.{a}.{b}.f32")


def check_build(lowered, arch):
    """Return the most bytes that a kernel spills."""
    spills = [0]
    for kernel, ptx, report in built(lowered):
        assert f".target {arch}" in ptx and "warning" not in report
        # An atom that the architecture lacks still builds, into a message and a trap.
        assert not re.search(r"\b(trap|brkpt|vprintf|__assertfail)\b", ptx)
        assert ptx.index("griddepcontrol.wait") < re.search(r"\b(ld|st)\.global|$", ptx).start()
        if kernel.skeleton == "gemm":
            assert mmas(ptx) == {expected_mma(kernel)}
            assert "ldmatrix" in ptx and "setmaxnreg" in ptx
            a, b, _ = kernel.products[0]
            assert ("cp.async.bulk.tensor" in ptx) == (a.is_bare or b.is_bare)
            # A stage is released only behind a fence that follows its last `ldmatrix`.
            ordering = re.findall(r"ldmatrix|fence\.proxy\.async|mbarrier\.arrive\.shared", ptx)
            after_loads = {b for a, b in itertools.pairwise(ordering) if a == "ldmatrix"}
            assert after_loads == {"ldmatrix", "fence.proxy.async"}
            # With fewer, the warps that multiply would wait for their registers forever.
            assert "Used 168 registers" in report
        spills.append(int(re.search(r"(\d+) bytes spill stores", report)[1]))
    return max(spills)


@pytest.mark.parametrize("name", IN_CI)
def test_a_mainloop_has_its_instruction_and_does_not_spill(name):
    lowered = CASES[name].lower("sm120")
    assert check_build(lowered, "sm_120a") == 0
    assert [mmas(ptx) for _, ptx, _ in built(lowered)] == [{IN_CI[name]}]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_every_case_builds(name):
    lowered = CASES[name].lower("sm120")
    assert len(lowered.kernels) <= BUDGETS[name].get("sm120", BUDGETS[name]["sm90"])[0]
    if spilled := check_build(lowered, "sm_120a"):
        warnings.warn(f"{name} spills {spilled} bytes", stacklevel=1)


def test_sm121():
    assert check_build(CASES["block-scaled-nvfp4"].lower("sm121"), "sm_121a") == 0


def test_a_row_kernel_converts_to_fp4_in_hardware_and_moves_vectors():
    lowered = fw.fuse(lambda x: fw.quantize(x, fw.NVFP4)).lower(bf16(8, 512), target="sm120")
    ((_, ptx, _),) = built(lowered)
    assert "cvt.rn.satfinite.e2m1x2" in ptx and "ld.global.v4" in ptx


def test_the_twin_has_the_same_source_and_another_instruction():
    case = CASES["groupwise-128x256"]
    twin = case.lower("sm90", "cutlass_cpp")
    assert twin.kernels == case.lower("sm120").kernels
    assert [mmas(ptx) for _, ptx, _ in built(twin)] == [{"m16n8k32.row.col.f32.e4m3.e4m3.f32"}]


def test_groupwise_fp8_has_both_schedules():
    x, w = fw.quantize(bf16(8, 512), fw.FP8_1x128), fw.quantize(bf16(256, 512), fw.FP8_128x128)
    lowered = fw.fuse(lambda x, w: x @ w.T).lower(x, w, target="sm120")
    offered = lowered._context.template(*lowered._program.kernels).candidates()
    assert {variant.schedule.pingpong for variant in offered} == {False, True}


def test_every_schedule_fits_with_two_tile_inputs_and_two_outputs():
    def fn(x, w, u, v):
        y = x @ w.T
        return y + u, (y * v).to(x.dtype)

    tile = torch.ones(8, 1024)
    lowered = fw.fuse(fn).lower(bf16(8, 1024), bf16(1024, 1024), tile, tile, target="sm120")
    (kernel,) = lowered._program.kernels
    offered = lowered._context.template(kernel).candidates()
    assert len(offered) > 1
    for variant in offered:
        source = lowered._source(kernel, variant)
        assert holds(source, f"sizeof(fw::Shared<fw::Body>) <= {SHARED_MEMORY}")
    assert not holds(source, f"sizeof(fw::Shared<fw::Body>) <= {SHARED_MEMORY // 2}")


def test_a_block_that_shared_memory_cannot_hold_takes_a_second_kernel_and_says_why():
    def fn(x, w):
        return fw.quantize(fw.maximum(*(x @ w.T).chunk(2, dim=-1)), fw.FP8_128x128)

    x, w = (fw.quantize(bf16(512, 256), fw.FP8_1x128) for _ in range(2))
    assert "needs more than 101,376 bytes" in fw.fuse(fn).lower(x, w, target="sm120").explain()


def test_the_plan_shows_padding():
    lowered = fw.fuse(swiglu).lower(bf16(8, 131), bf16(64, 131), target="sm120")
    assert len(lowered.kernels) == 1
    assert "copies x[m, k] first" in lowered.explain()


@pytest.mark.parametrize("name", ["fp8-swiglu-fp8", "gemm-to-nvfp4", "qkv-halves"])
def test_epilogues_fuse_as_on_hopper(name):
    assert len(CASES[name].lower("sm120").kernels) == 1


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("block-scaled")])
def test_block_scales_go_to_the_mma(name):
    lowered = CASES[name].lower("sm120")
    assert len(lowered.kernels) == CASES[name].kernels - 1
    assert "dequantising" not in lowered.explain()
    CASES[name].check(Simulated(lowered), "cpu")


def test_operands_that_no_mma_takes_are_dequantised():
    assert len(CASES["mxfp8-by-mxfp4"].lower("sm120")._program.kernels[0].prologues) == 2
    assert run_case(CASES["mxfp8-by-mxfp4"], Job("sm120", "reference")) == "passed on the CPU"


@pytest.mark.parametrize("layout", ["row", "swizzled"])
@pytest.mark.parametrize("fmt", [fw.NVFP4, fw.MXFP8])
@pytest.mark.parametrize("rows", [1, 130])
def test_a_graph_with_stored_bytes_means_the_same_and_has_a_text(fmt, layout, rows):
    x, w = (fw.quantize(bf16(n, 96), fmt, layout=layout) for n in (200, rows))
    lowered = fw.fuse(lambda x, w: x @ w.T).lower(x, w, target="sm120")
    *_, (_, graph) = run_passes(lowered._graph, lowered._context, ["simplify", "scale_in_mma"])
    assert format_graph(graph).count("codes=") == 2 and parse_graph(format_graph(graph)) == graph

    exact = x.dequantize().double() @ w.dequantize().double().T
    tensors = [x.data, x.scale, w.data, w.scale]
    given = {node.attrs["name"]: t for node, t in zip(graph.inputs, tensors, strict=True)}
    assert_close(run_graph(graph, given, lowered._symbols)[0], exact)
    assert_close(Simulated(lowered)(x, w), exact)
