"""The build pool. Most tests use a scripted backend, so that they can make builds go wrong."""

import functools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from pool_backend import Scripted
from support import ROOT, bf16, output_of, python

import fusewright as fw
from fusewright.backends.cute import CuteBackend
from fusewright.cli import main
from fusewright.driver import progress
from fusewright.driver.pool import client, limits
from fusewright.driver.pool.batch import build_all
from fusewright.ir.target import TARGETS
from fusewright.runtime import cache

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def notes(empty_cache, tmp_path, monkeypatch):
    """Reads what the builds so far have noted."""
    (file := tmp_path / "notes").touch()
    monkeypatch.setenv("POOL_NOTES", str(file))
    monkeypatch.setenv(limits.VARIABLE, "3")
    return lambda: [json.loads(line) for line in file.read_text().splitlines()]


def build(*sources, backend=None):
    backend, target = backend or Scripted(), TARGETS["sm90"]
    recipes = [cache.Recipe(source, ".txt", "scripted", "1", None) for source in sources]
    build_all(recipes, backend, target, lambda count: None)
    return [cache.library_of(recipe).read_text() for recipe in recipes]


def lowered_for(backend, fn=lambda x: x * 2):
    lowered = fw.fuse(fn).lower(bf16(64, 512))
    lowered._context = replace(lowered._context, backend=backend)
    return lowered


def most_at_once(notes):
    return max(sum(b["start"] <= a["start"] < b["end"] for b in notes) for a in notes)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def in_child(function, *args, daemon=False):
    process = FORK.Process(target=function, args=args, daemon=daemon)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def test_builds_run_together_in_workers_without_pytorch_or_gpus(notes, monkeypatch):
    monkeypatch.setenv("POOL_SECONDS", "0.7")
    assert build(*"abcdef") == list("ABCDEF")
    assert most_at_once(notes()) == 3
    assert os.getpid() not in {note["pid"] for note in notes()}
    assert {(note["torch"], note["gpus"]) for note in notes()} == {(False, "")}


def test_callers_share_the_limit_and_build_nothing_twice(notes, monkeypatch):
    monkeypatch.setenv("POOL_SECONDS", "0.3")
    callers = [in_child(build, *"abcdef", f"own {number}") for number in range(3)]
    assert [exit_code(caller) for caller in callers] == [0, 0, 0]
    assert sorted(note["source"] for note in notes()) == [*"abcdef", "own 0", "own 1", "own 2"]
    assert most_at_once(notes()) <= 3


def test_threads_share_one_server(notes):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda own: build("a", "b", own), "wxyz"))
    assert results == [["A", "B", own] for own in "WXYZ"]
    assert len(notes()) == 6 and len({note["server"] for note in notes()}) == 1


def test_a_daemonic_fork_has_a_server_of_its_own(notes):
    build("a")
    assert exit_code(in_child(build, "b", daemon=True)) == 0
    build("c")
    before, child, after = (note["server"] for note in notes())
    assert before == after != child
    assert soon(lambda: not is_running(child))


def test_a_caller_that_ignores_its_children(notes):
    def caller():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        assert [build(source) for source in "abc"] == [["A"], ["B"], ["C"]]

    assert exit_code(in_child(caller)) == 0
    assert len({note["server"] for note in notes()}) == 1


def test_the_server_waits_for_the_next_function_and_then_goes(notes, monkeypatch):
    build("a")
    monkeypatch.setattr(client, "IDLE_SECONDS", 0.1)
    build("b")
    (server,) = {note["server"] for note in notes()}
    assert soon(lambda: not Path(f"/proc/{server}").exists())
    assert build("c") == ["C"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(notes, monkeypatch, empty_cache, ending):
    def caller():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        build("a", "b")

    monkeypatch.setenv("POOL_PLAN", "hang")
    process = in_child(caller)
    assert soon(lambda: len(notes()) == 2)
    started = [note[role] for note in notes() for role in ("pid", "server", "compiler")]
    os.kill(process.pid, ending)
    assert exit_code(process) != 0
    assert soon(lambda: not any(map(is_running, started)))
    monkeypatch.delenv("POOL_PLAN")
    assert build("a", "b") == ["A", "B"]
    assert not list(empty_cache.glob("*/tmp*"))


def test_an_interrupt_in_a_notebook_stops_the_builds_and_not_the_session(notes, monkeypatch):
    def interrupt(count):
        if notes():
            raise KeyboardInterrupt

    monkeypatch.setenv("POOL_PLAN", "hang")
    recipe = cache.Recipe("a", ".txt", "scripted", "1", None)
    with pytest.raises(KeyboardInterrupt):
        build_all([recipe], Scripted(), TARGETS["sm90"], interrupt)
    assert soon(
        lambda: not is_running(notes()[0]["pid"]) and not is_running(notes()[0]["compiler"])
    )
    monkeypatch.delenv("POOL_PLAN")
    assert build("a") == ["A"]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("die", r"(?s)kernel\.txt was ended by signal 9.*FUSEWRIGHT_BUILD_JOBS=1.*last words"),
        ("exit", "exited with status 3"),
        ("die with server", "died, and so did its server"),
        ("refuse", r"^Install the compiler\.\n  at .*test_pool\.py"),
        ("crash", r"(?s)The compiler failed on .*kernel\.txt.*CompilerError: bad operand"),
        ("fill disk", "No space left on device. Free some space"),
    ],
)
def test_a_failure_is_explained_and_leaves_the_cache_whole(
    notes, monkeypatch, empty_cache, plan, message
):
    build("good")
    monkeypatch.setenv("POOL_PLAN", plan)
    with pytest.raises(fw.FusewrightError, match=message):
        build("good", "bad")
    assert [library.read_text() for library in empty_cache.rglob("*.so")] == ["GOOD"]
    monkeypatch.delenv("POOL_PLAN")
    assert build("good", "bad") == ["GOOD", "BAD"]


