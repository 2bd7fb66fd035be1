"""Finding nvcc, and what a user sees of a build."""

import functools
from pathlib import Path

import pytest
from support import bf16

import fusewright as fw
from fusewright.backends.cutlass_cpp import toolchain
from fusewright.driver.lowered import Lowered


def lowered():
    return fw.fuse(lambda x: x * 3).lower(bf16(8, 64), target="sm120")


def test_a_failed_build_shows_the_first_error_and_the_source(monkeypatch, empty_cache):
    source = "int first = no_such_name;\nint second = nor_this;\n"
    monkeypatch.setattr(Lowered, "_source", lambda *_: source)
    with pytest.raises(fw.FusewrightError, match=r'error: identifier "no_such_name"') as failure:
        lowered().compile()
    (kept,) = empty_cache.glob("*/kernel.cu")
    assert f"The source is {kept}" in str(failure.value) and "nor_this" not in str(failure.value)
    assert kept.read_text() == source and "nor_this" in kept.with_suffix(".log").read_text()


def test_a_cache_serves_a_machine_without_a_compiler(monkeypatch, empty_cache, tmp_path):
    (library,) = lowered().compile()._libraries.values()
    moved = empty_cache.rename(tmp_path / "elsewhere")
    monkeypatch.setattr(toolchain, "_nvcc", lambda: None)
    monkeypatch.setenv("FUSEWRIGHT_BUILD_JOBS", "0")
    with pytest.raises(fw.FusewrightError, match=r"needs an nvcc of CUDA 13.*'\.\[cpp\]'"):
        lowered().compile()
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(moved))
    assert list(lowered().compile()._libraries.values()) == [
        moved / library.relative_to(empty_cache)
    ]


def test_an_nvcc_of_another_release_is_passed_over(monkeypatch, tmp_path):
    old = tmp_path / "bin" / "nvcc"
    old.parent.mkdir()
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'\n")
    old.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "_nvcc", functools.cache(toolchain._nvcc.__wrapped__))
    assert toolchain._nvcc().path != old and toolchain.version().startswith("nvcc 13.")


def test_a_missing_host_compiler_is_named(monkeypatch, empty_cache):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(fw.FusewrightError, match=r"Install g\+\+, or set CXX"):
        lowered().compile()


def test_a_changed_header_changes_the_key(monkeypatch, tmp_path):
    before = toolchain._skeletons()
    for header in toolchain._HEADERS.rglob("*.cuh"):
        Path(tmp_path, header.name).write_text(header.read_text())
    monkeypatch.setattr(toolchain, "_HEADERS", tmp_path)
    assert toolchain._skeletons.__wrapped__() == before
    Path(tmp_path, "gemm.cuh").write_text("")
    assert toolchain._skeletons.__wrapped__() != before
