import collections
import hashlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, WITHOUT_COMPILER, bf16, locked_out, output_of, python

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.driver.simulated import Simulated
from fusewright.runtime import manifest
from fusewright.runtime.call import Call
from fusewright.runtime.guards import require_match

Stats = collections.namedtuple("Stats", "peak rows")


def project(x, w, out, /, scale=0.5, *, dtype=torch.float16, window=(1, None)):
    y = x[window[0] : window[1]] @ w.T * scale
    out[1:].copy_(y)
    return {"y": y.to(dtype), "stats": Stats(y.amax(-1), x.shape[0]), "out": [out]}


def example(rows=9):
    return bf16(rows, 64), bf16(32, 64), torch.zeros(rows, 32)


@pytest.fixture
def bundle(tmp_path):
    fw.fuse(project).lower(*example()).compile().save(tmp_path / "project.fw")
    return tmp_path / "project.fw"


def after_json(fn, *args):
    op = Simulated(fw.fuse(fn).lower(*args))
    op.plan = manifest.read_plan(json.loads(json.dumps(manifest.write_plan(op.plan))))
    return op


def test_a_plan_still_runs_after_the_trip_through_json():
    op = after_json(project, *example())
    x, w, out = example(70)
    result, expected = op(x, w, out, 2.0), x[1:].double() @ w.double().T * 2
    assert_close(result["y"], expected)
    assert_close(result["stats"].peak, expected.amax(-1))
    assert_close(out[1:], expected)
    assert result["stats"].rows == 70
    assert result["out"][0] is out


