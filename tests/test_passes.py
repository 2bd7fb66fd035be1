"""IR text in, IR text out. A case is `# passes: ...`, a Graph, a line of dashes and the result."""

import dataclasses
from pathlib import Path

import pytest
from support import bf16, schedule_at, swiglu

import fusewright as fw
from fusewright.backends.cute import CuteBackend
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.conformance.cases import CASES
from fusewright.ir.invalid import InvalidIR
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_ir
from fusewright.ir.target import TARGETS
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context

SM90 = TARGETS["sm90"]
CONTEXT = Context(CuteBackend(), SM90, CuteBackend().templates(SM90), reassociate=True)
FILES = sorted(Path(__file__).with_name("passes").glob("*.txt"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_text(path):
    given, _, expected = path.read_text("utf-8").partition("----\n")
    names = given.splitlines()[0].removeprefix("# passes: ").split(", ")
    *_, (_, result) = run_passes(parse_graph(given), CONTEXT, names)
    assert format_ir(result) == expected


def test_the_verifier_runs_after_each_pass(monkeypatch):
    def forgetful(program, context):
        return dataclasses.replace(program, kernels=())

    monkeypatch.setitem(PASSES, "pair_columns", (PASSES["pair_columns"][0], forgetful))
    with pytest.raises(InvalidIR, match=r"nothing writes out\.0") as caught:
        fw.fuse(swiglu).lower(bf16(4, 8), bf16(16, 8))
    assert "pair_columns" in caught.value.__notes__[0]


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("swiglu")])
def test_gating_repacks_no_weights(name):
    assert "copies" not in CASES[name].lower("sm90").explain()


def test_every_candidate_fits_shared_memory():
    (kernel, *_) = CASES["gated-interleaved-with-everything"].lower("sm90")._program.kernels
    offered = CONTEXT.template(kernel).candidates()
    assert len(offered) > 10
    assert max(Resources(kernel).shared_bytes(variant) for variant in offered) <= 227 * 1024


def test_an_epilogue_with_three_tiles_takes_a_stage_for_second_buffers():
    def twice(x, w, residual, gain):
        h = (x @ w.T + residual).to(x.dtype)
        return h, (h * gain).to(x.dtype)

    lowered = fw.fuse(twice).lower(bf16(4, 1024), bf16(1024, 1024), bf16(4, 1024), bf16(1024))
    schedule = schedule_at(lowered._program.kernels[0], 8192)
    assert (schedule.pingpong, schedule.stages, schedule.buffers) == (True, 5, 2)


def test_few_rows_with_much_arithmetic_spread_over_a_cluster():
    def blocks(fn):
        (kernel,) = fw.fuse(fn).lower(bf16(4, 4096), bf16(4096))._program.kernels
        return [schedule_at(kernel, rows).ctas_per_row for rows in (32, 8192)]

    assert blocks(lambda x, w: fw.rms_norm(x, w).to(x.dtype)) == [1, 1]
    assert blocks(lambda x, w: fw.quantize(fw.rms_norm(x, w), fw.MXFP4)) == [2, 1]


def test_explain_says_that_fine_scales_are_dequantised():
    assert "a dequantising kernel" in CASES["nvfp4-operands"].lower("sm90").explain()


@pytest.mark.parametrize(("fmt", "kernels"), [(fw.FP8_1x128, 2), (fw.FP8_ROW, 3)])
def test_a_norm_writes_both_elements_and_scales_for_a_gemm(fmt, kernels):
    def mlp_in(x, residual, gain, w):
        h = (x + residual).to(x.dtype)
        gate, up = (fw.quantize(fw.rms_norm(h, gain), fmt) @ w.T).chunk(2, dim=-1)
        return h, fw.quantize(fw.silu(gate) * up, fmt)

    w = fw.quantize(bf16(1024, 256), fw.FP8_128x128)
    assert len(fw.fuse(mlp_in).lower(bf16(5, 256), bf16(5, 256), bf16(256), w).kernels) == kernels
