import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from support import ROOT, sampled

from benchmarks import __main__ as command_line
from benchmarks import (
    any_rows,
    attention,
    chart,
    check,
    decoder,
    drawn,
    known_cases,
    measure,
    models,
    moe,
    programs,
    report,
    rows,
    sampling,
    scores,
    shapes,
    suite,
    training,
    weights,
)
from benchmarks.epilogues import EPILOGUES
from benchmarks.timing_process import TimingProcess
from benchmarks.workload import Peer
from fusewright.driver.simulated import Simulated


@pytest.mark.parametrize("workload", rows.WORKLOADS, ids=lambda workload: workload.label)
def test_a_row_workload_is_one_kernel_without_a_workspace(workload):
    program = workload.ours.lower(*workload.inputs("meta"))._program
    (kernel,) = program.kernels
    assert not program.temporaries
    assert not any(p and p.copy for variant in kernel.variants for p in variant.layouts)


def test_a_seed_draws_the_same_cases_and_another_seed_draws_others():
    assert shapes.draw("any-m", 1) == shapes.draw("any-m", 1)
    assert len(set(shapes.draw("any-m", 1)) & set(shapes.draw("any-m", 2))) < 5


def test_layers_are_cut_as_tensor_parallelism_cuts_them():
    cut = {x.kind: (x.n, x.k) for x in shapes.LAYERS if (x.model, x.gpus) == ("Llama-3-70B", 8)}
    assert cut == {
        "qkv": (1280, 8192),
        "output": (8192, 1024),
        "gate-up": (7168, 8192),
        "down": (8192, 3584),
        "head": (16032, 8192),
    }


def test_the_draws_cover_each_population_and_stay_inside_it():
    cases = {row: [c for s in range(20) for c in shapes.draw(row, s)] for row in shapes.POPULATIONS}
    any_m = cases["any-m"]
    assert {c.epilogue for c in any_m} == {None, *EPILOGUES}
    assert sum(c.epilogue is None for c in any_m) == len(any_m) // 2
    assert min(c.m for c in any_m) == 1 and 8000 < max(c.m for c in any_m) <= 8192
    assert statistics.mean(math.log2(c.m) for c in any_m) == pytest.approx(6.5, abs=0.2)
    assert all(c.n % 128 == c.k % 128 == 0 for c in cases["any-m-fp8"])
    assert all(c.n % 16 == c.k % 16 == 0 for c in cases["any-m-fp8-rows"])
    assert 60000 < max(c.k for c in cases["long-k"]) <= 65536
    assert {c.k for c in cases["bias-gelu"]} == {768, 1024, 1280}
    assert max(c.m for c in cases["batch-invariant"]) <= 256


def small(row, epilogue=None, m=5):
    return drawn.workload(row, shapes.Case(m, 256, 384, epilogue, shapes.LAYERS[0]))


@pytest.mark.parametrize(
    ("row", "epilogue"),
    [
        *(("any-m", epilogue) for epilogue in (None, *EPILOGUES)),
        ("bias-gelu", "bias-gelu"),
        *((row, None) for row in ("any-m-fp8", "any-m-fp8-rows", "long-k", "batch-invariant")),
    ],
)
def test_a_drawn_case_is_one_variant_that_agrees_with_its_oracle(row, epilogue, monkeypatch):
    monkeypatch.setattr(check, "_SLAB_ELEMENTS", 1000)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    workload = small(row, epilogue)
    args, lowered = workload.inputs("cpu"), suite.lower_for_one_call(workload, "sm90")
    assert [len(kernel.variants) for kernel in lowered._program.kernels] == [1]
    results = {"ours": Simulated(lowered)(*args)}
    if "fp8" not in row:
        results |= {name: peer.load()(*args) for name, peer in workload.peers.items()}
    assert max(check.errors(workload, args, workload.oracle, results).values()) < workload.tolerance


