import pytest
import torch
from support import ROOT, bf16, locked_out, swiglu

import fusewright as fw
from fusewright.cli import main
from fusewright.conformance import suite
from fusewright.ir.parser import parse_graph

SWIGLU = [f"{ROOT}/examples/swiglu.py:swiglu", "bf16[4096,1024]", "w=bf16[2048, 1024]"]
GRAPH = str(ROOT / "tests/fixtures/graph-v1.txt")


def test_explain(capsys):
    assert main(["explain", *SWIGLU, "--source"]) == 0
    output = capsys.readouterr().out
    assert "swiglu: 1 kernel for sm90" in output
    assert "reads   12.6 MB: x 8.39 MB, w 4.19 MB" in output
    assert "at.sum(1)" in output


def test_explain_gives_the_reason_and_the_line_of_an_unfused_edge():
    def mlp(x, w):
        return (x @ w).to(x.dtype) @ w

    text = fw.fuse(mlp).lower(bf16(4, 8), bf16(8, 8)).explain()
    line = mlp.__code__.co_firstlineno + 1
    assert f"the cast at test_cli.py:{line}: a GEMM reads its operands from memory" in text


def test_build(tmp_path, one_variant):
    small = "bf16[4096,64]", "w=bf16[32, 64]"
    assert main(["build", SWIGLU[0], *small, "-o", str(tmp_path / "op.fw")]) == 0
    assert repr(fw.load(tmp_path / "op.fw")) == "<swiglu, compiled for sm90>"


def test_opt(capsys):
    assert main(["opt", GRAPH, "--passes", "simplify"]) == 0
    assert parse_graph(capsys.readouterr().out).name == "every_op"
    assert main(["opt", GRAPH]) == 0
    assert capsys.readouterr().out.startswith("program every_op\n")


def test_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path))
    lowered = fw.fuse(swiglu).lower(bf16(4, 8), bf16(16, 8))
    (folder,) = tmp_path.iterdir()
    assert parse_graph((folder / "0-trace.txt").read_text()) == lowered._graph
    assert "gemm(" in next(folder.glob("*-schedule.txt")).read_text()
    assert max(folder.glob("kernel0-*.py")).read_text() == lowered.kernels[0].source


def test_conformance_is_for_the_local_gpu(monkeypatch):
    targets = []
    monkeypatch.setattr(suite, "gpu_target", lambda: "sm100")
    monkeypatch.setattr(
        suite, "run_suite", lambda _, job, *limits: targets.append(job.target) or []
    )
    for flags in ([], ["--target", "sm120"], ["--build", "bundles"]):
        assert main(["conformance", *flags]) == 0
    assert targets == ["sm100", "sm120", "sm90"]


def test_conformance_builds_here_to_run_elsewhere(tmp_path, capsys):
    cases = "one-k-*", "long-vector"
    assert main(["conformance", *cases, "--build", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("2 compiled, not run\n")
    failed = main(["conformance", *cases, "--run", str(tmp_path), "--jobs", "0"])
    expected = "2 passed on the GPU" if torch.cuda.is_available() else "no GPU to run"
    assert expected in capsys.readouterr().out
    assert failed != torch.cuda.is_available()


def test_demo_says_what_ran(capsys, one_variant):
    assert main(["demo"]) == 0
    expected = "times as fast" if torch.cuda.is_available() else "the SM90 kernel was not run"
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "missing.py:f"], "no file missing.py"),
        (["explain", SWIGLU[0] + "x"], "Its fused ones: swiglu"),
        (["explain", SWIGLU[0], "bf17[4,4]"], "Cannot read the argument"),
        (["explain", SWIGLU[0], "bf16[4,8]", "bf16[4,4]"], "examples/swiglu.py:10"),
        (["explain", "./examples/swiglu:swiglu"], "Write ./examples/swiglu.py"),
        (["explain", "torch:relu", "bf16[8,8]"], "has no function 'relu'"),
        (["explain", SWIGLU[0], f"bf16[{2**70}]"], "too large for a tensor"),
        (["explain", SWIGLU[0], "{[1]: 2}"], "Cannot read the argument"),
        (["explain", SWIGLU[0], "1", "2"], "no attribute 'T'\n  at "),
        (["explain", *SWIGLU, "w=1"], "`w` is given twice"),
        (["conformance", "--backend", "nope"], "no backend 'nope'"),
        (["opt", "missing.txt"], "Cannot read missing.txt"),
        (["opt", GRAPH, "--passes", "schedule"], "schedule takes a Program"),
        (["conformance", "nothing-*"], "No case matches"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_doctor_says_what_is_missing_and_the_fix(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("fusewright.backends.cute.toolchain.version", lambda: None)
    assert main(["doctor"]) == 0
    lines = {line[:20].strip(): line[21:] for line in capsys.readouterr().out.splitlines()}
    assert lines["cute backend"].startswith("missing") and "`cute`" in lines["cute backend"]
    assert lines["gcc"].startswith("missing") and "set CC" in lines["gcc"]
    assert lines["triton backend"][0].isdigit()
    assert ("GPU 0" if torch.cuda.is_available() else "GPU") in lines


def test_a_file_that_does_not_parse(tmp_path, capsys):
    (tmp_path / "broken.py").write_text("\ndef f(x:\n")
    assert main(["explain", f"{tmp_path}/broken.py:f"]) == 1
    assert "broken.py:2" in capsys.readouterr().err


@pytest.mark.parametrize(("cuda", "complains"), [("12.8", True), ("13.0", False)])
def test_doctor_notices_a_pytorch_for_another_cuda(cuda, complains, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert main(["doctor"]) == 0
    assert ("missing: CUDA 13" in capsys.readouterr().out) == complains


def test_a_cache_that_cannot_be_entered(empty_cache, capsys):
    empty_cache.mkdir()
    assert main(["doctor"]) == 0
    capsys.readouterr()
    with locked_out(empty_cache):
        assert [main(line.split()) for line in ("doctor", "cache", "cache clear")] == [0, 1, 1]
        with pytest.raises(fw.FusewrightError, match=r"Permission denied.*FUSEWRIGHT_CACHE"):
            fw.fuse(swiglu).lower(bf16(4, 8), bf16(16, 8)).compile()
    printed = capsys.readouterr()
    assert "missing: permission to write" in printed.out
    assert printed.err.count("Permission denied") == 2


def test_a_cache_in_a_home_that_does_not_exist(monkeypatch, capsys):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", "~no-such-user/cache")
    assert (main(["doctor"]), main(["explain", *SWIGLU])) == (0, 1)
    assert all("Set FUSEWRIGHT_CACHE" in text for text in capsys.readouterr())
