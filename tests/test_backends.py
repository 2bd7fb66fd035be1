"""Backends from other packages, and which backend a target gets."""

import os
import shutil
import subprocess
import sys

import pytest
from sm100_twin.cases import CASES as SM100_CASES
from support import ROOT, bf16

import fusewright as fw
from fusewright.backends.cute import CuteBackend
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.row_schedule import RowSchedule
from fusewright.conformance.case import sm100_pins
from fusewright.conformance.cases import CASES
from fusewright.driver import registry
from fusewright.ir.target import TARGETS
from fusewright.passes.candidates import SPLIT_PIN

NAMES = list(CASES)[:: 1 if os.environ.get("FUSEWRIGHT_TEST_SEEDS") else 26]
"""Its kernels are the reference's, which other tests run on every case."""
TINY = "tiny_backend:TinyBackend"


def double(x):
    return x * 2


@pytest.fixture
def register(monkeypatch):
    """Add an entry point, as installing a package would."""

    def add(name, value):
        points = {name: registry.EntryPoint(name, value, "fusewright.backends")}
        known = registry._installed() | points
        monkeypatch.setattr(registry, "_installed", lambda: known)

    monkeypatch.syspath_prepend(ROOT / "examples" / "tiny_backend")
    return add


def test_a_backend_from_another_package_passes_conformance(tmp_path):
    package = shutil.copytree(ROOT / "examples" / "tiny_backend", tmp_path / "package")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site"]
    subprocess.run([*install, package], check=True)

    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    command = ["fusewright", "conformance", "--backend", "tiny", "--jobs", "0"]
    done = subprocess.run(
        [sys.executable, "-m", *command, *NAMES],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.stdout.splitlines()[-1] == f"{len(NAMES)} passed on the CPU", done.stdout


DEFAULTS = {
    **dict.fromkeys(["sm80", "sm86", "sm89"], "triton"),
    **dict.fromkeys(["sm90", "sm100", "sm103"], "cute"),
    **dict.fromkeys(["sm120", "sm121"], "cutlass_cpp"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_triton_is_the_default_only_where_no_native_backend_serves(target, register):
    register("tiny", TINY)
    first_line = fw.fuse(double).lower(bf16(4, 8), target=target).explain().splitlines()[0]
    assert first_line.endswith(f"for {target}, by the {DEFAULTS[target]} backend")


def test_a_checkout_has_its_backends_without_being_installed(monkeypatch):
    monkeypatch.setattr(registry, "entry_points", lambda group: [])
    assert registry._installed.__wrapped__()["triton"].load()().name == "triton"


class OnlyEmits:
    name, source_suffix = "outside", ".py"
    serves, templates = CuteBackend.serves, CuteBackend.templates


class BuildsLibraries(OnlyEmits):
    def fingerprint(self, target):
        return "outside"

    def toolchain(self):
        return "1"

    def build(self, source, library, target):
        library.write_bytes(b"built from " + source.read_bytes())


def test_a_backend_that_builds_libraries_can_save_bundles(register, empty_cache, tmp_path):
    register("outside", f"{__name__}:BuildsLibraries")
    lowered = fw.fuse(double, backend="outside").lower(bf16(4, 8))
    lowered.compile().save(tmp_path / "op.fw")
    saved = [path.read_bytes() for path in (tmp_path / "op.fw").glob("*.so")]
    assert b"built from " + lowered.kernels[0].source.encode() in saved


def test_a_backend_that_only_emits_is_told_what_it_lacks(register):
    register("outside", f"{__name__}:OnlyEmits")
    with pytest.raises(fw.FusewrightError, match="`build`, or else `device` and `load`"):
        fw.fuse(double, backend="outside").lower(bf16(4, 8)).compile()


def test_a_broken_entry_point_is_an_error_only_when_it_is_named(register):
    register("broken", "no_such_module:Backend")
    assert "triton backend" in fw.fuse(double).lower(bf16(4, 8), target="sm89").explain()
    with pytest.raises(fw.FusewrightError, match="cannot be loaded from no_such_module:Backend"):
        fw.fuse(double, backend="broken")


def test_a_call_runs_on_the_device_that_the_backend_names(register):
    register("tiny", TINY)
    x, op = bf16(4, 8), fw.fuse(double, backend="tiny")
    assert op(x).equal(x.float() * 2)
    with pytest.raises(fw.FusewrightError, match="on meta, and the backend 'tiny' runs on cpu"):
        op(x.to("meta"))
    with pytest.raises(fw.FusewrightError, match="set to run on cpu, and the tensors are on meta"):
        op.lower(x).compile()(x.to("meta"))


def test_every_pin_of_a_case_names_a_field_of_a_schedule():
    """A pin that no schedule has is ignored, so a misspelt one would test nothing."""
    known = {SPLIT_PIN, *Schedule.__dataclass_fields__, *RowSchedule.__dataclass_fields__}
    for case in (*CASES.values(), *SM100_CASES.values()):
        assert {*case.pinned, *sm100_pins(case.pinned)} <= known, case.name
