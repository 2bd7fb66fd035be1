"""The `torch.compile` backend against eager PyTorch. On the CPU, regions run on the reference.

Inductor's C++ takes long to build, so most tests run what the pass leaves eagerly.
"""

import threading
import tomllib
from importlib.metadata import EntryPoint

import pytest
import torch
import transformers
from support import DOWNLOADS, ROOT, bf16, output_of, python, real_model
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fusewright as fw
from fusewright.driver.fused import Fused
from fusewright.driver.lowered import Lowered
from fusewright.integrations import inductor
from fusewright.integrations.inductor import region, rewrite
from fusewright.integrations.inductor.rewrite import Report, TakeRegions


@pytest.fixture(autouse=True)
def fresh(caplog):
    """A region that fails is only logged, so a test that expects that must clear the log."""
    torch.compiler.reset()
    region.from_text.cache_clear()
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.name == "fusewright"]


def before_lowering(monkeypatch, record):
    lowered = rewrite._lowered
    monkeypatch.setattr(rewrite, "_lowered", lambda each: record(each) or lowered(each))


@pytest.fixture
def texts(monkeypatch):
    """The different regions that get lowered."""
    found = set()
    before_lowering(monkeypatch, lambda each: found.add(each.text))
    return found


def compiled(fn, reassociate=False, **options):
    report = Report()
    backend = inductor.without_codegen(TakeRegions(reassociate, report))
    return torch.compile(fn, backend=backend, **options), report


def assert_like_eager(got, want):
    """A sum in another order may flip a rounding, and later layers spread that a little."""
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    assert (got.double() - want.double()).norm() <= 2**-8 * want.double().norm()


def matmuls_left(report):
    names = (str(node.target) for nodes in report.left.values() for node in nodes)
    return sum(name in ("aten.mm.default", "aten.addmm.default") for name in names)


SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 96,
    "pad_token_id": 0,
}
DECODER = {"num_key_value_heads": 1, "head_dim": 32, "use_cache": False}
FAMILIES = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma3_text": DECODER,
    "phi3": DECODER,
    "gpt2": {"use_cache": False},
    "gpt_neox": {"use_cache": False},
    "bert": {},
    "vit": {"image_size": 16, "patch_size": 8},
}


def tiny(family, auto=transformers.AutoModel, **changes):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes})
    return auto.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_transformers_families(family):
    model = tiny(family)
    x = bf16(2, 3, 16, 16) if family == "vit" else torch.randint(1, 96, (2, 5))
    fast, report = compiled(model, fullgraph=True)
    assert_like_eager(fast(x).last_hidden_state, model(x).last_hidden_state)
    assert report.taken and matmuls_left(report) == 0, report


@torch.no_grad()
def test_equal_layers_are_one_region(texts):
    def fn(x, scale, weights):
        for w in weights:
            x = (x @ w * scale).cumsum(0)
        return x

    compiled(fn)[0](bf16(4, 64), bf16(64), [bf16(64, 64) for _ in range(3)])
    assert len(texts) == 1


@pytest.mark.parametrize("by_row", [False, True])
@torch.no_grad()
def test_a_scaled_mm_is_taken_with_its_quantiser(by_row):
    def fn(x, w, w_scale, bias):
        scale = x.float().abs().amax(-1 if by_row else (0, 1), keepdim=True) / 448
        codes = (x / scale).clamp(-448, 448).to(w.dtype)
        return torch._scaled_mm(codes, w.T, scale, w_scale, bias, out_dtype=x.dtype).relu()

    w_scale = torch.rand(1, 32 if by_row else 1) + 0.5
    args = bf16(16, 64), bf16(32, 64).to(torch.float8_e4m3fn), w_scale, bf16(32)
    fast, report = compiled(fn)
    assert_like_eager(fast(*args), fn(*args))
    assert_like_eager(fw.fuse(fn)(*args).bfloat16(), fn(*args))
    assert report.taken and "_scaled_mm" not in str(report).partition("left to Inductor")[2]


def test_a_scaled_mm_with_scales_in_blocks_is_refused():
    codes, scales = bf16(16, 256).to(torch.float8_e4m3fn), torch.ones(16, 2)
    with pytest.raises(fw.FusewrightError, match="For scales in blocks"):
        fw.fuse(lambda x, s: torch._scaled_mm(x, x.T, s, s.T))(codes, scales)