def test_output_and_warnings_reach_the_caller(notes, monkeypatch, capsys):
    monkeypatch.setenv("POOL_PLAN", "talk")
    with pytest.warns(DeprecationWarning, match=r"pool_backend\.py:\d+: an old name"):
        build("a")
    assert capsys.readouterr().err == "a remark\n"


def test_skeletons_that_changed_under_the_caller_are_not_cached_under_the_old_key(notes):
    recipe = cache.Recipe("a", ".txt", "an older fingerprint", "1", None)
    with pytest.raises(fw.FusewrightError, match="have changed since this process"):
        build_all([recipe], Scripted(), TARGETS["sm90"], lambda count: None)
    assert not cache.has(recipe)


def test_a_backend_on_a_path_that_was_added_at_run_time(notes, tmp_path, monkeypatch):
    build("a")
    text = "import pool_backend\nclass Late(pool_backend.Scripted):\n    builds_in_pool = True\n"
    (tmp_path / "late_backend.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert build("b", backend=__import__("late_backend").Late()) == ["B"]
    assert notes()[-1]["pid"] != os.getpid()


class Stateful(Scripted):
    def __init__(self):
        self.built, self.unpicklable = [], lambda: None

    def build(self, source, library, target):
        self.built.append(source)
        super().build(source, library, target)


def test_other_backends_build_in_the_caller(notes, empty_cache):
    class Local(Scripted):
        builds_in_pool = True

    in_main = type("InMain", (Scripted,), {"builds_in_pool": True, "__module__": "__main__"})
    stateful = Stateful()
    for backend in (stateful, Local(), in_main()):
        libraries = lowered_for(backend).compile()._libraries
        shutil.rmtree(empty_cache)
    assert {note["pid"] for note in notes()} == {os.getpid()}
    assert len(stateful.built) == len(libraries)


def test_a_cached_function_starts_no_process(notes, monkeypatch):
    first = lowered_for(Scripted()).compile()._libraries
    client.SERVERS.stop()
    monkeypatch.setattr(subprocess, "Popen", None)
    assert lowered_for(Scripted()).compile()._libraries == first


def test_a_process_that_cannot_start(notes, monkeypatch):
    client.SERVERS.stop()
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(fw.FusewrightError, match=r"Cannot start a process.*BUILD_JOBS=0"):
        lowered_for(Scripted()).compile()
    monkeypatch.setenv(limits.VARIABLE, "0")
    lowered_for(Scripted()).compile()
    assert {note["pid"] for note in notes()} == {os.getpid()}


def test_a_cache_that_cannot_be_written(notes, empty_cache):
    empty_cache.write_text("a file, not a folder")
    with pytest.raises(fw.FusewrightError, match="set FUSEWRIGHT_CACHE"):
        build("a")


def test_clearing_the_cache_removes_the_files_of_the_pool(notes, empty_cache):
    build("a")
    assert main(["cache", "clear"]) == 0
    assert not list(empty_cache.iterdir())
    assert build("a") == ["A"]


@pytest.fixture
def bars(monkeypatch):
    """tqdm has read TQDM_DISABLE into its defaults by now."""
    monkeypatch.setattr(progress, "Progress", functools.partial(progress.Progress, disable=False))


@pytest.mark.parametrize(("patience", "shown"), [(0.0, True), (600, False)])
def test_only_a_long_build_shows_progress(notes, bars, monkeypatch, capsys, patience, shown):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    lowered_for(Scripted()).compile()
    assert ("building <lambda>: 100%" in capsys.readouterr().err) == shown


def test_tuning_builds_its_candidates_in_one_batch(notes, bars, monkeypatch, capsys):
    monkeypatch.setenv("POOL_SECONDS", "0.3")
    assert lowered_for(Scripted()).compile_candidates() > 3
    assert most_at_once(notes()) > 1
    assert f"{len(notes())}/{len(notes())}" in capsys.readouterr().err


GIB = 1 << 30
V2, V1 = "0::/pod/box\n", "4:memory:/box\n2:cpu,cpuacct:/box\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 16),
        (V2, {"pod/cpu.max": "250000 100000"}, 3),
        (V2, {"memory.max": 6 * GIB, "memory.current": 6 * GIB}, 1),
        (
            V2,
            {
                "memory.max": 8 * GIB,
                "memory.current": 7 * GIB,
                "memory.stat": f"anon 1\ninactive_file {3 * GIB}\nactive_file {GIB}\n",
            },
            5,
        ),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 1000}, 16),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": 4000, "cpu,cpuacct/cpu.cfs_period_us": 1000}, 4),
        (
            V1,
            {"memory/box/memory.limit_in_bytes": 3 * GIB, "memory/box/memory.usage_in_bytes": GIB},
            2,
        ),
        ("", {"../../../proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {7 << 20} kB\n"}, 7),
    ],
)
def test_the_limit_follows_cores_quotas_and_memory(tmp_path, monkeypatch, cgroup, files, expected):
    (groups := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in {**files, "../../../proc/self/cgroup": cgroup}.items():
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(str(text))
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.delenv(limits.VARIABLE, raising=False)
    assert limits.job_limit() == expected


@pytest.mark.parametrize("text", ["-1", "many", "1.5"])
def test_a_mistaken_limit(monkeypatch, text):
    monkeypatch.setenv(limits.VARIABLE, text)
    with pytest.raises(fw.FusewrightError, match="Set it to the number of kernels"):
        limits.job_limit()


def test_a_script_without_a_guard_builds_and_never_loads_the_compiler(
    empty_cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    script = """
        import multiprocessing, sys, torch, fusewright as fw
        print("started")
        fw.fuse(lambda x: x + 1).lower(torch.ones(2, 8)).compile()
        print("cutlass" in sys.modules or "cutlass" in open("/proc/self/maps").read())
        print(multiprocessing.get_start_method(allow_none=True))
    """
    (file := tmp_path / "script.py").write_text(textwrap.dedent(script))
    process = subprocess.Popen([sys.executable, file], stdout=subprocess.PIPE, text=True)
    assert output_of(process).split() == ["started", "False", "None"]
    assert list(empty_cache.glob("*/kernel.so"))


def test_a_missing_compiler_or_linker_is_named(empty_cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cutlass", None)
        with pytest.raises(fw.FusewrightError, match=r"DSL cannot be imported.*'\.\[cute\]'"):
            lowered_for(CuteBackend()).compile()
    monkeypatch.setenv("CC", "false")
    with pytest.raises(fw.FusewrightError, match="cannot link a kernel"):
        lowered_for(CuteBackend()).compile()


def test_the_dsl_builds_without_pytorch_and_without_asking_the_driver(tmp_path):
    (source := tmp_path / "kernel.py").write_text(lowered_for(CuteBackend()).kernels[0].source)
    script = """
        import runpy, sys
        from pathlib import Path
        runpy.run_path("fusewright/driver/pool/boot.py")["_defer_package"]()
        from cuda.bindings import driver
        from fusewright.backends.cute import toolchain
        from fusewright.ir.target import TARGETS
        driver.cuInit = lambda flags: print("cuInit")
        source = Path(sys.argv[1])
        toolchain.preload(source.parent, 2)
        toolchain.build(source, source.with_suffix(".so"), TARGETS["sm90"])
        print("torch" in sys.modules, source.with_suffix(".so").exists())
    """
    assert output_of(python(script, source)) == "False True"


def test_a_package_without_bytecode_is_compiled_once_and_left_as_it_was(tmp_path):
    (inner := tmp_path / "site/bare/inner").mkdir(parents=True)
    for file in (inner.parent / "__init__.py", inner / "__init__.py", inner / "leaf.py"):
        file.write_text("VALUE = 1\n")
    script = """
        import runpy, sys
        from importlib.machinery import SourceFileLoader
        from pathlib import Path
        sys.dont_write_bytecode = True
        sys.path.insert(0, sys.argv[1])
        runpy.run_path("fusewright/driver/pool/boot.py")["_defer_package"]()
        from fusewright.backends.cute import bytecode
        bytecode.provide("bare", Path(sys.argv[2]), 2)
        import bare
        SourceFileLoader.source_to_code = None
        from bare.inner import leaf
        print(leaf.VALUE)
    """
    assert output_of(python(script, tmp_path / "site", tmp_path / "kept")) == "1"
    assert not list((tmp_path / "site").rglob("*.pyc"))


@pytest.mark.gpu
def test_a_child_that_is_forked_after_compiling_can_use_cuda(empty_cache):
    script = """
        import os, torch, fusewright as fw
        op = fw.fuse(lambda x: x + 1).lower(torch.empty(2, 8, device="meta")).compile()
        if not os.fork():
            print(op(torch.ones(2, 8, device="cuda")).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(python(script)) == "32.0"


@pytest.mark.gpu
def test_conformance_passes_from_an_empty_cache(empty_cache):
    command = [sys.executable, "-m", "fusewright", "conformance", "long-k", "--jobs", "2"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    assert output_of(process).endswith("1 passed on the GPU")
