"""On a GPU that we have never run on, a kernel must match the reference before it is used."""

import json

import pytest
import torch
from emulator import Emulated, emulated
from support import bf16, built_with_each, swiglu, swiglu_exactly

import fusewright as fw
from fusewright.backends.cutlass_cpp.row import RowTemplate
from fusewright.backends.reference import ReferenceKernel
from fusewright.backends.reference.tile import Tile
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.driver.self_tests import _symbols, make_self_test
from fusewright.ir import sizes
from fusewright.passes.schedule import candidates
from fusewright.runtime import first_use, self_test

CPU = torch.device("cpu")
STORED = [
    [16168, -16525, -16505, -16402],
    [140, 253, 142, 109],
    [192, 64, 184, 64],
    [126, 127, 126, 126],
]


def scaled(x):
    return fw.rms_norm(x) * 3


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEWRIGHT_CHECK", raising=False)
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path)


@pytest.fixture
def wrong_kernels(monkeypatch):
    emit = RowTemplate.emit
    monkeypatch.setattr(RowTemplate, "emit", lambda *a: emit(*a).replace("3.0f", "3.5f"))


def compiled(target="sm120"):
    return fw.fuse(scaled, backend="cutlass_cpp").lower(bf16(8, 200), target=target).compile()


def first_call(op, source=None):
    """What a call does before it launches, with the emulator for a GPU. Counts the launches."""
    launches = []

    def function(*arguments):
        launches.append(arguments)
        emulated(source or path.with_suffix(".cu").read_text())(*arguments)

    ((name, path),) = op._libraries.items()
    op._self_tests.require({name: function}, CPU)
    return len(launches)


def test_a_right_kernel_is_checked_once(tmp_path):
    assert [first_call(compiled()) for _ in range(2)] == [1, 0]
    (record,) = tmp_path.glob("checks/*.json")
    record.write_text("{")
    assert first_call(compiled()) == 1


def test_a_wrong_kernel_raises_and_is_remembered(wrong_kernels, monkeypatch):
    op = compiled()
    message = r"disagrees with the reference.*scaled's row.*of out\.0 are wrong.*FUSEWRIGHT_CHECK=0"
    with pytest.raises(fw.FusewrightError, match=message):
        first_call(op)
    monkeypatch.setattr(first_use, "_verdict", None)
    for again in (op, compiled()):
        with pytest.raises(fw.FusewrightError, match=message):
            first_call(again)


def test_the_switch(wrong_kernels, monkeypatch):
    assert first_call(compiled("sm90")) == 0
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "0")
    assert first_call(compiled()) == 0
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    with pytest.raises(fw.FusewrightError, match="disagrees"):
        first_call(compiled("sm90"))
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "off")
    with pytest.raises(fw.FusewrightError, match="FUSEWRIGHT_CHECK is 'off'"):
        first_call(compiled())


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch, tmp_path):
    (tmp_path / "checks").touch()
    assert [first_call(compiled()) for _ in range(2)] == [1, 1]


def test_a_bundle_carries_its_checks(tmp_path):
    op = compiled()
    (source,) = (path.with_suffix(".cu").read_text() for path in op._libraries.values())
    op.save(tmp_path / "first.fw")
    fw.load(tmp_path / "first.fw").save(tmp_path / "op.fw")
    assert first_call(fw.load(tmp_path / "op.fw"), source) == 1
    next(tmp_path.glob("checks/*.json")).unlink()
    with pytest.raises(fw.FusewrightError, match="disagrees"):
        first_call(fw.load(tmp_path / "op.fw"), source.replace("3.0f", "3.5f"))

    manifest = json.loads((tmp_path / "op.fw" / "manifest.json").read_text())
    (tmp_path / "op.fw" / manifest["checks"]).write_text("{}")
    with pytest.raises(fw.FusewrightError, match="is damaged"):
        fw.load(tmp_path / "op.fw")


def test_the_inputs_of_stored_checks_do_not_change():
    def start(dtype, fill):
        return self_test.Region(dtype, 4, fill).make(1, CPU)[:4].tolist()

    kinds = [("bf16", "any"), ("u8", "any"), ("e4m3", "whole"), ("e8m0", "scales")]
    assert (self_test.VERSION, [start(*kind) for kind in kinds]) == (1, STORED)