def test_a_scalar_on_the_cpu_is_copied_to_the_regions_gpu(monkeypatch):
    def fn(x, eps):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)

    with FakeTensorMode():
        graph = make_fx(fn)(torch.empty(4, 64, device="cuda"), torch.empty(())).graph
    monkeypatch.setattr(rewrite, "target_name", lambda device: "sm90")
    monkeypatch.setattr(Lowered, "compile", lambda self: None)
    TakeRegions(False)(graph)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    assert [str(node.target) for node in calls[:2]] == [
        "prims.device_put.default",
        "fusewright.region.default",
    ]
    assert len(calls) == 3 and calls[2].meta["val"].is_cuda


def test_regions_for_a_gpu_are_built_side_by_side(monkeypatch):
    def fn(x, w):
        return ((x @ w).relu().flip(0).sort().values @ w).tanh()

    with FakeTensorMode():
        x = torch.empty(64, 64, dtype=torch.bfloat16, device="cuda")
        graph = make_fx(fn)(x, torch.empty_like(x)).graph
    both = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(rewrite, "target_name", lambda device: "sm90")
    monkeypatch.setattr(Lowered, "compile", lambda self: both.wait())
    TakeRegions(False)(graph)
    calls = [node for node in graph.nodes if node.target is region.OPERATOR]
    assert len(calls) == 2
    for call in calls:  # A call finds these kernels, and does not lower the region again.
        assert "sm90" in region.from_text(call.args[2]).fused._traces[-1].compiled


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 128, bias=False) for _ in range(2))
        self.down, self.gain = nn.Linear(128, width), nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        h = self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


@torch.no_grad()
def test_one_compile_and_one_trace_serve_every_shape(texts):
    block = Block().bfloat16()
    fast, report = compiled(block, dynamic=True)
    for shape in [(2, 5), (3, 7), (4, 4)]:
        x = bf16(*shape, 64)
        assert_like_eager(fast(x), block(x))
    assert [len(region.from_text(text).fused._traces) for text in texts] == [1]
    assert [(what[-10:], count) for what, count in report.taken.items()] == [("kernels: 3", 1)]


@torch.no_grad()
def test_inputs_share_the_symbols_that_dynamo_gave_them():
    def fn(x, heads, w):
        return x + heads.transpose(1, 2).reshape(*x.shape[:2], -1) @ w

    def args(batch, length):
        return bf16(batch, length, 64), bf16(batch, 4, length, 16), w

    w, (fast, report) = nn.Parameter(bf16(64, 64)), compiled(fn)
    for each in (args(2, 5), args(3, 7), args(5, 6)):
        assert_like_eager(fast(*each), fn(*each))
    assert report.taken.total() == 2 and not report.left


@torch.no_grad()
@pytest.mark.exhaustive
def test_a_size_that_no_input_has(as_programs):
    def fn(x, w, a, b):
        return functional.gelu(x @ w).view(a, b, 32).transpose(0, 1) * 2

    fast, report = compiled(fn, dynamic=True)
    w = nn.Parameter(bf16(64, 32))
    for a, b in [(2, 3), (3, 4)]:
        x = bf16(a * b, 64)
        assert_like_eager(fast(x, w, a, b), fn(x, w, a, b))
    assert matmuls_left(report) == 0, report


@torch.no_grad()
def test_every_rounding_is_kept():
    def fn(x, w, r, count):
        y = (x @ w + r) * 0.37 + count
        return y * y - r, y.clamp(max=0.1015625) == 0.1016

    # Whole numbers make the sums exact, and these are large enough for each step to round.
    args = (
        *(bf16(*shape).mul(9).round() for shape in [(8, 64), (64, 32), (8, 32)]),
        torch.arange(32) * 99,
    )
    fast, report = compiled(fn)
    assert all(map(torch.equal, fast(*args), fn(*args)))
    assert not report.left


@pytest.mark.exhaustive
@torch.no_grad()
def test_reassociate_moves_the_norm_into_the_matmuls(as_programs):
    model, x = nn.Sequential(Block(512), Block(512)).bfloat16(), bf16(2, 3, 512)
    kernels = []
    for reassociate in (False, True):
        fast, report = compiled(model, reassociate)
        torch.testing.assert_close(fast(x), model(x), rtol=2**-6, atol=2**-6)
        kernels += [int(what.split()[-1]) for what in report.taken]
    assert kernels[1] < kernels[0]