def test_a_seed_draws_programs_of_every_kind_and_size():
    found = programs.draw(1)
    assert found == programs.draw(1) and not set(found) & set(programs.draw(2))
    assert len(suite.workloads("any-rows", 1)) == 100 + len(known_cases.CASES)
    parities = {(program.kind, program.shape[0] % 2) for program in found}
    assert parities == set(itertools.product(programs.KINDS, (0, 1)))
    many = [program for seed in range(10) for program in programs.draw(seed)]
    powers = [math.log10(programs.traffic(program)) for program in many]
    assert 6 <= min(powers) < 6.1 and 8.9 < max(powers) <= 9
    assert statistics.mean(powers) == pytest.approx(7.5, abs=0.1)
    assert {program.work for program in many} == set(programs.OPERANDS)


def small_program(kind, work="gated", reduction="sum", odd=False):
    inner = (5, 37) if odd else (4, 48)
    shape = 11 if odd else 12, *inner[-len(programs.KINDS[kind].inner) :]
    shape = (shape[0], 256) if kind == "quantize-block" else shape
    return any_rows.workload(programs.Program(kind, shape, work, reduction))


SMALL_PROGRAMS = [
    small_program(kind, work, reduction if programs.KINDS[kind].reduced else "", odd)
    for (odd, kind), work, reduction in zip(
        itertools.product((False, True), programs.KINDS),
        itertools.cycle(programs.OPERANDS),
        itertools.cycle(programs.REDUCTIONS),
        strict=False,
    )
]
SMALL_KNOWN = [make((12, 4, 96)[-len(shape) :]) for make, shape in known_cases.CASES]


