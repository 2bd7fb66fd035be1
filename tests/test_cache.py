import errno
import json
import multiprocessing
import shutil
import time
import types

import pytest
import torch
from support import ROOT, WITHOUT_COMPILER, output_of, python

import fusewright as fw
from fusewright.cli import main
from fusewright.runtime import cache

BUILD = """
import torch, fusewright as fw
print(*fw.fuse(lambda x: x * 2).lower(torch.ones(2, 8)).compile()._libraries)
"""


class Builder:
    def __init__(self):
        self.count = 0

    def build(self, source, library):
        self.count += 1
        library.write_text(source.read_text().upper())

    def fetch(self, toolchain="1"):
        return cache.fetch(cache.Recipe("text", ".py", "", toolchain, self.build))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_racing_processes_build_once_and_see_it_whole(empty_cache, tmp_path):
    fork = multiprocessing.get_context("fork")
    start = fork.Barrier(4)

    def build(source, library):
        with open(tmp_path / "log", "a") as log:
            log.write("built\n")
        library.write_bytes(b"first half, ")
        time.sleep(0.5)
        library.write_bytes(b"first half, second half")

    def race():
        start.wait(60)
        library = cache.fetch(cache.Recipe("text", ".py", "", "1", build))
        assert library.read_text() == "first half, second half"

    racers = [fork.Process(target=race) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join(60)
    assert [racer.exitcode for racer in racers] == [0] * 4
    assert (tmp_path / "log").read_text() == "built\n"


@pytest.mark.parametrize("name", ["kernel.so", "entry.json"])
def test_a_truncated_entry_is_rebuilt(empty_cache, name):
    builder = Builder()
    torn = builder.fetch().with_name(name)
    torn.write_bytes(torn.read_bytes()[:2])
    assert builder.fetch().read_text() == "TEXT"
    assert builder.count == 2


def test_the_toolchain_only_counts_where_one_is_installed(empty_cache):
    builder = Builder()
    counts = [builder.fetch(toolchain) and builder.count for toolchain in ("1", "1", None, "2")]
    assert counts == [1, 1, 1, 2]
    assert json.loads(builder.fetch("2").with_name("entry.json").read_text())["toolchain"] == "2"


def test_a_failed_build_leaves_no_library(empty_cache):
    def build(source, library):
        library.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.fetch(cache.Recipe("text", ".py", "", "1", build))
    assert not list(empty_cache.rglob("*.so"))


def test_a_cache_that_cannot_be_written(empty_cache):
    empty_cache.write_text("a file, not a folder")
    with pytest.raises(fw.FusewrightError, match="set FUSEWRIGHT_CACHE"):
        Builder().fetch()


def test_entries_move_to_a_machine_without_a_compiler(empty_cache, tmp_path, monkeypatch):
    def keys(constant):
        return " ".join(
            fw.fuse(lambda x: x * constant).lower(torch.ones(2, 8)).compile()._libraries
        )

    assert (one := keys(2)) != keys(3), "a captured constant is part of the key"
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(empty_cache.rename(tmp_path / "elsewhere")))
    assert output_of(python(WITHOUT_COMPILER + BUILD)) == one


def test_the_key_follows_the_skeletons_content_and_not_their_path(tmp_path):
    copy = shutil.copytree(ROOT / "fusewright", tmp_path / "fusewright")
    script = """
        import runpy, sys
        runpy.run_path(f"{sys.argv[1]}/fusewright/driver/pool/boot.py")["_defer_package"]()
        from fusewright.backends.cute import toolchain
        from fusewright.ir.target import TARGETS
        print(toolchain.fingerprint(TARGETS["sm90"]))
    """
    original, moved = (output_of(p) for p in [python(script, ROOT), python(script, tmp_path)])
    skeleton = copy / "backends/cute/gemm/device/sm90.py"
    skeleton.write_bytes(skeleton.read_bytes().swapcase())  # The same length and time.
    shutil.copystat(ROOT / skeleton.relative_to(tmp_path), skeleton)
    assert original == moved != output_of(python(script, tmp_path))


def test_the_row_count_is_not_in_the_source():
    def source(rows):
        x, w = (torch.empty(n, 64, dtype=torch.bfloat16, device="meta") for n in (rows, 128))
        return fw.fuse(lambda x, w: x @ w.T).lower(x, w).kernels[0].source

    assert source(1) == source(128) == source(100_000)


def test_importing_and_lowering_load_no_compiler():
    script = """
        import sys, torch, fusewright as fw
        fw.fuse(lambda x: x + 1).lower(torch.ones(2, 2)).kernels[0].source
        print("cutlass" in sys.modules)
    """
    assert output_of(python(script)) == "False"


def test_the_cache_is_private_and_an_open_one_is_reported(empty_cache):
    Builder().fetch()
    assert empty_cache.stat().st_mode & 0o777 == 0o700
    empty_cache.chmod(0o777)
    with pytest.warns(UserWarning, match="Other users can write"):
        Builder().fetch()


@pytest.mark.parametrize("problem", [OSError(errno.ENOSPC, "No space"), RuntimeError("ld failed")])
def test_a_full_disk_leaves_nothing_behind(empty_cache, monkeypatch, problem):
    def build(source, library):
        library.write_text("half")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
        raise problem

    with pytest.raises(fw.FusewrightError, match=r"(No space|is full).*Free some space"):
        cache.fetch(cache.Recipe("text", ".py", "", "1", build))
    assert not list(empty_cache.iterdir())


def test_listing_and_clearing_touch_only_our_own(empty_cache, capsys):
    key = Builder().fetch().parent.name
    kept = [empty_cache / "notes.txt", empty_cache / ("0" * 32) / "theirs"]
    record = empty_cache / "tuning" / ("1" * 32) / "card-64.json"
    for path in (*kept, record):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    assert main(["cache", "list"]) == 0
    listed = capsys.readouterr().out
    assert key in listed
    assert "1 kernel" in listed and "1 tuning record" in listed
    assert main(["cache", "clear"]) == 0
    assert not (empty_cache / key).exists() and record.exists()
    assert main(["cache", "clear", "--tuning"]) == 0
    assert not record.exists() and all(path.exists() for path in kept)