@torch.no_grad()
def test_autocast():
    block, x = Block(), torch.randn(5, 64)
    fast, report = compiled(block)
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_eager(fast(x), block(x))
    assert not report.left


@torch.no_grad()
def test_a_cache_is_updated_in_place():
    def step(x, w, cache, at):
        before = cache.sum(0)
        cache.index_copy_(0, at, torch.tanh(x @ w))
        return x.add_(before)

    fast, report = compiled(step)
    args = bf16(2, 64), bf16(64, 64), bf16(8, 64), torch.tensor([5, 1])
    ours, theirs = ([t.clone() for t in args] for _ in range(2))
    for got, want in zip((fast(*ours), *ours), (step(*theirs), *theirs), strict=True):
        assert_like_eager(got, want)
    assert matmuls_left(report) == 0


def test_gradients():
    block, x = Block().bfloat16(), bf16(5, 64).requires_grad_()
    fast, report = compiled(block)
    ours, theirs = (
        torch.autograd.grad(f(x).sum(), [x, *block.parameters()]) for f in (fast, block)
    )
    for got, want in zip(ours, theirs, strict=True):
        assert (got - want).norm() <= 2**-7 * want.norm()
    assert report.taken.total() == 2 and matmuls_left(report) == 0


@pytest.mark.parametrize(
    ("narrowed", "is_taken"),
    [
        (lambda y: y.clamp(-448, 448).to(torch.float8_e4m3fn), True),
        (lambda y: y.round().clamp(-127, 127).to(torch.int8), True),
        (lambda y: y.clamp(-127, 127).to(torch.int8), False),
        (lambda y: y.to(torch.float8_e5m2), False),
    ],
)
def test_a_quantiser_is_taken_where_our_cast_is_pytorchs(narrowed, is_taken):
    def fn(x):
        return narrowed(x.float() / x.abs().amax(-1, keepdim=True) * 500)

    x, (fast, report) = bf16(4, 64), compiled(fn)
    assert fast(x).view(torch.uint8).equal(fn(x).view(torch.uint8))
    assert bool(report.taken) == is_taken


