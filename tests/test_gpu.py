"""Calls on real CUDA tensors. Without a GPU, `test_kernels_build` still compiles what they need."""

import gc
import itertools
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import WITHOUT_COMPILER, bf16, output_of, python, swiglu, swiglu_exactly

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.runtime import cache
from fusewright.runtime.dispatch import _REMEMBERED_CALLS

gpu = pytest.mark.gpu


def weights(device="cuda"):
    return bf16(512, 256, device=device)


def linear(x, w):
    return (x @ w.T).to(x.dtype)


def row_sums(x, w):
    return (x @ w.T).sum(-1)


def norm(x):
    return fw.rms_norm(x).to(x.dtype)


def experts(x, w, offsets):
    return fw.grouped_matmul(x, w.mT, offsets)


def running_total(counts):
    return (counts * (fw.arange(4) < fw.arange(5)[:, None])).sum(-1).to(torch.int32)


def routed(x, w, votes):
    """The offsets come from a kernel that is slow, and that lets the GEMM launch early."""
    return experts(x, w, running_total((votes > 0).sum(-1)))


def grouped_exactly(x, w, counts):
    parts = [rows.double() @ own.double().T for rows, own in zip(x.split(counts), w, strict=False)]
    return torch.cat([*parts, x.new_zeros(counts[-1], w.shape[1])])


@pytest.mark.exhaustive
def test_kernels_build():
    x, w = bf16(300, 256), bf16(4, 128, 256)
    assert fw.fuse(routed).lower(x, w, torch.empty(4, 2**20)).compile()._libraries
    assert fw.fuse(experts).lower(x, w, torch.empty(5).int()).compile()._libraries
    assert fw.fuse(linear).lower(bf16(8, 2050), bf16(2050, 2050)).compile()._libraries
    assert fw.fuse(norm).lower(bf16(8, 512)).compile()._libraries
    x, w = bf16(8, 256), weights("cpu")
    for op in (fw.fuse(swiglu), fw.fuse(linear), fw.fuse(row_sums, batch_invariant=True)):
        assert op.lower(x, w).compile()._libraries


@gpu
def test_a_new_row_count_or_layout_compiles_nothing(monkeypatch):
    op, w = fw.fuse(swiglu), weights()
    op(bf16(1, 256, device="cuda"), w)
    monkeypatch.setattr(cache, "fetch", None)
    misaligned = bf16(4 * 256 + 1, device="cuda")[1:].view(4, 256)
    for x in [*(bf16(m, 256, device="cuda") for m in (5, 0, 512, 513, 9000)), misaligned]:
        assert_close(op(x, w), swiglu_exactly(x, w))


@gpu
def test_capture_needs_a_warm_up_and_then_replays():
    op, x, w = fw.fuse(swiglu), bf16(300, 256, device="cuda"), weights()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.mul_(1)
        with pytest.raises(fw.FusewrightError, match="Warm up"):
            op(x, w)
    op(x[:7], w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x, w)
    x.normal_()
    graph.replay()
    assert_close(y, swiglu_exactly(x, w))


@gpu
def test_threads_on_side_streams_wait_for_their_own_inputs():
    op, w = fw.fuse(swiglu), weights()
    torch.cuda.synchronize()

    def work(rows):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x = bf16(rows, 256, device="cuda")
            assert_close(op(x, w), swiglu_exactly(x, w))
            return rows

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, (3, 100, 700, 2000))) == [3, 100, 700, 2000]


@gpu
def test_each_kernel_waits_for_the_one_before():
    op, w = fw.fuse(swiglu), weights() / 16
    chain = [bf16(20_000, 256, device="cuda")]
    for _ in range(3):
        chain.append(op(chain[-1], w))
    for x, y in itertools.pairwise(chain):
        assert_close(y, swiglu_exactly(x, w))


@gpu
def test_a_grouped_gemm_waits_for_its_offsets():
    op, x, w = fw.fuse(routed), bf16(300, 256, device="cuda"), bf16(4, 128, 256, device="cuda")
    for counts in ([10, 0, 200, 90, 0], [150, 1, 0, 3, 146], [0, 0, 0, 300, 0]):
        votes = (torch.arange(2**20).flip(0) < torch.tensor(counts[:4])[:, None]).float().cuda()
        assert_close(op(x, w, votes), grouped_exactly(x, w, counts))