def verdicts(lowered, function, kernels=None):
    """A split variant is never built itself, so its steps are tested in its place."""
    for kernel in kernels or lowered._program.kernels:
        for variant in kernel.variants:
            if variant.split:
                yield from verdicts(lowered, function, kernel.steps(variant))
                continue
            problem = make_self_test(lowered._program, kernel, variant, lowered._symbols)
            if problem.regions:
                yield first_use._verdict(function(kernel, variant), problem, CPU)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("groupwise-128x256", "(first_k / 128)", "0"),
        ("groupwise-128x256", "return 400;", "return 384;"),
        ("block-scaled-mxfp4", "swizzled(n,", "swizzled(n ^ 32,"),
        ("grouped-fp8-swiglu", "batch, 1)", "0, 1)"),
    ],
)
def test_faults_in_a_gemm_are_found(name, right, wrong):
    lowered = CASES[name].lower("sm120")

    def faulty(kernel, variant):
        source = lowered._source(kernel, variant)
        assert right in source
        return emulated(source.replace(right, wrong))

    assert all("are wrong" in verdict for verdict in verdicts(lowered, faulty))


def test_rows_that_a_self_test_scatters_to_one_place_raise_no_alarm():
    def append(cache, starts, x):
        fw.scatter_rows(cache, (starts[:, None] + fw.arange(4)).flatten(), x.flatten(0, 1))

    starts = torch.tensor([0, 8], dtype=torch.int32)
    lowered = fw.fuse(append).lower(bf16(16, 64), starts, bf16(2, 4, 64), target="sm120")
    assert set(verdicts(lowered, lambda *pair: emulated(lowered._source(*pair)))) == {"passed"}


def test_the_last_bits_of_an_argmaxs_partials_raise_no_alarm():
    """The C++ kernel's tanh rounds differently from the reference's."""
    fused = fw.fuse(lambda x, w: fw.softcap(x @ w.T, 30.0).argmax(-1))
    lowered = fused.lower(bf16(8, 64), bf16(300, 64), target="sm120")
    emulate, idle = lambda *pair: emulated(lowered._source(*pair)), lambda *_: lambda *_: None
    assert [next(verdicts(lowered, way)) == "passed" for way in (emulate, idle)] == [True, False]


def test_a_row_over_several_dynamic_axes_has_a_small_self_test():
    fused = fw.fuse(lambda x: x.sum((1, 2, 3)), dynamic={"x": [1, 2, 3]})
    lowered = fused.lower(bf16(300, 6, 7, 8), target="sm120")
    (kernel,) = lowered._program.kernels
    symbols = _symbols(lowered._program, kernel, lowered._symbols)
    assert 1000 < sizes.evaluate(kernel.extents.n, symbols) < 3_000_000


def test_a_sum_over_batch_and_tokens_in_ranges_has_a_small_self_test():
    """Each range is a row, so the rows are many, and no symbol can make them fewer."""
    lowered = CASES["several-leading-axes"].lower("sm120")
    kernel = lowered._program.kernels[0]
    first, _ = kernel.steps(next(variant for variant in kernel.variants if variant.split))
    symbols = _symbols(lowered._program, first, lowered._symbols)
    rows, cols = (sizes.evaluate(size, symbols) for size in first.extents[:2])
    assert cols > 1000
    assert rows * cols < 20_000_000


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_self_tests_pass_right_kernels_and_fail_idle_ones(name):
    lowered = CASES[name].lower("sm120")
    functions = Emulated(lowered).functions
    assert set(verdicts(lowered, lambda *pair: functions[lowered._source(*pair)])) == {"passed"}
    assert "passed" not in verdicts(lowered, lambda *_: lambda *arguments: None)


@pytest.mark.parametrize("name", ["gather", "unaligned-pairs", "add-norm-to-two-layouts-4096"])
def test_self_tests_keep_the_promises_of_packed_edges(name):
    assert set(verdicts(CASES[name].lower("sm90"), ReferenceKernel)) == {"passed"}


