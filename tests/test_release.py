"""Programs written for release 0.1.0 still run, and the files that it stored still open whole."""

import inspect
import json
import runpy
import shutil

import pytest
import torch
from launches import Recorder
from manual import RELEASED_PAGES, examples, run_blocks
from support import ROOT, bf16

import fusewright as fw
from fusewright import cli
from fusewright.compat import flashinfer
from fusewright.driver.fused import Fused
from fusewright.driver.lowered import Lowered
from fusewright.driver.recorded import stored_fields
from fusewright.frontend.tensor import Tensor
from fusewright.runtime import records
from fusewright.runtime.compiled import Compiled

RELEASE = ROOT / "tests/fixtures/release"
TUNED = runpy.run_path(str(RELEASE / "tuned.py"))["CALLS"]


@pytest.mark.parametrize(("language", "texts"), examples(RELEASED_PAGES))
def test_the_manual_runs_unchanged(language, texts, tmp_path, monkeypatch, one_variant):
    monkeypatch.chdir(ROOT)
    run_blocks(language, texts, tmp_path)


def lost_parameters(released, today):
    """The released parameters that today's signature does not take in the same way."""
    now = list(today.parameters.values())
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in now)
    for position, old in enumerate(released.parameters.values()):
        new = today.parameters.get(old.name)
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            kept = any(p.kind is old.kind for p in now)
        elif new is None:
            kept = old.kind is old.KEYWORD_ONLY and takes_any_keyword
        else:
            in_place = old.kind is old.KEYWORD_ONLY or (now.index(new), new.kind) == (
                position,
                old.kind,
            )
            kept = in_place and old.default in (old.empty, new.default)
        if not kept:
            yield old.name
    for new in now:
        required = new.default is new.empty and new.kind not in (
            new.VAR_POSITIONAL,
            new.VAR_KEYWORD,
        )
        if required and new.name not in released.parameters:
            yield f"calls without {new.name}"


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch}))


def test_every_public_name_takes_the_arguments_that_it_took():
    owners = {cls.__name__: cls for cls in (Tensor, Fused, Lowered, Compiled)}
    owners |= {"fw": fw, "flashinfer": flashinfer}
    lost = {}
    for line in (RELEASE / "api.txt").read_text().splitlines():
        name, called, parameters = line.partition("(")
        value = eval(name, owners)
        if called:
            lost[name] = [*lost_parameters(signature_of(parameters[:-1]), inspect.signature(value))]
        if name.startswith("fw.") and name.count(".") == 1:
            assert name[3:] in fw.__all__
    assert {name: parameters for name, parameters in lost.items() if parameters} == {}


@pytest.mark.parametrize(
    "today",
    [
        "x, axis=-1",
        "x, dim=0",
        "x, dim",
        "x, *, dim=-1",
        "x, mask=None, dim=-1",
        "x, dim=-1, *, out",
    ],
)
def test_a_changed_signature_is_noticed(today):
    assert list(lost_parameters(signature_of("x, dim=-1"), signature_of(today)))


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "doctor",
        "cache list",
        "cache clear --tuning",
        "explain f.py:f bf16[8,8] --target sm100 --source --html page.html",
        "explain f.py:f --html",
        "build f.py:f bf16[8,8] --target sm121 -o a --output b",
        "tune f.py:f bf16[8,8] --target sm103 --build",
        "opt graph.txt --target sm120 --passes simplify --reassociate",
        "conformance a b --target sm80 --backend triton --jobs 2 --timeout 9 --build bundles",
        "conformance --target sm86 --run bundles",
        "conformance --target sm89 --list",
    ],
)
def test_every_command_takes_the_flags_that_it_took(line):
    assert cli._parser().parse_args(line.split()).action


GRAPH_PASSES = "simplify,absorb_scales,scale_in_mma,defer_row_scale,split_exponentials"
PROGRAM_PASSES = "fuse_blocks,pair_columns,split_reductions,schedule,plan_buffers"


@pytest.mark.parametrize(
    ("passes", "start"),
    [
        (GRAPH_PASSES, "graph("),
        ("partition", "program "),
        (f"{GRAPH_PASSES},partition,{PROGRAM_PASSES}", "program "),
    ],
)
def test_opt_takes_the_names_of_the_passes(passes, start, capsys):
    assert cli.main(["opt", str(ROOT / "tests/fixtures/graph-v1.txt"), "--passes", passes]) == 0
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize(
    "calls", sorted(RELEASE.glob("bundles/*.calls.json")), ids=lambda path: path.name.split(".")[0]
)
def test_a_bundles_kernels_get_the_arguments_that_they_got(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "0")
    folder, recorder = calls.with_name(calls.name.split(".")[0]), Recorder()
    fw.load(folder).save(tmp_path / "saved again")
    monkeypatch.setattr(Compiled, "_functions", lambda self, device: recorder)
    for op in (fw.load(folder), fw.load(tmp_path / "saved again")):
        for call in json.loads(calls.read_text()):
            assert recorder.launches_of(op, call["arguments"]) == call["launches"]


def test_a_bundles_self_tests_are_kept_whole(tmp_path):
    folder = RELEASE / "bundles/mixed-fp8-for-sm100"
    fw.load(folder).save(tmp_path / "again")
    before, after = (
        json.loads((f / json.loads((f / "manifest.json").read_text())["checks"]).read_text())
        for f in (folder, tmp_path / "again")
    )
    assert before["probes"] and after == before


@pytest.fixture
def tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "tuning")
    return shutil.copytree(RELEASE / "tuning", tmp_path / "tuning")


def summary(schedule, rows):
    """Without the fields that follow from the others, and that a backend may size anew."""
    fields = {"swapped": False, "split": 1, "cluster": [1, 1], **schedule}
    chosen = "tile", "cluster", "swapped", "split", "threads_per_row", "rows_per_block", "chunk"
    return rows, json.dumps([fields.get(name) for name in chosen])


@pytest.mark.parametrize(
    ("fn", "target"),
    [
        *((fn, "sm90") for fn in TUNED),
        *((fn, t) for fn in TUNED if "narrow" in fn.__name__ for t in ("sm89", "sm100", "sm120")),
    ],
)
def test_tuning_records_apply(fn, target, tuning, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")  # The interpreter has tiles of its own.
    filed = [json.loads(path.read_text()) for path in tuning.glob(f"*/{target}-*.json")]
    expected = [
        summary(record["schedule"], (record["min_rows"], record["max_rows"]))
        for record in filed
        if record["function"] == fn.__name__
    ]
    kernels = fw.fuse(fn).lower(*TUNED[fn], target=target)._program.kernels
    tuned = [v for kernel in kernels for v in kernel.variants if v.gpu == target]
    assert len(tuned) == len(kernels)
    assert sorted(summary(stored_fields(v), v.regions[0].m) for v in tuned) == sorted(expected)


def test_a_record_does_not_apply_to_another_body_with_the_same_accesses(tuning):
    def other(x, w):
        return fw.quantize(fw.relu(x @ w.T), fw.MXFP8)

    assert "as tuned" not in fw.fuse(other).lower(bf16(3000, 256), bf16(256, 256)).explain()