@gpu
def test_a_captured_grouped_gemm_follows_its_offsets():
    op, x, w = fw.fuse(experts), bf16(300, 256, device="cuda"), bf16(4, 128, 256, device="cuda")
    offsets, graph = torch.zeros(5, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    op(x, w, offsets)
    with torch.cuda.graph(graph):
        y = op(x, w, offsets)
    offsets.copy_(torch.tensor([0, 7, 7, 250, 290]))
    graph.replay()
    assert_close(y, grouped_exactly(x, w, [7, 0, 243, 40, 10]))


@gpu
def test_an_unaligned_decode_needs_no_copy_of_the_weights():
    op, x, w = fw.fuse(linear), bf16(8, 2050, device="cuda"), bf16(2050, 2050, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, y = torch.cuda.memory_allocated(), op(x, w)
    assert torch.cuda.max_memory_allocated() - before < w.nbytes / 10
    assert_close(y, x.double() @ w.double().T)


@gpu
def test_offsets_past_two_to_the_31():
    x, w = bf16(2**22 + 1, 256, device="cuda"), weights()
    y = fw.fuse(linear)(x, w)
    assert y.numel() > 2**31
    assert_close(y[-300:], x[-300:].double() @ w.double().T)


@gpu
def test_rows_past_two_to_the_31():
    x = bf16(4_194_305, 512, device="cuda")
    last = x[-300:].double()
    assert_close(fw.fuse(norm)(x)[-300:], torch.nn.functional.rms_norm(last, [512], eps=1e-6))


@gpu
def test_many_calls_leak_nothing_and_give_equal_bits():
    # Each round fills the table of remembered calls twice, and so leaves it equally full.
    most = 2 * _REMEMBERED_CALLS
    counts = [*range(most, 0, -1), *(1 + 37 * i % 499 for i in range(25_000 - most))]
    op, other = (fw.fuse(row_sums, batch_invariant=True) for _ in range(2))
    x, w = bf16(most, 256, device="cuda"), weights()
    expected, differing = other(x, w), torch.zeros((), device="cuda")

    def memory_after(rounds):
        for number in range(rounds * len(counts)):
            rows = counts[number % len(counts)]
            y = op(x[:rows], w)
            if number % 97 == 0:
                differing.add_((y != expected[:rows]).sum())
        del y
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return torch.cuda.memory_allocated(), pages * resource.getpagesize()

    device, host = memory_after(1)
    after = memory_after(4)
    assert differing == 0
    assert after[0] == device
    assert after[1] - host < 32 * 100_000, "a leak would take more than that for each call"


@gpu
def test_batch_invariance():
    op, x, w = fw.fuse(row_sums, batch_invariant=True), bf16(3000, 256, device="cuda"), weights()
    whole = op(x, w)
    assert all(
        torch.equal(op(x[at : at + n], w), whole[at : at + n]) for at, n in ((77, 1), (5, 600))
    )


@gpu
def test_tensors_on_two_devices():
    with pytest.raises(fw.FusewrightError, match=r"`x` is on cuda:0 and `w` is on cpu"):
        fw.fuse(swiglu)(bf16(4, 256, device="cuda"), weights("cpu"))


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    x, w = bf16(40, 256, device="cuda:1"), weights("cuda:1")
    assert_close(fw.fuse(swiglu)(x, w), swiglu_exactly(x, w))
    assert torch.cuda.current_device() == 0


@gpu
def test_a_bundle_runs_without_a_compiler_or_a_cache(tmp_path, monkeypatch):
    fw.fuse(linear).lower(bf16(8, 256), weights("cpu")).compile().save(tmp_path / "op.fw")
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "empty"))
    script = """
import sys, torch, fusewright as fw
ones = torch.ones(512, 256, dtype=torch.bfloat16, device="cuda")
print(fw.load(sys.argv[1])(ones[:33], w=ones).unique().tolist())
"""
    assert output_of(python(WITHOUT_COMPILER + script, tmp_path / "op.fw")) == "[256.0]"


def scaled(x, w):
    return fw.quantize(x, fw.FP8_1x128) @ w.T


@gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "sums"])
def test_a_row_has_the_same_bits_under_every_batch_invariant_variant(kind):
    x, w = bf16(4100, 2048, device="cuda"), bf16(3072, 2048, device="cuda")
    fn = {"bf16": lambda x, w: x @ w.T, "fp8": scaled, "sums": row_sums}[kind]
    op, w = (
        fw.fuse(fn, batch_invariant=True),
        fw.quantize(w, fw.FP8_128x128) if kind == "fp8" else w,
    )
    assert max(len(k.variants) for k in op.lower(x, w)._program.kernels) > 2
    whole = op(x, w)
    for rows in (1, 9, 33, 70, 129, 200, 300, 513, 700, 1025, 1500, 2049, 3000):
        assert torch.equal(op(x[-rows:], w), whole[-rows:]), rows


@gpu
def test_equal_calls_give_equal_bits_in_graphs_and_on_concurrent_streams():
    op, w = fw.fuse(lambda x, w: x @ w.T), bf16(1536, 4096, device="cuda")
    xs = [bf16(rows, 4096, device="cuda") for rows in (3, 50, 137, 420, 1025, 2900)]
    alone = [op(x, w) for x in xs]
    for x, y in zip(xs, alone, strict=True):
        assert_close(y, x.double() @ w.double().T)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = [op(x, w) for x in xs]
    torch.cuda.synchronize()
    streams, beside = [torch.cuda.Stream() for _ in range(4)], []
    for stream in streams * 5:
        graph.replay()
        with torch.cuda.stream(stream):
            beside.append([op(x, w) for x in xs])
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, results, alone)) for results in (replayed, *beside))


@gpu
def test_a_warm_gemm_is_a_new_threads_first_cuda_call():
    op, x, w = fw.fuse(swiglu), bf16(5, 256, device="cuda"), weights()
    op(x, w)
    with ThreadPoolExecutor(1) as thread:
        assert_close(thread.submit(op, x, w).result(), swiglu_exactly(x, w))