def test_a_plan_keeps_the_strides_that_a_paged_cache_must_have():
    def append(cache, slots, k):
        fw.scatter_rows(cache, (slots // 4, slots % 4), k)

    slots, k = torch.tensor([6, 1]), torch.randn(2, 8)
    op = after_json(append, torch.zeros(3, 2, 4, 8)[:, 1], slots, k)
    cache, expected = torch.zeros(2, 5, 2, 4, 8)
    op(cache[:, 1], slots, k)
    expected[[1, 0], 1, [2, 1]] = k
    assert torch.equal(cache, expected)
    interface = op.plan.interface
    call = Call("append", interface.signature, [torch.zeros(5, 4, 8), slots, k], {})
    with pytest.raises(fw.FusewrightError, match=r"must have the strides \(64, 8, 1\)"):
        require_match(call, interface)


def test_a_plan_takes_weights_with_a_scale_for_each_part():
    data, scales = torch.randn(48, 64).to(torch.float8_e4m3fn), torch.tensor([0.5, 4.0])
    w = fw.Quantized(data, scales, fw.FP8_TENSOR, widths=[32, 16])
    exact = data.double() * scales.repeat_interleave(torch.tensor([32, 16]))[:, None]
    assert_close(after_json(lambda w: w.dequantize(), w)(w), exact)


def as_version_2(plan):
    """Which had one range of rows for each choice."""
    written = json.loads(json.dumps(manifest.write_plan(plan)))
    for launch in written["launches"]:
        extents = launch.pop("extents")
        launch.update(rows=extents["m"], cols=extents["n"])
        for choice in launch["choices"]:
            (region,) = choice.pop("regions")
            choice["min_rows"], choice["max_rows"] = region.pop("m", (0, None))
            assert not region
    return written


@pytest.mark.parametrize("name", ["manifest-v1", "manifest-v1-quantized"])
def test_a_version_1_manifest_still_reads(name):
    stored = json.loads((ROOT / f"tests/fixtures/{name}.json").read_text())
    plan = manifest.read_plan(stored["plan"], stored["version"])
    written = as_version_2(plan)
    for choice in (choice for launch in written["launches"] for choice in launch["choices"]):
        assert (choice.pop("min_rows"), choice.pop("gpu")) == (0, None)
    assert written == stored["plan"]


def test_a_version_1_bundle_still_loads(tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/manifest-v1.json").read_text())
    library = f"{hashlib.sha256(b'').hexdigest()}.so"
    content = {"plan": stored["plan"], "libraries": dict.fromkeys(stored["libraries"], library)}
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps({**stored, **content, "sha256": checksum}))
    (tmp_path / library).touch()
    assert repr(fw.load(tmp_path)) == f"<{stored['plan']['name']}, compiled for sm90>"


def test_a_version_2_manifest_still_reads():
    stored = json.loads((ROOT / "tests/fixtures/manifest-v2.json").read_text())
    plan = manifest.read_plan(stored["plan"], stored["version"])
    assert plan.launches[0].choices[0].gpu == "NVIDIA H100 80GB HBM3"
    assert as_version_2(plan) == stored["plan"]


def test_a_version_3_manifest_still_reads():
    stored = json.loads((ROOT / "tests/fixtures/manifest-v3.json").read_text())
    plan = manifest.read_plan(stored["plan"], stored["version"])
    assert any("k" in r.limits for choice in plan.launches[0].choices for r in choice.regions)
    assert json.loads(json.dumps(manifest.write_plan(plan))) == stored["plan"]


def test_a_bundle_is_json_and_libraries_and_loads_without_a_compiler(bundle):
    assert {path.suffix for path in bundle.iterdir()} == {".json", ".so"}
    script = "import sys, fusewright as fw; print(fw.load(sys.argv[1]))"
    assert output_of(python(WITHOUT_COMPILER + script, bundle)) == "<project, compiled for sm90>"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda op, x, w, out: op(x, w[:8], out),
            r"`w` has shape \(8, 64\), and must have \(32, 64\)",
        ),
        (
            lambda op, x, w, out: op(x.half(), w, out),
            r"`x` is torch.float16, and must be torch.bfloat16",
        ),
        (
            lambda op, x, w, out: op(x, w, out, dtype=torch.float32),
            r"`dtype` was fixed at torch.float16",
        ),
        (lambda op, x, w, out: op(x, w, out, 2), r"`scale` must be a Python float"),
        (lambda op, x, w, out: op(x[:0], w, out[:0]), r"it needs S0 - 1 >= 0"),
        (lambda op, x, w, out: op(x, w, out), r"on cpu.*\.cuda\(\)"),
    ],
)
def test_a_call_that_does_not_fit(bundle, call, message):
    with pytest.raises(fw.FusewrightError, match=message):
        call(fw.load(bundle), *example())


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.so", lambda data: data[:100], "missing or has changed"),
        ("*.json", lambda data: data[:100], "cannot be read"),
        ("*.json", lambda data: data.replace(b'"64"', b'"65"'), "checksum"),
        (
            "*.json",
            lambda data: data.replace(b'"version": 3', b'"version": 4'),
            "version 4.*Upgrade",
        ),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(bundle, pattern, damage, message):
    path = next(bundle.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(fw.FusewrightError, match=message):
        fw.load(bundle)


def test_saving_replaces_a_bundle_and_nothing_else(bundle, tmp_path):
    other = fw.fuse(lambda x: x + 1).lower(torch.ones(2, 2)).compile()
    (bundle / "notes.txt").write_text("mine")
    other.save(bundle)
    assert "lambda" in repr(fw.load(bundle))
    assert len(list(bundle.glob("*.so"))) == len(other._libraries)
    assert (bundle / "notes.txt").read_text() == "mine"
    with pytest.raises(fw.FusewrightError, match="exists and is not a bundle"):
        other.save(tmp_path)
    with pytest.raises(fw.FusewrightError, match="is not a bundle"):
        fw.load(tmp_path / "missing.fw")


KILLED_SAVE = """
import os, pathlib, signal, sys
import fusewright as fw

op, rename = fw.load(sys.argv[1]), pathlib.Path.replace


def rename_and_die(*paths):
    rename(*paths)
    os.kill(os.getpid(), signal.SIGKILL)


pathlib.Path.replace = rename_and_die
op.save(sys.argv[2])
"""


def test_saving_after_a_save_that_was_killed(bundle, tmp_path):
    folder = tmp_path / "killed.fw"
    assert python(KILLED_SAVE, bundle, folder).wait(timeout=300) == -signal.SIGKILL
    assert len(list(folder.iterdir())) == 2
    fw.load(bundle).save(folder)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(bundle))
    assert repr(fw.load(folder)) == repr(fw.load(bundle))


@pytest.mark.parametrize("file", ["tmp_of_mine/notes.txt", "0" * 64 + ".so"])
def test_a_users_file_is_not_taken_for_a_leftover(bundle, tmp_path, file):
    path = tmp_path / "mine" / file
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(fw.FusewrightError, match="is not a bundle"):
        fw.load(bundle).save(tmp_path / "mine")
    assert path.read_text() == "mine"


def test_ranks_may_save_to_one_folder_at_once(bundle, tmp_path):
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(fw.load(bundle).save, [tmp_path / "shared.fw"] * 12))
    assert sorted(os.listdir(tmp_path / "shared.fw")) == sorted(os.listdir(bundle))


def test_a_bundle_that_cannot_be_entered(bundle):
    with locked_out(bundle), pytest.raises(fw.FusewrightError, match="Permission denied"):
        fw.load(bundle)
