"""A fused function as a node of autograd's graph, and the plans of its two passes."""

import gc
import math
import re
import subprocess
import sys
import weakref

import pytest
import torch
from support import ROOT, bf16, schedule_at
from test_gradients import LOSSES_OF_SEQUENCES, ROUNDED, mlp, mlp_arguments
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ir.kernels import GemmKernel
from fusewright.runtime.call import Call

COMPILERS = pytest.mark.parametrize("compiler", [None, "eager", "aot_eager"])


def parameters(*tensors):
    return [t.detach().requires_grad_() for t in tensors]


def gradients_of(fn, *args):
    args = parameters(*args)
    return torch.autograd.grad(fn(*args).float().square().sum(), args)


def same(got, expected):
    return all(a.equal(b) for a, b in zip(got, expected, strict=True))


def maybe_compiled(fn, compiler):
    torch.compiler.reset()
    return torch.compile(fn, backend=compiler, fullgraph=True, dynamic=True) if compiler else fn


def passes(fn, *args, target="sm90"):
    """The Programs of both passes, and the buffers that the first adds for the second."""
    fused = fw.fuse(fn)
    call = Call("fn", fused._signature, args, {})
    trace, symbols = fused._trace(call, call.needing_gradients())
    training = trace.training
    functions = training.forward, training.backward(tuple(training.parts.cotangents), True)[0]
    forward, backward = (f.traced.lower(symbols, target)._program for f in functions)
    return forward, backward, forward.results[len(trace.graph.results) + 1 :]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def gemms(program):
    return [kernel for kernel in program.kernels if isinstance(kernel, GemmKernel)]


def workspace_widths(program):
    return {buffer.shape[-1] for buffer in program.temporaries}


def test_gradients_replace_what_was_saved_for_them():
    _, backward, _ = passes(mlp, meta(4097, 1024), meta(1024), meta(6144, 1024), meta(1024, 3072))
    assert 3072 in workspace_widths(backward) and 6144 not in workspace_widths(backward)
    labels = meta(300, dtype=torch.int64)
    head = lambda x, w, labels: torch.nn.functional.cross_entropy(x @ w.T, labels)  # noqa: E731
    for vocabulary in 32000, 50257:
        assert not passes(head, meta(300, 64), meta(vocabulary, 64), labels)[1].temporaries


@pytest.mark.parametrize("vocabulary", [32000, 30522, 50257])
def test_the_gradient_of_logits_is_elementwise_and_moves_vectors(vocabulary):
    head = lambda x, w, labels: torch.nn.functional.cross_entropy(x @ w.T, labels)  # noqa: E731
    arguments = meta(300, 64), meta(vocabulary, 64), meta(300, dtype=torch.int64)
    _, backward, saved = passes(head, *arguments)
    (exponentials,) = (buffer for buffer in saved if vocabulary in buffer.shape)
    assert exponentials.strides[0] % 8 == 0
    kernel = backward.kernels[0]
    assert not kernel.row_reductions and kernel.untuned(math.inf).schedule.chunk == 8


@pytest.mark.parametrize("width", [576, 1001, 3072, 5376, 16384])
def test_a_norms_backward_pass_has_a_row_of_partials_for_each_sm(width):
    def norm(x, gain):
        return functional.rms_norm(x, gain.shape, gain).to(x.dtype)

    kernel, _ = passes(norm, meta(5000, width), meta(width))[1].kernels
    assert {variant.schedule.most_ctas for variant in kernel.variants} == {132}


def test_the_derivative_of_a_gate_keeps_enough_of_its_loads_in_flight():
    _, backward, _ = passes(mlp, meta(9000, 1024), meta(1024), meta(6144, 1024), meta(1024, 3072))
    schedule = gemms(backward)[0].untuned(math.inf).schedule
    assert (schedule.buffers + schedule.extra_load_buffers) * schedule.subtile >= 64


@pytest.mark.parametrize(("tokens", "hidden", "ffn"), [(6000, 3584, 18944), (9001, 5120, 17920)])
def test_a_large_backward_pass_has_wide_tiles(tokens, hidden, ffn):
    """On an H100, tiles of 128x128 take a fifth longer in these two GEMMs."""
    weights = meta(2 * ffn, hidden), meta(hidden, ffn)
    _, backward, _ = passes(mlp, meta(tokens, hidden), meta(hidden), *weights)
    gate, inputs = (schedule_at(kernel, tokens) for kernel in gemms(backward)[:2])
    assert math.prod(gate.tile) > 128 * 128 < math.prod(inputs.tile)


def test_training_spends_its_variants_on_many_tokens():
    def for_few_tokens(kernel):
        return len({schedule_at(kernel, tokens) for tokens in range(8, 512, 8)})

    args = meta(4096, 1152), meta(1152), meta(13824, 1152), meta(1152, 6912)
    inference = fw.fuse(mlp).lower(*(x.detach() for x in args))._program
    forward, *_ = passes(mlp, *args)
    assert for_few_tokens(gemms(forward)[-1]) < for_few_tokens(gemms(inference)[-1])


