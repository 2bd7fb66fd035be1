"""Tuning, its records and their way into bundles. A made-up timer stands in for a GPU's."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest
import torch
from support import ROOT, WITHOUT_COMPILER, bf16, output_of, python, swiglu, swiglu_exactly

import fusewright as fw
from fusewright.cli import main
from fusewright.conformance.case import assert_close
from fusewright.driver.benchmark_inputs import same_layout_copy
from fusewright.driver.simulated import Simulated
from fusewright.driver.tuning import CANDIDATES, Tuner
from fusewright.ir.regions import Region
from fusewright.runtime import records

pytestmark = pytest.mark.usefixtures("no_records")

H100 = "NVIDIA H100 80GB HBM3"
DYNAMIC_K = {"x": [-1], "w": [-1]}


@pytest.fixture
def no_records(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "tuning")


def tune(fused, *args, gpu="CPU", winner=5, gain=0.5):
    """Returns the schedule that the timer favours for the first kernel."""
    lowered = fused.lower(*args)
    tuner = Tuner(lowered._program, lowered._context, lowered._symbols, lambda program: program)
    favourite = next(iter(tuner.tasks.values())).candidates[winner].schedule

    def timer(programs, rounds):
        return [1 - gain * (p.kernels[0].variants[0].schedule == favourite) for p in programs]

    assert "kernel 0" in tuner.run(gpu, timer)
    return favourite


def schedule_run(lowered, *args):
    op, ran = Simulated(lowered), []
    for name, kernel in op.functions.items():
        op.functions[name] = lambda *a, kernel=kernel: (ran.append(kernel), kernel(*a))
    assert_close(op(*args), swiglu_exactly(*args))
    return ran[0].variant.schedule


def test_a_record_holds_for_its_card_and_its_rows_only():
    w = bf16(256, 64)
    untuned = fw.fuse(swiglu).lower(bf16(100, 64), w)
    ours = tune(fw.fuse(swiglu), bf16(100, 64), w)
    theirs = tune(fw.fuse(swiglu), bf16(200, 64), w, gpu=H100, winner=9)
    tuned = fw.fuse(swiglu).lower(bf16(7, 64), w)
    assert f"M 129 to 256 as tuned on {H100}" in tuned.explain()
    for rows in (64, 65, 128, 129, 200):
        x = bf16(rows, 64)
        usual = schedule_run(untuned, x, w)
        assert usual not in (ours, theirs)
        assert schedule_run(tuned, x, w) == (ours if 65 <= rows <= 128 else usual)


def test_a_record_with_a_dynamic_k_holds_for_its_octave_of_k_only():
    def fused():
        return fw.fuse(swiglu, dynamic=DYNAMIC_K)

    example = bf16(100, 96), bf16(256, 96)
    untuned = fused().lower(*example)
    ours = tune(fused(), *example)
    tuned = fused().lower(*example)
    assert "M 65 to 128 with K 65 to 128 as tuned on CPU" in tuned.explain()
    for m, k in [(100, 64), (100, 72), (100, 128), (100, 136), (64, 96)]:
        x, w = bf16(m, k), bf16(256, k)
        usual = schedule_run(untuned, x, w)
        assert usual != ours
        assert schedule_run(tuned, x, w) == (ours if m > 64 and 64 < k <= 128 else usual)


def test_a_function_whose_partials_depend_on_its_sizes_is_tuned():
    def column_sums(x, w):
        return (x @ w.T).sum(0)

    args = bf16(300, 64), bf16(256, 64)
    tune(fw.fuse(column_sums), *args)
    lowered = fw.fuse(column_sums).lower(*args)
    assert lowered.explain().count("as tuned on CPU") == len(lowered.kernels) == 2
    assert_close(Simulated(lowered)(*args), column_sums(*(t.double() for t in args)))


def test_a_record_outlives_a_layout_that_one_of_its_loads_has_gained():
    def scaled_heads(x, w, table):
        return (x @ w.T).unflatten(-1, (-1, 64)) * table[:, None]

    args = bf16(100, 64), bf16(256, 64), bf16(100, 64)
    with mock.patch("fusewright.backends.cute.gemm.variants.pairs_layout", return_value=None):
        favourite = tune(fw.fuse(scaled_heads), *args)
    (kernel,) = fw.fuse(scaled_heads).lower(*args)._program.kernels
    tuned = kernel.variants[0]
    assert (tuned.gpu, tuned.schedule) == ("CPU", favourite) and all(tuned.layouts)


def test_a_gain_within_the_noise_keeps_the_untuned_choice():
    x, w = bf16(100, 64), bf16(256, 64)
    usual = schedule_run(fw.fuse(swiglu).lower(x, w), x, w)
    assert tune(fw.fuse(swiglu), x, w, gain=0.002) != usual
    assert schedule_run(fw.fuse(swiglu).lower(x, w), x, w) == usual


def test_a_batch_invariant_function_is_tuned_for_all_rows_at_once():
    fused, w = fw.fuse(swiglu, batch_invariant=True), bf16(256, 64)
    tune(fw.fuse(swiglu), bf16(3, 64), w, winner=2)
    best = tune(fused, bf16(100, 64), w)
    lowered = fused.lower(bf16(100, 64), w)
    assert {schedule_run(lowered, bf16(rows, 64), w) for rows in (3, 100, 300)} == {best}


def test_a_bundle_carries_the_records_of_every_card(tmp_path):
    fused, x = fw.fuse(lambda x: fw.rms_norm(x)), bf16(100, 256)
    for gpu in (H100, "NVIDIA H200"):
        tune(fused, x, gpu=gpu)
    fused.lower(x).compile().save(tmp_path / "norm.fw")
    shutil.rmtree(records.folder())
    choices = fw.load(tmp_path / "norm.fw")._plan.launches[0].choices
    tuned = [(choice.gpu, *choice.regions[0].m) for choice in choices if choice.gpu]
    assert tuned == [(H100, 65, 128), ("NVIDIA H200", 65, 128)]


def tuned_by(fixture, fused):
    """The variants that a fixture's records give, by their regions."""
    shutil.copytree(ROOT / "tests/fixtures" / fixture, records.folder())
    x, w = (torch.empty(n, 1024, dtype=torch.bfloat16, device="meta") for n in (8192, 4096))
    variants = fused.lower(x, w)._program.kernels[0].variants
    return {region: v.schedule for v in variants if v.gpu == H100 for region in v.regions}