@pytest.mark.parametrize("method", ["lower", "_prepare"])
@torch.no_grad()
def test_a_region_that_fails_does_not_fail_the_model(method, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise fw.FusewrightError("No kernel today.")

    monkeypatch.setattr(Fused, method, fail)
    block, x = Block().bfloat16(), bf16(5, 64)
    fast, report = compiled(block)
    assert_like_eager(fast(x), block(x))
    assert "No kernel today." in caplog.text
    assert ("No kernel today." in str(report)) == (method == "lower")
    caplog.clear()


def test_explain_says_what_is_taken_and_why_the_rest_is_not():
    def fn(x, w):
        y = torch.relu(x @ w).cumsum(0)
        return y @ w, y.float() @ y.float().T

    assert inductor.explain(fn, bf16(8, 64), bf16(64, 64)).splitlines() == [
        "taken:",
        "  1 x 1 mm, 1 relu; kernels: 1",
        "left to Inductor:",
        "  1 cumsum: it is no matmul, norm or elementwise operation",
        "  2 convert_element_type: it serves no single matmul, norm or quantiser",
        "  1 mm: its operands are torch.float32",
        "  1 mm: there is nothing to fuse it with",
    ]


def test_the_entry_point_names_the_backend():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    target = points["torch_dynamo_backends"]["fusewright"]
    assert EntryPoint("fusewright", target, "").load() is inductor.backend


WITH_INDUCTOR = """
import torch
from torch._dynamo.utils import counters
from fusewright.integrations.inductor import backend, region

def fn(x, w):
    return torch.relu(x @ w) + 1

fast = torch.compile(fn, backend=backend, dynamic=True, mode="reduce-overhead")
w = torch.nn.Parameter(torch.randint(-4, 5, (64, 32)).bfloat16(), requires_grad=False)
for rows in (5, 9):
    x = torch.randint(-4, 5, (2, rows, 64)).bfloat16()
    assert fast(x, w).equal(fn(x, w))
print(region.from_text.cache_info().currsize, counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.exhaustive
def test_a_second_process_runs_regions_from_inductors_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert [output_of(python(WITH_INDUCTOR)) for _ in range(2)] == ["1 0", "1 1"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_static_cache_in_cuda_graphs():
    model = tiny("llama", transformers.AutoModelForCausalLM, use_cache=True).cuda()
    fast = torch.compile(model, backend=inductor.backend, mode="reduce-overhead")
    tokens = torch.randint(1, 96, (2, 12), device="cuda")
    caches = [transformers.StaticCache(model.config, max_cache_len=16) for _ in range(2)]
    for cache in caches:
        model(tokens[:, :5], past_key_values=cache)
    counters.clear()
    for token in tokens[:, 5:].split(1, dim=1):
        got, want = (
            f(token.clone(), past_key_values=cache).logits
            for f, cache in zip((fast, model), caches, strict=True)
        )
        assert (got - want).float().norm() <= 2**-6 * want.float().norm()
    assert region.from_text.cache_info().currsize and not counters["inductor"]["cudagraph_skips"]
    assert get_manager(0, create_if_none_exists=False).new_graph_id().id > 0


@pytest.mark.gpu
def test_training_under_autocast_in_cuda_graphs_with_dynamic_shapes():
    layers = nn.RMSNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)
    model = nn.Sequential(*layers).cuda()
    fast = torch.compile(model, backend=inductor.backend, dynamic=True, mode="reduce-overhead")

    def gradients(function, x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = function(x).float().square().sum()
        return [each.clone() for each in torch.autograd.grad(loss, list(model.parameters()))]

    counters.clear()
    for rows in (70, 301) * 3:
        x = torch.randn(rows, 128, device="cuda")
        for got, want in zip(gradients(fast, x), gradients(model, x), strict=True):
            assert (got - want).norm() <= 2**-6 * want.norm()
    assert region.from_text.cache_info().currsize and not counters["inductor"]["cudagraph_skips"]
    assert counters["stats"]["unique_graphs"] == 1


ONE_RANK = """
import sys, torch, torch.distributed as dist
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from fusewright.integrations.inductor import backend, region

dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
torch.manual_seed(0)
nn = torch.nn
model = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).bfloat16()
x = torch.randn(6, 64).bfloat16()
with torch.no_grad():
    want = model(x)
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    got = torch.compile(model, backend=backend, fullgraph=True)(x)
    print(region.from_text.cache_info().currsize, ((got - want).norm() / want.norm()).item())
dist.destroy_process_group()
"""


@pytest.mark.exhaustive
def test_two_ranks_of_a_dtensor_model_agree_with_one(tmp_path):
    for rank in [python(ONE_RANK, rank, tmp_path / "meet") for rank in range(2)]:
        regions, error = output_of(rank).split()[-2:]
        assert int(regions) == 1 and float(error) < 2**-7


@pytest.mark.exhaustive
@torch.no_grad()
def test_an_exported_program_is_compiled_after_loading(tmp_path):
    block, x = Block().bfloat16(), bf16(5, 64)
    torch.export.save(torch.export.export(block, (x,)), tmp_path / "block.pt2")
    fast, report = compiled(torch.export.load(tmp_path / "block.pt2").module())
    assert_like_eager(fast(x), block(x))
    assert matmuls_left(report) == 0


@pytest.mark.exhaustive
@torch.no_grad()
def test_closer_to_eager_than_inductor_is():
    model, x = tiny("llama", num_hidden_layers=2), torch.randint(1, 96, (2, 16))
    want, errors = model(x).last_hidden_state.float(), []
    for backend in (inductor.backend, "inductor"):
        got = torch.compile(model, backend=backend)(x).last_hidden_state
        errors.append(((got - want).norm() / want.norm()).item())
    print(errors)
    assert errors[0] < errors[1] / 2


@DOWNLOADS
def test_a_real_model_generates_eagers_tokens():
    model, _, prompt = real_model("What is gravity?")
    options = {"max_new_tokens": 12, "cache_implementation": "static"}
    want = model.generate(**prompt, **options)
    model.forward = torch.compile(model.forward, backend=inductor.backend)
    assert model.generate(**prompt, **options).equal(want)
    assert region.from_text.cache_info().currsize
