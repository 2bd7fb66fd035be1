"""The totals, the workspace and the estimated times that `explain` prints."""

import json
import math
import shlex

import pytest
import torch
from manual import blocks
from support import ROOT, bf16

import fusewright as fw
from benchmarks import report, suite
from fusewright import cli
from fusewright.driver.simulated import Simulated
from fusewright.runtime import launcher

MICROSECOND = 1e-6


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(x, w):
    return (x @ w.T).to(torch.bfloat16)


def normed(x, w):
    y = x @ w.T
    return y / y.abs().amax(-1, keepdim=True)


def times(fn, *args):
    return fw.fuse(fn).lower(*args, target="sm90")._forecast().times


def test_the_manual_shows_what_the_command_prints(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = ROOT / "docs" / "debugging.md"
    (command,) = (text for text in blocks(page, "sh") if text.startswith("fusewright explain"))
    assert cli.main(shlex.split(command)[1:]) == 0
    (shown,) = blocks(page, "explain")
    assert capsys.readouterr().out.startswith(shown.removesuffix("  ...\n"))


def test_totals_add_up_the_kernels():
    def two_layers(x, w):
        return linear(linear(x, w), w)

    one, two = (times(fn, meta(1000, 1000), meta(1000, 1000)) for fn in (linear, two_layers))
    assert (two.seconds, two.floor) == pytest.approx((2 * one.seconds, 2 * one.floor))
    text = fw.fuse(two_layers).lower(meta(1000, 1000), meta(1000, 1000), target="sm90").explain()
    assert "total: 4 GFLOP, 12 MB moved, 2 MB of workspace" in text
    assert text.count("takes   about") == 2 and "a model's estimates" in text


def test_a_floor_is_a_launch_and_the_longer_of_bytes_and_flops():
    launch = times(lambda x: x + 1, meta(1)).floor
    assert 0.5 * MICROSECOND < launch < 2 * MICROSECOND
    copy = times(lambda x: (x + 1).to(x.dtype), meta(16384, 4096))
    assert copy.floor - launch == pytest.approx(4 * 16384 * 4096 / 2.99e12)
    wide, narrow = (
        times(linear, *[meta(8192, 8192, dtype=dtype)] * 2).floor - launch
        for dtype in (torch.bfloat16, torch.float8_e4m3fn)
    )
    assert 2 * 8192**3 / wide == pytest.approx(950e12, rel=0.01)
    assert wide / narrow == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("rows", "experts"), [(1, 1), (8, 8), (4096, 128)])
def test_only_the_experts_that_rows_can_reach_count(rows, experts):
    def layer(x, w, bias, offsets):
        group = fw.group_of_row(offsets, x.shape[0])
        return (fw.grouped_matmul(x, w.mT, offsets) + bias[group]).to(x.dtype)

    args = meta(rows, 2000), meta(128, 1000, 2000), meta(128, 1000), meta(129, dtype=torch.int32)
    lowered = fw.fuse(layer).lower(*args, target="sm90")
    assert f"w {4 * experts} MB" in lowered.explain()
    assert f"bias {2 * experts} kB" in lowered.explain()
    assert "offsets 516 B" in lowered.explain()
    estimate = lowered._forecast().times
    assert estimate.floor < estimate.seconds < 2 * estimate.floor + 5 * MICROSECOND


@pytest.mark.parametrize(
    ("fn", "k", "target"),
    [(normed, 64, "sm90"), (linear, 2001, "sm90"), (linear, 4096, "sm120")],
    ids=["temporaries", "copies", "split"],
)
def test_the_workspace_is_what_a_call_allocates(fn, k, target, monkeypatch):
    args = bf16(5, k), bf16(512, k)
    lowered, allocated, empty = fw.fuse(fn).lower(*args, target=target), [], torch.empty_strided

    def recording(shape, strides, **options):
        if options.get("dtype") == torch.uint8:
            allocated.extend(shape)
        return empty(shape, strides, **options)

    monkeypatch.setattr(launcher.torch, "empty_strided", recording)
    Simulated(lowered)(*args)
    assert allocated == [lowered._forecast().workspace]


@pytest.mark.parametrize(("length", "aligned"), [(4096, True), (4099, False)])
def test_the_variant_of_this_call_depends_on_its_alignment(length, aligned):
    text = fw.fuse(lambda x: x.T.contiguous()).lower(meta(length, 512), target="sm90").explain()
    assert "(this call)" in text and ("if aligned (this call)" in text) == aligned


@pytest.mark.parametrize(
    ("target", "backend"), [("sm100", None), ("sm120", None), ("sm89", None), ("sm90", "triton")]
)
def test_no_time_is_printed_without_a_model(target, backend):
    fused = fw.fuse(normed, backend=backend)
    text = fused.lower(meta(512, 64), meta(512, 64), target=target).explain()
    assert "of workspace" in text and "floor" not in text and "estimates" not in text


def test_a_call_without_rows_takes_no_time():
    text = fw.fuse(normed).lower(meta(0, 64), meta(512, 64), target="sm90").explain()
    assert "time:  about 0.0 us\n" in text


def test_a_matmul_that_is_too_large_to_launch_is_still_explained():
    x, w = bf16(1, 8).expand(2**31, 8), bf16(8, 8)
    lowered = fw.fuse(linear).lower(x, w, target="sm90")
    assert "takes" in lowered.explain()
    with pytest.raises(fw.FusewrightError, match="A matmul has an axis of 2147483648"):
        Simulated(lowered)(x, w)


@pytest.mark.parametrize("row", ["grouped", "plain-rows", "norm-fp4", "decode-rows"])
def test_estimates_are_near_the_recorded_times(row):
    results = json.loads((report.RESULTS / "nvidia-h100-80gb-hbm3.json").read_bytes())
    recorded = {each["label"]: each["us"] for each in results["rows"][row]["workloads"]}
    for workload in suite.workloads(row, 0):
        estimate = suite.lower_for_one_call(workload, "sm90")._forecast().times.seconds
        assert abs(math.log(estimate / MICROSECOND / recorded[workload.label])) < math.log(1.5)
