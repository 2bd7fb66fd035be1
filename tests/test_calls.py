"""A fused function as a Python object: what its calls remember, copies, pickles and names."""

import collections
import copy
import io
import pickle

import pytest
import torch
from support import bf16
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fusewright as fw
from fusewright.driver.simulated import Simulated

X = torch.arange(6.0).view(2, 3)


@fw.fuse
def doubled(x):
    return x * 2


def tripled(x):
    return x * 3


def test_a_list_that_changes_between_calls():
    op, factors = fw.fuse(lambda x, k: x * k[0][0]), ([2],)
    assert op(X, factors).equal(X * 2)
    factors[0][0] = 5
    assert op(X, factors).equal(X * 5)
    assert op(X, ([2],)).equal(X * 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_defaults_that_change_between_calls(compiled):
    factors, bias = [2], torch.ones(3)
    op = fw.fuse(lambda x, k=factors, *, b=bias: x * k[0] + b)
    if compiled:
        torch.compiler.reset()
        op = torch.compile(op, backend="aot_eager", fullgraph=True)
    assert op(X).equal(X * 2 + 1)
    factors[0] = 5
    assert op(X).equal(X * 5 + 1)
    bias.data = X.half()
    assert op(X).equal(X * 6)
    assert op(X, [1], b=X).equal(X * 2)


def test_a_function_may_not_change_a_list_that_it_is_given():
    factors = [2, 3]
    with pytest.raises(fw.FusewrightError, match="changes its argument `k`"):
        fw.fuse(lambda x, k: x * k.pop())(X, factors)
    assert factors == [2, 3]


def test_subclasses_of_containers_are_returned_with_their_tensors():
    class Outputs(list):
        pass

    outputs, counts = fw.fuse(lambda x: (Outputs([x + 1]), collections.Counter(y=x * 2)))(X)
    assert type(outputs) is Outputs and outputs[0].equal(X + 1)
    assert counts["y"].equal(X * 2)


def test_equal_constants_of_other_types_are_other_calls():
    op = fw.fuse(lambda x, k: x * (2 if k is True else 3))
    assert op(X, 1).equal(X * 3) and op(X, True).equal(X * 2)


def test_a_warm_call_notices_a_lazy_negation():
    z = torch.complex(X, X)
    op = Simulated(doubled.lower(z.imag))
    assert op(z.imag).equal(X * 2)
    with pytest.raises(fw.FusewrightError, match="not a plain strided tensor"):
        op(z.conj().imag)


def test_a_tensor_that_wraps_others_never_reaches_a_kernel():
    x = X.cuda() if torch.cuda.is_available() else X
    with pytest.raises(fw.FusewrightError, match="TwoTensor with no memory of its own"):
        fw.fuse(tripled, backend="triton")(TwoTensor(x, x.clone()))


def with_tangent(op):
    with forward_ad.dual_level():
        assert op(X).equal(X * 2)
        op(forward_ad.make_dual(X, X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda op: torch.func.jvp(op, (X,), (X,)), "torch.func"),
        (lambda op: torch.func.grad(lambda x: op(x).sum())(X), "torch.func"),
        (lambda op: torch.func.jacfwd(op)(X), "torch.func"),
        (lambda op: torch.func.functionalize(op)(X), "torch.func"),
        (lambda op: torch.vmap(op)(X[None]), "vmap"),
        (with_tangent, "has a tangent"),
        (lambda op: torch.jit.trace(lambda x: op(x), X), "torch.jit.trace"),
    ],
)
def test_a_transform_that_cannot_see_kernels_is_an_error_even_when_warm(transform, message):
    assert doubled(X).equal(X * 2)
    with pytest.raises(fw.FusewrightError, match=message):
        transform(doubled)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = 1
        self.ops = doubled, fw.fuse(tripled, batch_invariant=True), fw.fuse(self.shifted)

    def shifted(self, x):
        return x + self.offset

    def forward(self, x):
        for op in self.ops:
            x = op(x)
        return x


@pytest.mark.parametrize(
    "record",
    [
        lambda layer: make_fx(layer)(X),
        lambda layer: make_fx(layer, tracing_mode="symbolic")(X),
        lambda layer: torch.export.export(layer, (X,), strict=False).module(),
    ],
)
def test_tracers_record_a_custom_op(record):
    layer = Layer()
    layer(X)
    graph = record(layer)
    assert graph.print_readable(print_output=False).count("ops.fusewright.") == 3
    assert graph(X + 1).equal((X + 1) * 6 + 1)


def test_a_module_with_quantised_weights_is_exported():
    class Scale(torch.nn.Module):
        op = fw.fuse(lambda x, w: x * w.dequantize())

        def __init__(self):
            super().__init__()
            self.w = fw.quantize(X, fw.MXFP8)

        def forward(self, x):
            return Scale.op(x, self.w)

    assert torch.export.export(Scale(), (X,), strict=False).module()(X + 1).equal((X + 1) * X)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_module_that_holds_fused_functions_is_copied(clone):
    layer = Layer()
    layer(X)
    other = clone(layer)
    other.offset = 10
    assert other(X).equal(X * 6 + 10) and layer(X).equal(X * 6 + 1)
    assert other.ops[0] is doubled and other.ops[1]._options.batch_invariant


def test_a_compiled_function_is_pickled_with_its_kernels():
    op = doubled.lower(X).compile()
    assert copy.deepcopy(op) is op
    other = pickle.loads(pickle.dumps(op))
    assert repr(other) == "<doubled, compiled for sm90>"
    for name, path in op._libraries.items():
        assert other._libraries[name] != path
        assert other._libraries[name].read_bytes() == path.read_bytes()


@pytest.mark.gpu
def test_an_unpickled_compiled_function_runs():
    assert saved_and_loaded(doubled.lower(X).compile())(X.cuda()).cpu().equal(X * 2)


def test_an_argument_may_be_called_target():
    x, y = bf16(4, 8), bf16(4, 8)
    loss = fw.fuse(lambda x, target: (x - target).square())
    assert Simulated(loss.lower(x, target=y))(x, target=y).equal((x.float() - y).square())
    assert "for sm100" in loss.lower(x, y, target="sm100").explain()

    optional = fw.fuse(lambda x, target="sum": x.sum(-1) if target == "sum" else x.amax(-1))
    assert Simulated(optional.lower(x, target="max"))(x, "max").equal(x.float().amax(-1))
    assert "for sm100" in optional.lower(x, target="sm100").explain()
    any_keywords = fw.fuse(lambda x, **others: x * (2 + len(others)))
    assert Simulated(any_keywords.lower(x, target=None))(x).equal(x.float() * 2)
    for op in (doubled, any_keywords):
        with pytest.raises(fw.FusewrightError, match="no target 'sm1000'"):
            op.lower(x, target="sm1000")