@pytest.mark.parametrize("workload", SMALL_PROGRAMS + SMALL_KNOWN, ids=lambda w: w.label)
def test_a_program_and_its_peer_agree_with_the_oracle(workload, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    args = workload.inputs("cpu")
    ours = Simulated(suite.lower_for_one_call(workload, "sm90"))
    contenders = {"ours": ours, "peer": workload.peers["Inductor"].load()}
    results = {name: check.result_of(run, workload, args) for name, run in contenders.items()}
    errors = check.errors(workload, args, workload.oracle, results)
    assert errors["ours"] < workload.tolerance and errors["peer"] < workload.tolerance


@pytest.mark.parametrize(
    "workload",
    [w for w in SMALL_PROGRAMS if "quantize" not in w.label],
    ids=lambda workload: workload.label,
)
def test_a_program_must_move_its_inputs_and_its_result(workload):
    args = workload.inputs("cpu")
    read = (x for at, x in enumerate(args) if at not in workload.written)
    assert workload.traffic == sum(x.nbytes for x in read) + workload.oracle(*args).nbytes


def test_a_seed_draws_each_way_to_sample_over_the_whole_range():
    assert sampling.draw(1) == sampling.draw(1) != sampling.draw(2)
    kinds, counts, lengths, ks = zip(*(c for s in range(30) for c in sampling.draw(s)), strict=True)
    assert set(kinds) == set(sampling.KINDS) and (min(ks), max(ks)) == (1, 64)
    assert min(counts) == 1 and 240 < max(counts) <= 256
    assert 32000 <= min(lengths) < 33000 and 255000 < max(lengths) <= 262144


@pytest.mark.parametrize("kind", sampling.KINDS)
def test_tokens_are_judged_by_their_logits_and_one_wrong_token_fails(kind, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    workload = sampling.workload(kind, 9, 601, 20)
    logits, *settings = workload.inputs("cpu")
    args = logits.round(), *settings
    ours, spoiled = (Simulated(suite.lower_for_one_call(workload, "sm90"))(*args) for _ in range(2))
    (spoiled[1] if kind == "top-k" else spoiled)[4:5].view(-1)[-1] = logits[4].argmin()
    results = {"ours": ours, "peer": workload.peers["Inductor"].load()(*args), "spoiled": spoiled}
    errors = check.errors(workload, args, workload.oracle, results)
    assert errors["ours"] == errors["peer"] == 0 and errors["spoiled"] > workload.tolerance


TINY = shapes.Model("tiny", 128, 4, 2, 32, 64, 300, experts=8)
LAYER_WORKLOADS = [
    *(weights.workload(kind, 5, 48, 256) for kind in weights.FORMATS),
    moe.workload(TINY, 2, 9),
    moe.in_mxfp4(TINY, 2, 7),
    *(training.workload("train", kind, TINY, 33) for kind in training.KINDS),
    *(attention.prefill("prefill", kind, TINY, 2, 37) for kind in attention.KINDS),
    *(attention.decode(TINY, 3, 37, 16, t) for t in (torch.bfloat16, torch.float8_e4m3fn)),
]


SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
SHRUNK = {"vocab_size": 99, "num_key_value_heads": 1, "head_dim": 16}


@pytest.mark.parametrize(
    "work",
    sampled(
        [(1, "decode"), (4, "train"), (0, "encode"), (2, "decode"), (3, "encode"), (1, "train")], 2
    ),
)
def test_a_model_is_checked_against_itself_in_float32(work, run_rows, tmp_path, monkeypatch):
    """Nothing is compiled here. test_compile.py has the backend's own tests."""
    (number, step), asked = work, []
    monkeypatch.setattr(torch, "compile", lambda model, **how: asked.append(how) or model)
    model = models.ARCHITECTURES[number]
    model = model._replace(settings={**SMALL, **(SHRUNK if model.decodes else {})})
    run_rows({"models": [models.workload("models", model, step, 2, 1 if step == "decode" else 9)]})
    (case,) = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["models"]["cases"]
    assert 0 < case["error"] < 2**-4 and all(case["peers"].values())
    assert [sorted(how.keys() - {"dynamic"}) for how in asked] == [["backend"], [], ["mode"]]


def test_each_step_of_decoding_finds_a_sliding_cache_as_it_was():
    gemma = models.ARCHITECTURES[2]._replace(settings={**SMALL, **SHRUNK}).built("cpu")
    lengths = []

    def forward(tokens, past_key_values):
        lengths.append(int(past_key_values.get_seq_length()))
        return gemma(tokens, past_key_values=past_key_values)

    step, tokens = (
        models.STEPS["decode"](gemma, forward, torch.device("cpu")),
        torch.ones(1, 1).long(),
    )
    assert step(tokens).equal(step(tokens)) and lengths == [511, 511]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("workload", LAYER_WORKLOADS, ids=lambda workload: workload.label)
def test_a_layer_and_its_peers_are_right_and_are_recorded(
    workload, run_rows, tmp_path, monkeypatch
):
    """QuACK, FlashAttention and cuDNN are the peers that cannot run here."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    if not workload.trains:
        lowered = suite.lower_for_one_call(workload, "sm90")
        is_attention = lowered._program.kernels[0].skeleton == "attention"
        assert is_attention == (workload.row in attention.ROWS)
        workload = replace(workload, ours=Simulated(lowered))
    run_rows({"moe": [workload]})
    (case,) = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["moe"]["cases"]
    absent = "cuDNN", "FlashAttention", "Humming", "Liger", "QuACK"
    assert all(time or name.startswith(absent) for name, time in case["peers"].items())


def test_the_decoders_layers_and_their_peer_are_right(run_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run_rows({"decoder": [decoder.workload("tiny", (128, 64, 4, 2, 32), 3, 128)]})
    (case,) = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["decoder"]["cases"]
    assert 0 < case["error"] < 2**-5 and case["peers"]["Inductor"]


def test_no_token_is_torn_between_its_last_expert_and_the_next():
    """With this router a token's logits are the token. A tie among the chosen does no harm."""
    x = torch.tensor([[3, 2, 2, 0], [2, 2, 1, 0], [0, 5, 1, 4], [1, 2e-5, 1e-5, 0]]).bfloat16()
    assert torch.equal(moe._without_ties(x, torch.eye(4), 2), x[[2, 1, 2, 2]])


@pytest.mark.parametrize("row", ["weights", "moe", *training.ROWS, *attention.ROWS])
def test_a_seed_draws_layers_of_its_own(row):
    first, again, other = (
        [w.label for w in suite.workloads.__wrapped__(row, n)] for n in (1, 1, 2)
    )
    assert first == again != other


def test_the_check_sees_a_wrong_second_result():
    workload = SMALL_KNOWN[-1]
    args = workload.inputs("cpu")
    dx, dw = workload.oracle(*args)
    assert check.errors(workload, args, workload.oracle, {"x": (dx, dw * 1.1)})["x"] > 0.09


@pytest.mark.parametrize("damage", [0.0, math.nan])
@pytest.mark.parametrize("row", [0, 50, 100])
def test_the_check_sees_one_wrong_row_in_any_slab(row, damage, monkeypatch):
    monkeypatch.setattr(check, "_SLAB_ELEMENTS", 4000)
    workload = small("any-m", m=101)
    x, w = args = workload.inputs("cpu")
    result = x @ w.T
    result[row] = damage
    assert not check.errors(workload, args, workload.oracle, {"x": result})["x"] < 0.2


@pytest.fixture
def run_rows(monkeypatch, tmp_path):
    """Runs the command in this process on the CPU, where ours takes 10 µs and any peer 12."""

    def race(contenders, calls, rounds):
        return {name: [10.0 if name == report.OURS else 12.0] * rounds for name in contenders}

    def lowered(job):
        return SimpleNamespace(compile=lambda: job.workload.ours)

    class InProcess(TimingProcess):
        def begin(self, *_):
            pass

        def call(self, seconds, function, *args):
            return function(*args)

    for owner, name, value in [
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "get_device_name", lambda: "Card"),
        (torch.cuda, "synchronize", lambda: None),
        (torch.cuda, "reset_peak_memory_stats", lambda: None),
        (torch.cuda, "memory_allocated", lambda: 100),
        (torch.cuda, "max_memory_allocated", lambda: 300),
        (measure, "with_passes_built", lambda job: job.workload.ours),
        (measure, "DEVICE", "cpu"),
        (measure, "sets_to_exceed_cache", lambda length: 2),
        (measure, "race", race),
        (measure, "lowered", lowered),
        (measure, "estimated_seconds", lambda job: 15e-6),
        (command_line, "gpu_target", lambda: "sm90"),
        (command_line, "share_cores", lambda: None),
        (command_line, "warm_ours", lambda *_: 0),
        (command_line, "warm_peers", lambda *_: None),
        (command_line, "warm_models", lambda *_: None),
        (command_line, "TimingProcess", InProcess),
    ]:
        monkeypatch.setattr(owner, name, value)

    def run(workloads, *flags):
        for module in (suite, command_line):
            monkeypatch.setattr(module, "workloads", lambda row, seed: workloads[row])
        common = ["--seed", "7", "--commit", "x", "--output", str(tmp_path)]
        command_line.main(["--rows", *workloads, *common, *flags])

    return run


def test_a_peer_that_fails_or_is_wrong_is_recorded_as_missing(run_rows, tmp_path, capsys):
    good = small("any-m")
    broken = {
        "raises": Peer(lambda: lambda x, w: x @ w),
        "wrong": Peer(lambda: lambda x, w: -x @ w.T),
    }
    run_rows(
        {"any-m": [replace(good, peers={**broken, **good.peers}), replace(good, peers=broken)]}
    )
    measured = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["any-m"]
    assert measured["seed"] == 7
    assert measured["cases"][0]["peers"] == {"raises": None, "wrong": None, "cuBLAS": 12.0}
    assert re.search(r"2, 2 with a peer missing .* \*\*1\.20\*\*", capsys.readouterr().out)


def test_a_wrong_result_of_ours_loses_its_row_and_no_other(run_rows, tmp_path, capsys):
    good = small("any-m")
    wrong = replace(good, ours=lambda x, w: x @ w.T * 1.02)
    with pytest.raises(SystemExit, match="not recorded: any-m"):
        run_rows({"any-m": [wrong, good], "long-k": [small("long-k")]})
    assert "OUR RESULT IS WRONG" in capsys.readouterr().err
    assert list(json.loads((tmp_path / "card.json").read_bytes())["drawn"]) == ["long-k"]


def test_a_peer_cannot_hide_a_wrong_write_of_ours(run_rows, capsys):
    idle = replace(small_program("scatter"), ours=lambda *args: args[-1])
    with pytest.raises(SystemExit, match="not recorded: any-rows"):
        run_rows({"any-rows": [replace(idle, peers={"eager": Peer(lambda: idle.oracle)})]})
    assert "OUR RESULT IS WRONG" in capsys.readouterr().err


def test_programs_are_recorded_with_a_copy_and_the_model(run_rows, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    short, long = small_program("gather"), small_program("gather-reduce")
    monkeypatch.setattr(measure, "COPIED_FROM", short.traffic)
    run_rows({"any-rows": [short, long]})
    cases = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["any-rows"]["cases"]
    assert [(case["copy_us"], case["model_us"]) for case in cases] == [(None, 15), (12, 15)]
    assert all(case["peers"] == {"Inductor": 12} for case in cases)
    page = capsys.readouterr().out
    assert f"| `any-rows` | 2 | Inductor | **1.20** | **1.20** at {short.label} | 0% |" in page
    assert f"| gather-reduce | 1 | Inductor | **1.20** | **1.20** at {long.label} | 0% |" in page
    assert f"over 64 MB | **1.20** | **1.20** at {long.label} | 0% |" in page
    assert f"time over ours | **1.50** | **1.50** at {short.label} | 100% |" in page


def test_the_model_is_scored_by_its_error_in_either_direction():
    times = {"near": 11.0, "over": 20.0, "under": 2.5, "no model": None}
    cases = [{"label": label, "us": 10.0, "model_us": us} for label, us in times.items()]
    mean, *others = scores.prediction(cases)
    assert mean == pytest.approx(0.55 ** (1 / 3)) and others == [0.25, "under", 2 / 3]


def test_memory_is_scored_against_inductor():
    peaks = {
        "lean": {"ours": 1, "Inductor": 8, "b": 2},
        "fat": {"ours": 4, "Inductor": 2},
        "alone": {"ours": 1},
    }
    cases = [{"label": label, "peak_bytes": each} for label, each in peaks.items()]
    assert scores.memory([*cases, {"label": "inference"}], "ours") == pytest.approx(
        (2, 0.5, "fat", 0.5)
    )


def test_a_row_without_cases_is_reported_as_missing():
    row = {"commit": "x", "date": "today", "packages": {}, "seed": 3, "cases": []}
    page = report.tables({"card": "Card", "rows": {}, "drawn": {"any-rows": row}})
    assert "| `any-rows` | 0 |  | missing |" in page and "model" not in page


def test_the_first_cases_of_a_row_are_not_recorded_as_the_row(run_rows, tmp_path):
    run_rows({"any-m": [small("any-m")] * 3}, "--cases", "2")
    (path,) = tmp_path.rglob("*.json")
    assert path.parent.name == "partial"
    assert len(json.loads(path.read_bytes())["drawn"]["any-m"]["cases"]) == 2


def test_a_run_that_was_stopped_goes_on_with_the_cases_that_are_missing(run_rows, tmp_path):
    def stop(x, w):
        raise KeyboardInterrupt

    first, second = small("any-m", m=3), small("any-m", m=5)
    with pytest.raises(KeyboardInterrupt):
        run_rows({"any-m": [first, replace(second, ours=stop)]})
    run_rows({"any-m": [replace(first, ours=stop), second]}, "--resume")
    cases = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["any-m"]["cases"]
    assert [case["shape"][0] for case in cases] == [3, 5]


@pytest.mark.parametrize(
    "flags",
    [[], *(["--resume", *other] for other in (["--seed=8"], ["--commit=y"], ["--skip=cuBLAS"]))],
)
def test_cases_are_kept_only_on_request_and_from_an_equal_run(flags, run_rows, tmp_path):
    run_rows({"any-m": [small("any-m", m=3)]})
    run_rows({"any-m": [small("any-m", m=5)]}, *flags)
    (case,) = json.loads((tmp_path / "card.json").read_bytes())["drawn"]["any-m"]["cases"]
    assert case["shape"][0] == 5


def test_a_listed_row_keeps_its_quartiles(run_rows, tmp_path):
    run_rows({"dense": [replace(small("any-m"), case=None)]}, "--skip", suite.TRITON)
    (workload,) = json.loads((tmp_path / "card.json").read_bytes())["rows"]["dense"]["workloads"]
    assert workload["peers"] == {"cuBLAS": {"us": 12.0, "ratio": 1.2, "quartiles": [1.2, 1.2]}}


def test_the_timing_process_is_replaced_after_a_hang_or_a_death():
    process = TimingProcess()
    first = process.call(60, os.getpid)
    assert process.call(60, os.getpid) == first
    with pytest.raises(TimeoutError):
        process.call(0.01, time.sleep, 600)
    with pytest.raises(BrokenExecutor):
        process.call(60, os._exit, 1)
    assert process.call(60, os.getpid) != first
    process.close()


def test_a_drawn_row_is_scored_against_the_best_peer_of_each_case():
    def case(m, epilogue, **peers):
        return {"shape": [m, 8, 16], "epilogue": epilogue, "us": 10.0, "peers": peers}

    cases = [case(1, None, a=20.0), case(64, "bias", a=30.0, b=5.0), case(8192, None, a=80.0)]
    row = {"commit": "x", "date": "today", "packages": {}, "seed": 3, "cases": cases}
    results = {"card": "Card", "rows": {}, "drawn": {"any-m": row}}
    assert json.loads(report.as_json(results)) == results
    page = report.tables(results)
    assert "from seed 3" in page
    assert "| `any-m` | 3 | a; b | **2.00** | **0.50** at 64x8x16 + bias | 33% |" in page
    assert "| `any-m`, bare | 2 | a | **4.00** | **2.00** at 1x8x16 | 0% |" in page
    assert (
        "worst: 0.50 at 64x8x16 + bias" in ElementTree.fromstring(chart.scatter(results)).itertext()
    )


def test_the_docs_show_the_stored_results():
    for path, text in {**report.current_charts(), report.PAGE: report.current_page()}.items():
        assert path.read_text("utf-8") == text


@pytest.mark.gpu
def test_a_listed_and_a_drawn_row_are_timed(tmp_path):
    flags = ["--rows", "batch-invariant", "masked-softmax", "--cases", "1", "--seed", "0"]
    flags += ["--skip", "Inductor", suite.TRITON, "--output", tmp_path, "--commit", "x"]
    subprocess.run([sys.executable, "-m", "benchmarks", *flags], cwd=ROOT, check=True)
    (results,) = (json.loads(path.read_bytes()) for path in tmp_path.rglob("*.json"))
    assert results["rows"]["masked-softmax"]["workloads"][0]["us"] > 0
    assert results["drawn"]["batch-invariant"]["cases"][0]["peers"]["cuBLAS"] > 0


def test_a_long_bar_and_its_figure_stay_inside_the_chart():
    picture = ElementTree.fromstring(chart._bar_chart("", [("", "", 40.0)], (1, 2)))
    (figure,) = (part for part in picture if part.text == "40.00")
    assert int(figure.get("x")) + 50 < int(picture.get("width"))