def stored_schedule(name):
    (path,) = records.folder().glob(f"*/nvidia-h100-80gb-hbm3-{name}.json")
    return json.loads(path.read_text())["schedule"]


def differences(schedule, stored):
    fields = json.loads(json.dumps(dataclasses.asdict(schedule)))
    today = {"band": "raster_group", "swapped": "swap_ab", "split": "split_k"}
    return {name for name, value in stored.items() if fields[today.get(name, name)] != value}


def test_a_version_1_record_still_applies():
    schedule = tuned_by("tuning-v1", fw.fuse(swiglu))[Region(m=(4097, 8192))]
    assert not differences(schedule, stored_schedule("8192"))


def test_a_version_1_record_of_swap_ab_applies_although_its_stages_are_sized_anew():
    schedule = tuned_by("tuning-v1", fw.fuse(swiglu))[Region(m=(33, 64))]
    assert (schedule.swap_ab, schedule.split_k, schedule.ctas_per_sm) == (True, 2, 1)
    assert {"stages"} <= differences(schedule, stored_schedule("64")) <= {"stages", "subtile"}


def test_tuning_again_overrides_a_version_1_record_with_another_key():
    def narrow(x, w):
        return fw.quantize(x @ w.T, fw.MXFP8)

    def tuned():
        (kernel,) = fw.fuse(narrow).lower(*args)._program.kernels
        return [variant.schedule for variant in kernel.variants if variant.gpu]

    args = bf16(3000, 256), bf16(256, 256)
    shutil.copytree(ROOT / "tests/fixtures/release/tuning", records.folder())
    (old,), new = tuned(), tune(fw.fuse(narrow), *args, gpu="sm90", winner=9)
    assert tuned() == [new] != [old]


