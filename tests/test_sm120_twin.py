"""The SM120 skeletons give right results: emulated on the CPU, and as their twin on Hopper."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import Emulated
from support import bf16, swiglu, swiglu_exactly
from test_random_gemms import SEEDS, assert_same, problem, values

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.conformance.suite import Job, run_case

IN_CI = {
    "fp16-m-major-a-n-major-b",
    "gated-interleaved-with-everything",
    "groupwise-by-column-of-b",
    "gemm-to-fp4-16x16",
    "grouped-cooperative",
    "qkv-pairs",
    "split-k-gated",
    "block-scaled-mxfp8",
    "layer-norm-32768",
    "add-norm-to-two-layouts-1000",
    "attention-on-packed-sequences",
}
NAMES = [
    name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES
]


def on_twin(fn):
    return fw.fuse(fn, backend="cutlass_cpp")


@pytest.mark.parametrize("name", NAMES)
def test_emulated(name):
    CASES[name].check(Emulated(CASES[name].lower("sm120")), "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(8 * SEEDS))
def test_random_gemms_emulated(seed):
    fn, args, _ = problem(seed)
    op = Emulated(fw.fuse(fn).lower(*args, target="sm120"))
    assert_same(values(op, args, "cpu"), values(fw.fuse(fn), args, "cpu"))


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: fw.quantize(x, fw.NVFP4), torch.arange(14.0).view(2, 7).T),
        (lambda x: fw.quantize(x.expand(5, 8, 2).flatten(1), fw.MXFP4), torch.tensor([1.0, -3.0])),
    ],
    ids=["one-pair-a-row", "the-same-pair-everywhere"],
)
def test_pairs_that_belong_to_no_column(fn, x):
    op = Emulated(fw.fuse(fn).lower(x, target="sm120"))
    assert_same(values(op, [x], "cpu"), values(fw.fuse(fn), [x], "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_hopper(name):
    assert run_case(CASES[name], Job("sm90", "cutlass_cpp")) == "passed on the GPU"


@pytest.mark.gpu
def test_capture_and_a_side_stream():
    op, x, w = on_twin(swiglu), bf16(300, 256, device="cuda"), bf16(512, 256, device="cuda")
    op(x[:0], w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x, w)
    x.normal_()
    graph.replay()
    assert_close(y, swiglu_exactly(x, w))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.normal_()
        assert_close(op(x, w), swiglu_exactly(x, w))


@pytest.mark.gpu
def test_a_warm_gemm_as_a_threads_first_cuda_call():
    op = on_twin(lambda x, w, out: out.copy_(x @ w.T))
    x, w, out = (bf16(*shape, device="cuda") for shape in ((40, 256), (512, 256), (40, 512)))
    op(x, w, out).zero_()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(op, x, w, out).result()
    assert_close(out, x.double() @ w.double().T)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x, w = bf16(2**22 + 1, 512, device="cuda"), bf16(512, 512, device="cuda")
    last = x[-300:].double()
    assert_close(on_twin(lambda x, w: (x @ w.T).to(x.dtype))(x, w)[-300:], last @ w.double().T)
    normed = on_twin(lambda x: fw.rms_norm(x).to(x.dtype))(x)[-300:]
    assert_close(normed, torch.nn.functional.rms_norm(last, [512], eps=1e-6))
