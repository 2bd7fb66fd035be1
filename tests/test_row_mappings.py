"""Every candidate of the Triton and C++ row skeletons is right, whichever the cost model picks."""

import itertools
from dataclasses import replace

import pytest
import torch
from emulator import Emulated
from support import bf16
from test_triton import promises_are_kept  # noqa: F401

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.conformance.suite import gpu_target

BACKENDS = ["triton", "cutlass_cpp"]


def beside_its_total(x, w):
    return (x * w + 1).sum(0) / w.abs().sum(0)


def normed_transpose(x):
    return (x.T / x.T.square().sum(-1, keepdim=True)).contiguous()


# The offsets make terms past an end count, unless they are masked.
TRANSPOSED = {
    "column-sum-and-max": (lambda x, g: (x * g + 1).sum(0) + (x - 9).amax(0), [(150, 72), (72,)]),
    "odd-columns": (beside_its_total, [(131, 133), (131, 1)]),
    "middle-axis": (lambda x: (x + 1).sum(1), [(5, 70, 136)]),
    "narrow-middle-axis": (lambda x: (x + 1).sum(1), [(45, 7, 3)]),
    "transpose": (lambda x: (x.T * 2).contiguous(), [(136, 200)]),
    "odd-transpose": (lambda x, w: (x * w).T.contiguous(), [(131, 67), (131, 1)]),
    "batched-transpose": (lambda x, y: (y + x.mT).contiguous(), [(3, 40, 24), (3, 24, 40)]),
    "reversed-axes": (lambda x: (x.permute(2, 1, 0) + 1).contiguous(), [(9, 5, 20)]),
    "normed-transpose": (normed_transpose, [(72, 40)]),
}
IN_CI = "column-sum-and-max", "odd-transpose", "batched-transpose"


def each_candidate(fn, args, backend):
    """The function built with each candidate in turn, and its first schedule that has rows."""
    for number in itertools.count():
        lowered = fw.fuse(fn, backend=backend).lower(*args, target=gpu_target() or "sm120")
        kernels = list(lowered._program.kernels)
        offered = [lowered._context.template(kernel).candidates() for kernel in kernels]
        if number == max(map(len, offered)):
            return
        for at, variants in enumerate(offered):
            general = next(variant for variant in variants if variant.general)
            chosen = dict.fromkeys([variants[number % len(variants)], general])
            kernels[at] = replace(kernels[at], variants=tuple(chosen))
        lowered._program = replace(lowered._program, kernels=tuple(kernels))
        emulates = backend == "cutlass_cpp" and gpu_target() is None
        schedule = next(kernel for kernel in kernels if kernel.rows).variants[0].schedule
        yield Emulated(lowered) if emulates else lowered.compile(), schedule


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name",
    [n if n in IN_CI else pytest.param(n, marks=pytest.mark.exhaustive) for n in TRANSPOSED],
)
def test_transposed_tiles(name, backend):
    fn, shapes = TRANSPOSED[name]
    args = [bf16(*shape, device="cuda" if gpu_target() else "cpu") for shape in shapes]
    expected = fn(*(x.double() for x in args))
    for op, schedule in each_candidate(fn, args, backend):
        assert schedule.transposed
        with poisoned():
            assert_close(op(*args), expected, str(schedule))


@pytest.mark.parametrize(("backend", "loop"), [("triton", " in range("), ("cutlass_cpp", "sweep(")])
def test_reductions_that_do_not_wait_for_each_other_share_a_pass(backend, loop):
    def fn(x):
        return x.sum(-1) + x.amin(-1) + fw.exp(x - x.amax(-1, keepdim=True)).sum(-1)

    x = torch.empty(8192, 40001, device="meta")
    (kernel,) = fw.fuse(fn, backend=backend, batch_invariant=True).lower(x, target="sm120").kernels
    assert kernel.source.count(loop) == 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "reads"), [(4096, 1), (40000, 2)])
def test_column_sums_share_a_read_with_rows_that_fit_in_registers(backend, width, reads):
    fused = fw.fuse(lambda x: (x.sum(-1), x.square().sum(0)), backend=backend)
    kernels = fused.lower(bf16(8, width), target="sm120")._program.kernels
    assert sum(load.buffer.name == "x" for kernel in kernels for load in kernel.loads) == reads