def test_a_version_2_record_still_applies():
    tuned = tuned_by("tuning-v2", fw.fuse(swiglu, dynamic=DYNAMIC_K))
    schedule = tuned[Region(m=(33, 64), k=(2049, 4096))]
    assert differences(schedule, stored_schedule("64-k-4096")) <= {"stages", "subtile", "buffers"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "version 3"),
        (" 65,", ' "65",', r"Expected `int`, got `str` - at `\$.region"),
        ('"region"', '"sizes"', "unknown field `sizes`"),
        ('"gpu"', '"card"', "card"),
        ("{", "[", "Expecting"),
    ],
)
def test_a_damaged_or_newer_record_is_passed_over_and_kept(old, new, message):
    args = bf16(100, 64), bf16(256, 64)
    tune(fw.fuse(swiglu), *args)
    (path,) = records.folder().glob("*/*")
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=message):
        assert "tuned" not in fw.fuse(swiglu).lower(*args).explain()
    assert path.exists()


def test_candidates_are_built_here_and_found_without_a_compiler(tmp_path, capsys):
    source = tmp_path / "op.py"
    source.write_text("def double(x):\n    return x * 2\n")
    command = ["tune", f"{source}:double", "f32[64,8]", "--build"]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert 1 < int(printed.out.split()[1]) <= CANDIDATES
    script = "import sys; from fusewright.cli import main; main(sys.argv[1:])"
    assert output_of(python(WITHOUT_COMPILER + script, *command)) == printed.out.strip()


def test_tuning_needs_tensors_on_a_gpu():
    with pytest.raises(fw.FusewrightError, match="compile_candidates"):
        fw.fuse(swiglu).tune(bf16(4, 64), bf16(8, 64))


def test_a_copy_for_timing_has_the_same_strides_and_alignment():
    base = bf16(9, 20)
    for view in (base[1:, 3::2], base.T, base[:1, 1:].expand(4, 19)):
        copy = same_layout_copy(view)
        assert torch.equal(copy, view)
        assert (copy.stride(), copy.data_ptr() % 16) == (view.stride(), view.data_ptr() % 16)
        assert copy.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()


def add_norm(x, residual):
    residual.copy_(x + residual)
    return fw.rms_norm(residual).to(x.dtype)


@pytest.mark.gpu
def test_tuning_leaves_an_in_place_argument_alone():
    fused, x = fw.fuse(add_norm), torch.ones(64, 512, dtype=torch.bfloat16, device="cuda")
    residual = x + 1
    fused(x, residual.clone())
    assert torch.cuda.get_device_name() in fused.tune(x, residual=residual)
    assert "as tuned on" in fused.lower(x, residual).explain()
    assert_close(fused(x, residual).cpu(), torch.ones(64, 512))
    assert (residual == 3).all()


@pytest.mark.gpu
def test_the_command_tunes_and_the_result_is_right(capsys):
    function = f"{ROOT}/examples/swiglu.py:swiglu"
    assert main(["tune", function, "bf16[8192,1024]", "bf16[4096,1024]"]) == 0
    assert f"best of {CANDIDATES}" in capsys.readouterr().out
    x, w = bf16(5000, 1024, device="cuda"), bf16(4096, 1024, device="cuda") / 32
    assert "as tuned on" in fw.fuse(swiglu).lower(x, w).explain()
    assert_close(fw.fuse(swiglu)(x, w), swiglu_exactly(x, w))