@pytest.mark.gpu
def test_a_wrong_kernel_never_touches_the_callers_tensors(wrong_kernels, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    op, x = fw.fuse(lambda x: x.copy_(x * 3), backend="cutlass_cpp"), torch.ones(8, 64).cuda()
    with pytest.raises(fw.FusewrightError, match="disagrees with the reference on NVIDIA"):
        op(x)
    assert x.unique().tolist() == [1]
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "0")
    assert op(x).unique().tolist() == [3.5]


@pytest.mark.gpu
def test_no_check_runs_during_capture(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    x, w = bf16(300, 256, device="cuda"), bf16(512, 256, device="cuda")
    op = fw.fuse(swiglu, backend="cutlass_cpp").lower(x, w).compile()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.mul_(1)
        with pytest.raises(fw.FusewrightError, match=r"not been checked.*Warm up"):
            op(x, w)
    op(x[:1], w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x, w)
    graph.replay()
    assert_close(y, swiglu_exactly(x, w))


def test_a_self_test_leaves_out_partials_that_follow_from_masked_loads(monkeypatch):
    """A GPU gives zeros for those loads, where the reference gives junk."""
    lowered = CASES["backward-bias-of-a-head"].lower("sm100")
    kernel = lowered._program.kernels[-1]
    partials, _ = kernel.steps(next(variant for variant in kernel.variants if variant.split))
    test = make_self_test(lowered._program, partials, partials.variants[0], lowered._symbols)
    memory = test.memory(torch.device("cpu"))
    assert test.mismatch(memory)
    monkeypatch.setattr(Tile, "junk", 0)
    ReferenceKernel(partials, partials.variants[0])(*test.bound(memory))
    assert test.mismatch(memory) is None


def with_several_rows_for_a_thread(x):
    """A function with column reductions, and its first kernel's variants with a `row_chunk`."""
    lowered = fw.fuse(lambda x: (2 * x, x.flatten(0, -2).sum(0), x.amax())).lower(x, target="sm90")
    every = candidates(lowered._program.kernels[0], lowered._context, lambda variant: 0)
    return lowered, [v for v in every if not v.split and v.schedule.row_chunk > 1]


def test_the_partials_follow_a_thread_that_takes_several_rows():
    """157 rows are three runs of 53, so four of the ten CTAs have rows."""
    lowered, variants = with_several_rows_for_a_thread(torch.zeros(99, 67))
    (variant,) = (v for v in variants if (v.schedule.rows_per_cta, v.schedule.row_chunk) == (16, 3))
    test = make_self_test(lowered._program, lowered._program.kernels[0], variant, lowered._symbols)
    x = test.memory(CPU)[0].view(torch.float32)[: 157 * 67].view(157, 67)
    want = torch.zeros(10, 67).double().index_add(0, torch.arange(157) % 53 // 16, x.double())
    got = torch.tensor(test.samples[1].values, dtype=torch.int32).view(torch.float32)
    assert_close(got.view(10, 67), want)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(99, 67), (5, 70, 67)])
def test_threads_that_take_several_rows_raise_no_alarm(shape, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    x = torch.randint(-8, 9, shape, device="cuda").float()
    lowered, variants = with_several_rows_for_a_thread(x)
    ops = built_with_each(lowered, lowered._program.kernels[0], variants)
    assert {torch.equal(op(x)[1], x.flatten(0, -2).sum(0)) for op in ops} == {True}


def all_but_the_last_column(x, target):
    return fw.fuse(lambda x: x[:, :-1].sum(1), dynamic={"x": [1]}).lower(x, target=target)


def test_a_variant_is_tested_at_a_width_that_it_takes():
    lowered = all_but_the_last_column(torch.zeros(8, 1000), "sm100")
    (kernel,) = lowered._program.kernels
    (variant,) = (v for v in kernel.variants if v.n_multiple > 1)
    *_, width = make_self_test(lowered._program, kernel, variant, lowered._symbols).arguments
    assert (width - 1) % variant.n_multiple == 0


@pytest.mark.gpu
def test_a_width_with_an_offset_raises_no_alarm(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    x = torch.randint(-8, 9, (8, 1000), device="cuda").float()
    assert torch.equal(all_but_the_last_column(x, "sm90").compile()(x), x[:, :-1].sum(1))