@pytest.mark.parametrize("width", [128, 131])
def test_a_product_that_is_returned_is_not_saved_again(width):
    def fn(x, w):
        y = x @ w.T
        return y.to(x.dtype), fw.gelu(y).to(x.dtype)

    assert not passes(fn, meta(300, 64), meta(width, 64))[2]


HOOKS = {
    "none": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "without the last padding": lambda x: x.new_empty_strided(x.shape, x.stride()).copy_(x),
}


@pytest.mark.parametrize(
    ("hook", "ffn"),
    [("none", 128), ("transposed", 128), ("none", 131), ("without the last padding", 131)],
)
def test_only_the_last_backward_pass_overwrites_saved_values(hook, ffn):
    """A hook may give a saved value back in a layout that the overwriting kernels do not take."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes, hooked = [(70, 64), (64,), (2 * ffn, 64), (64, ffn)], hook != "none"
    args = parameters(*(bf16(*shape, device=device) / 4 for shape in shapes))
    saved = []

    def unpack(x):
        saved.append((x := HOOKS[hook](x) if x.ndim == 2 else x, x.clone()))
        return x

    def unchanged():
        return all(x.equal(copy) for x, copy in saved)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        y = fw.fuse(mlp, backend=None if device == "cuda" else "triton")(*args)
    first = torch.autograd.grad(y, args, y.detach(), retain_graph=True)
    assert unchanged()
    assert same(torch.autograd.grad(y, args, y.detach()), first) and unchanged() == hooked


@pytest.mark.parametrize("retained", [False, True])
def test_saved_values_are_freed_before_the_last_gradient_exists(as_programs, monkeypatch, retained):
    args = parameters(*(bf16(*n) / 4 for n in [(70, 64), (64,), (256, 64), (64, 128)]))
    expected, allocate = gradients_of(fused := fw.fuse(mlp), *args), torch.empty_strided
    made, alive_at = {}, {}

    def watched(shape, *more, **options):
        alive_at[shape] = {each for each, storage in made.items() if not storage.expired()}
        made[shape] = StorageWeakRef((x := allocate(shape, *more, **options)).untyped_storage())
        return x

    monkeypatch.setattr(torch, "empty_strided", watched)
    loss = fused(*args).float().square().sum()
    assert same(torch.autograd.grad(loss, args, retain_graph=retained), expected)
    gate_and_up = 70, 256
    assert gate_and_up in alive_at[256, 64] and (gate_and_up in alive_at[64, 128]) == retained


def interleaved(x, gain, first, second):
    h = fw.rms_norm(x, gain).to(x.dtype) @ first.T
    return ((fw.gelu(h[..., 0::2]) * h[..., 1::2]).to(x.dtype) @ second.T).to(x.dtype)


@pytest.mark.parametrize("fn", [mlp, interleaved])
@pytest.mark.parametrize("rows", [(4097,), (3, 1000)])
def test_a_gated_mlp_saves_no_activation_and_rewrites_it_in_an_epilogue(fn, rows):
    args = meta(*rows, 1024), meta(1024), meta(6144, 1024), meta(1024, 3072)
    forward, backward, saved = passes(fn, *args)
    assert len(forward.kernels) == 3
    assert {(b.dtype.name, b.shape[-1]) for b in saved} == {
        ("bf16", 6144),
        ("bf16", 1024),
        ("f32", 1),
    }
    assert (len(gemms(backward)), len(backward.kernels)) == (4, 6)
    assert {b.shape[-1] for b in backward.temporaries if b.dtype.name == "f32"}.isdisjoint(
        [3072, 6144]
    )


@pytest.mark.parametrize("norm", [fw.rms_norm, fw.layer_norm])
def test_a_norms_backward_reads_its_inputs_once(norm):
    _, backward, saved = passes(lambda x, w: norm(x, w).to(x.dtype), meta(999, 4096), meta(4096))
    assert all(buffer.shape[-1] == 1 for buffer in saved)
    first, finish = backward.kernels
    assert all(load.buffer.role == "temporary" for load in finish.loads)
    assert len([load for load in first.loads if load.buffer.shape[1:] == (4096,)]) == 2


@pytest.mark.parametrize("vocabulary", [32000, 50257])
@pytest.mark.parametrize(
    "loss",
    [functional.cross_entropy, lambda y, t: fw.logsumexp(y) - y.gather(1, t[:, None])[:, 0]],
)
def test_a_head_takes_three_gemms_and_holds_no_fp32_logits(loss, vocabulary):
    args = meta(2048, 768), meta(vocabulary, 768), meta(2048, dtype=torch.int64)
    forward, backward, saved = passes(lambda x, w, t: loss(x @ w.T, t), *args)
    assert len(gemms(forward) + gemms(backward)) == 3
    buffers = (*saved, *forward.temporaries, *backward.temporaries)
    assert {b.dtype.name for b in buffers if b.shape[-1:] == (vocabulary,)} == {"bf16"}


@pytest.mark.parametrize("loss", LOSSES_OF_SEQUENCES.values())
def test_a_head_over_sequences_holds_one_16_bit_copy_of_its_logits(loss):
    args = meta(4, 500, 768), meta(32000, 768), meta(4, 500, dtype=torch.int64)
    forward, backward, saved = passes(lambda x, w, t: loss(x @ w.T, t), *args)
    buffers = (*saved, *forward.temporaries, *backward.temporaries)
    floats = (b.dtype.name for b in buffers if 32000 in b.shape and b.dtype.kind == "float")
    assert [*floats] == ["bf16"]


def test_only_the_gradients_that_are_needed_are_computed():
    x, gain, first, second = meta(512, 64), meta(64), meta(192, 64), meta(64, 96)
    _, backward, saved = passes(mlp, x.detach(), gain.detach(), first.detach(), second)
    assert len(backward.kernels) == 1 and [buffer.shape[-1] for buffer in saved] == [96]


def test_frozen_weights_are_saved_as_they_are_stored():
    w = fw.quantize(bf16(256, 256), fw.MXFP4)
    x = bf16(8, 256).requires_grad_()
    _, backward, saved = passes(lambda x, w: (x @ w.T).to(x.dtype), x, w, target="sm120")
    assert not saved and not backward.temporaries


def test_explain_shows_both_passes_and_what_is_saved():
    args = mlp_arguments(1000)
    assert "backward" not in fw.fuse(mlp).lower(*args).explain()
    text = fw.fuse(mlp).lower(*parameters(*args)).explain()
    assert "saved for the backward pass: 516 kB more" in text
    assert "bf16[S0, 192] from test_gradients.py" in text and "mlp_backward: " in text


def test_results_are_those_of_inference_and_gradients_repeat():
    op, args = fw.fuse(mlp), mlp_arguments(9)
    assert op(*parameters(*args)).equal(op(*args))
    assert same(gradients_of(op, *args), gradients_of(op, *args))


def test_hooks_accumulation_and_a_retained_graph():
    x, seen = torch.randn(4, 8, requires_grad=True), []
    y = fw.fuse(lambda x, s: x.square() * s)(x, 1.5)
    y.register_hook(lambda g: seen.append(g) or g * 2)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert len(seen) == 2 and x.grad.allclose(12 * x)


def test_equal_gradients_are_not_shared_between_arguments():
    x, y = parameters(torch.ones(3), torch.ones(3))
    cotangent = torch.ones(3)
    for _ in range(2):
        fw.fuse(lambda x, y: x + y)(x, y).backward(cotangent)
    assert x.grad.tolist() == y.grad.tolist() == [2, 2, 2] and cotangent.tolist() == [1, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    op, args = fw.fuse(mlp), parameters(*mlp_arguments(9))
    checkpoint(op, *args, use_reentrant=reentrant).float().square().sum().backward()
    assert same([x.grad for x in args], gradients_of(op, *args))


def test_autocast_changes_nothing():
    op = fw.fuse(lambda x, w: fw.gelu(x.bfloat16() @ w.bfloat16().T))
    args = torch.randn(5, 16), torch.randn(8, 16)
    with torch.autocast("cpu", torch.float16):
        got = gradients_of(op, *args)
    assert same(got, gradients_of(op, *args)) and got[1].dtype == torch.float32


def test_a_saved_tensor_that_was_changed_is_an_error():
    x, w = torch.randn(4, requires_grad=True), torch.randn(4)
    y = fw.fuse(lambda x, w: x * w)(x, w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_saved_values_go_with_the_graph():
    op, kept = fw.fuse(mlp), []
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(weakref.ref(t := t.detach())) or t, lambda t: t
        ):
            y = op(*parameters(*mlp_arguments(9)))
        assert all(each() is not None for each in kept)
        del y
        assert all(each() is None for each in kept)
    finally:
        gc.enable()


def test_running_statistics_stay_outside_the_graph():
    op = fw.fuse(lambda x, mean, var: functional.batch_norm(x, mean, var, training=True))
    x, mean, var = torch.randn(6, 3, requires_grad=True), torch.zeros(3), torch.ones(3)
    for _ in range(2):
        op(x, mean, var).square().sum().backward()
    assert not mean.requires_grad and mean.allclose(0.19 * x.mean(0), atol=1e-6)


@COMPILERS
def test_inside_torch_compile(compiler):
    op = fw.fuse(mlp)
    step = maybe_compiled(lambda x, *weights: op(x * 2, *weights), compiler)
    for rows in (9, 14):
        x, *weights = mlp_arguments(rows)
        expected = gradients_of(lambda x, *weights: op(x * 2, *weights), x, *weights)
        assert same(gradients_of(step, x, *weights), expected)


@COMPILERS
def test_a_written_view_passes_its_gradient_on(compiler):
    @fw.fuse
    def add_square(x, out):
        out.copy_(out * 3 + x.square())

    def step(x, base):
        base = base * 1
        add_square(x, base[1:])
        return base

    x, base = parameters(torch.randn(3, 4), torch.randn(4, 4))
    maybe_compiled(step, compiler)(x, base).sum().backward()
    assert x.grad.allclose(2 * x) and base.grad[:, 0].tolist() == [1, 3, 3, 3]


@pytest.mark.parametrize("through", ["backward", "grad"])
def test_a_second_derivative_is_an_error(through):
    x = torch.randn(4, requires_grad=True)
    (first,) = torch.autograd.grad(fw.fuse(lambda x: x.exp())(x).sum(), x, create_graph=True)
    penalty = first.square().sum() + x.sum()
    with pytest.raises(fw.FusewrightError, match="no second derivative"):
        penalty.backward() if through == "backward" else torch.autograd.grad(penalty, x)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("written", [False, True])
def test_a_compiled_object_has_no_backward_pass(compiler, written):
    def fn(x, out):
        out.copy_(x * 2)
        return x.exp()

    x, out = torch.randn(4, requires_grad=True), torch.zeros(4)
    lowered = fw.fuse(fn, backend="triton").lower(x, out)
    if torch.cuda.is_available():
        x, out = x.cuda(), out.cuda()
    op = lowered.compile()
    y = maybe_compiled(lambda x, out: op(x, out), compiler)(x, out)
    with pytest.raises(fw.FusewrightError, match="A bundle or a compiled object never has one"):
        ((out if written else y).sum() + x.sum()).backward()


def test_inference_goes_on_after_a_freeze_whatever_requires_gradients():
    op, x = fw.fuse(lambda x: x.exp()), torch.randn(4, requires_grad=True)
    with torch.no_grad():
        expected = op(x)
    fw.freeze()
    try:
        y = op(x)
    finally:
        fw.freeze(False)
    assert y.equal(expected)
    with pytest.raises(fw.FusewrightError, match=r"after `fw.freeze\(\)`"):
        y.sum().backward()
    op(x).sum().backward()
    assert x.grad.allclose(expected)


def test_a_quantised_result_refuses_and_the_others_do_not():
    x = bf16(4, 128).requires_grad_()
    q, y = fw.fuse(lambda x: (fw.quantize(x, fw.FP8_ROW), x * 2))(x)
    y.sum().backward(retain_graph=True)
    assert x.grad.eq(2).all()
    with pytest.raises(fw.FusewrightError, match="within the fused function that quantises it"):
        q.dequantize().sum().backward()


def test_a_paged_cache_refuses_and_the_result_does_not():
    def fn(x, cache, page, slot):
        fw.scatter_rows(cache, (page, slot), x)
        return x * 2

    x, cache, ids = torch.randn(2, 4, requires_grad=True), torch.zeros(3, 2, 4), torch.arange(2)
    fw.fuse(fn)(x, cache, ids, ids).sum().backward(retain_graph=True)
    assert cache[1, 1].equal(x[1]) and x.grad.eq(2).all()
    with pytest.raises(fw.FusewrightError, match="paged cache"):
        cache.sum().backward()


def test_a_small_model_learns_as_it_does_in_pytorch():
    def loss_of(table, gain, first, second, tokens, targets):
        x = table[tokens]
        return functional.cross_entropy(mlp(x, gain, first, second) @ table.T, targets)

    def curve(fn, dtype):
        torch.manual_seed(0)
        weights = parameters(*(w.float() for w in (bf16(300, 64) / 8, *mlp_arguments(1)[1:])))
        optimiser, tokens, losses = torch.optim.Adam(weights, 1e-2), torch.arange(64), []
        for _ in range(15):
            optimiser.zero_grad()
            loss = fn(*(w.to(dtype) for w in weights), tokens, tokens * 7 % 300)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    ours, exact = curve(fw.fuse(loss_of), torch.bfloat16), curve(loss_of, torch.float64)
    assert exact[-1] < exact[0] / 4 and (ours - exact).abs().max() < ROUNDED * exact[0]


def test_the_example_fine_tunes_under_fsdp2_on_two_ranks():
    command = [sys.executable, ROOT / "examples/fine_tune.py", "--cpu"]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=280
    ).stdout
    first, last, gap = map(float, re.search(r"loss (\S+) to (\S+);.* (\S+)", printed).groups())
    assert last < first / 4 and gap < ROUNDED * first
